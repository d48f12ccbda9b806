"""Construction of AdaIn's policies: one instruction, a router or a vote, with optional demos and shortlists."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import dspy
import numpy as np

from dspy_l2i.adain import selection
from dspy_l2i.adain.config import AdaInConfig
from dspy_l2i.candidate import Candidate, Policy
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.program.predictors import get_predictor, has_single_predictor, is_agent
from dspy_l2i.program.rendering import compute_input_key, render_fields
from dspy_l2i.proposal.topics import flatten_outputs
from dspy_l2i.report.schema import Routing
from dspy_l2i.routing.embedding import Embedder
from dspy_l2i.routing.likelihood import compute_answer_key
from dspy_l2i.routing.policies import RoutedPolicy
from dspy_l2i.routing.routes import Routes
from dspy_l2i.routing.shortlist import LabelIndex, create_label_indexes
from dspy_l2i.routing.table import RoutingTable
from dspy_l2i.search.context import SearchContext

MAX_REPORTED_EXAMPLES = 300
AUTO_DEMO_COUNT = 4  # where demos="auto" starts
MIN_MATCHED_FAILURES = 3


class PolicyBuilder:
    """`example_vectors` are the embeddings of `context.examples`, and `probe` identifies `embedder`."""

    def __init__(
        self,
        context: SearchContext,
        config: AdaInConfig,
        embedder: Embedder,
        probe: np.ndarray,
        example_vectors: np.ndarray,
    ) -> None:
        self.context, self.config, self._embedder, self._probe = context, config, embedder, probe
        self.example_vectors, self.vectors = example_vectors, example_vectors[: len(context.dataset.examples)]
        signature, original = context.predictor.signature, get_predictor(context.program, context.name)
        # A router would lose a subclass's behaviour, and the hints of dspy.Refine, which are looked up by signature.
        is_refined = any(original in each.predictors() for _, each in context.program.named_sub_modules(dspy.Refine))
        is_replaceable = type(context.predictor) is dspy.Predict and not is_refined
        self.can_route = is_replaceable and config.mode != "single"
        # A vote is evaluated on the program's outputs, so they must be this predictor's. An agent's turn has none.
        self._can_vote = has_single_predictor(context.program) and not is_agent(signature) and context.cluster is None
        self._can_use_neighbours = is_replaceable and not is_agent(signature)
        self._demos: list[dict[str, Any] | None] = []
        if config.demos and self._can_use_neighbours:
            for exemplar in map(context.dataset.exemplars.get, range(len(self.vectors))):
                self._demos.append(exemplar.to_demo() if exemplar and exemplar.is_demo_for(context.predictor) else None)
        self.demo_count = AUTO_DEMO_COUNT if config.demos == "auto" else config.demos
        if not any(self._demos):
            self.demo_count = 0

    @property
    def can_shortlist(self) -> bool:
        return self.can_route and self._can_use_neighbours and self.context.cluster is None and bool(self._labels)

    @cached_property
    def _labels(self) -> dict[str, list[str | None]]:
        """The label of each example, for each output field that holds exactly one."""
        labels: dict[str, list[str | None]] = {}
        multi_label_fields = set()
        for topic in self.context.topics:
            if topic.label is not None and topic.field.partition(".")[0] in self.context.predictor.signature.fields:
                values = labels.setdefault(topic.field, [None] * len(self.vectors))
                for column in topic.indices:
                    if values[column] is not None:
                        multi_label_fields.add(topic.field)
                    values[column] = topic.label
        return {name: values for name, values in labels.items() if name not in multi_label_fields}

    @cached_property
    def _label_indexes(self) -> dict[str, LabelIndex]:
        return create_label_indexes(self._labels, self._embedder)

    @cached_property
    def _columns_by_input(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, inputs in enumerate(self.context.dataset.inputs):
            columns.setdefault(compute_input_key(inputs), []).append(column)
        return columns

    @cached_property
    def _unscored_table(self) -> RoutingTable:
        return RoutingTable(self.vectors, np.zeros((1, len(self.vectors))))

    def find_shortlists(self, column: int) -> list[tuple[str | None, list[str]]]:
        """Return an example's label and its leave-one-out shortlist, for each categorical field."""
        excluded = self._columns_by_input[compute_input_key(self.context.dataset.inputs[column])]
        table = self._unscored_table
        similarity = table.compute_similarity(vector := table.vectors[column])
        return [
            (self._labels[name][column], index.shortlist(table, vector, similarity, excluded))
            for name, index in self._label_indexes.items()
        ]

    def suggest_demos(self, failed_columns: Collection[int]) -> str:
        """Return a note if, for most failures, one of the nearest examples has the expected output."""
        exemplars, table = self.context.dataset.exemplars, self._unscored_table
        if self.config.demos or not (self._can_use_neighbours and self.context.dataset.has_targets):
            return ""
        match_count = 0
        for column in filter(exemplars.__contains__, failed_columns):
            near = table.find_nearest(table.vectors[column], AUTO_DEMO_COUNT, excluded=[column])[0].tolist()
            outputs = [flatten_outputs(exemplars[each].outputs) for each in near if each in exemplars]
            match_count += flatten_outputs(exemplars[column].outputs) in outputs
        if match_count < max(MIN_MATCHED_FAILURES, len(failed_columns) / 2):
            return ""
        return (
            f"{match_count} of {len(failed_columns)} remaining failures have a near example with their label, so "
            'AdaInConfig(demos="auto") would probably help. It sends and saves training text.'
        )

    def create_trial_policy(self, candidate: Candidate) -> Policy:
        """Return the policy under which the search evaluates `candidate` alone."""
        if not self._uses_neighbours(candidate):
            return self.context.create_policy(candidate)
        return self.create_routed_policy([candidate], self._unscored_table, "single", self._columns_by_input)

    def create_policy(self, candidates: Sequence[Candidate], scores: np.ndarray, mode: str) -> Policy:
        if self._uses_neighbours(candidates[0]):  # any example can be a neighbour, with or without scores
            # A saved router needs a score, and an edit may have been tested on untraced examples alone.
            table = self._unscored_table if np.isnan(scores).all() else RoutingTable(self.vectors, scores)
            return self.create_routed_policy(candidates, table, mode)
        if mode == "single":
            return self.context.create_policy(Candidate(candidates[0].instruction))
        return self.create_routed_policy(candidates, self._create_scored_table(scores), mode)

    def create_routed_policy(
        self,
        candidates: Sequence[Candidate],
        table: RoutingTable,
        mode: Any,
        columns_by_input: dict[str, list[int]] | None = None,
    ) -> Policy:
        """The first of `candidates` decides on demos and shortlists."""
        demo_count = self._get_demo_count(candidates[0])
        routes = Routes(
            [candidate.instruction for candidate in candidates],
            table,
            self._embedder,
            self._probe,
            mode,
            self.config.top_k,
            self.config.early_stop,
            replaces=self.context.predictor.signature.instructions if self.context.task.rewrite else None,
            shots=demo_count,
            examples=self._demos if demo_count else [],
            labels=self._labels if candidates[0].shortlists_labels else {},
            columns_by_input=columns_by_input or {},
        )
        return RoutedPolicy(routes)

    def _get_demo_count(self, candidate: Candidate) -> int:
        return self.demo_count if candidate.nearest_demo_count is None else candidate.nearest_demo_count

    def _uses_neighbours(self, candidate: Candidate) -> bool:
        return candidate.shortlists_labels or self._get_demo_count(candidate) > 0

    def compare_modes(self, rows: list[int]) -> Routing:
        scores = self.context.scores
        table = self._create_scored_table(scores.values[rows])
        answers = [
            [compute_answer_key(each.prediction) if each.prediction else None for each in scores.rollouts[row].values()]
            for row in rows
        ]
        result = selection.evaluate_modes(table, answers if self._can_vote else None, self.config.top_k)
        mode = result.select_mode() if self.config.mode == "auto" else self.config.mode
        means: dict[str, float | None] = {name: float(values.mean()) for name, values in result.scores.items()}
        instructions = [scores.get_instruction(row) for row in rows]
        return self.describe_routing(
            instructions, table.scores, mode if mode in means else "routed", result.routes, means
        )

    def describe_routing(
        self, instructions: list[str], scores: np.ndarray, mode: str, routes: Iterable[int], means: dict[str, Any]
    ) -> Routing:
        """Return the first examples and their routes, for the report."""
        routes = list(islice(routes, MAX_REPORTED_EXAMPLES))
        inputs = [render_fields(inputs, 200) for inputs in self.context.dataset.inputs[: len(routes)]]
        return Routing(mode, means, instructions, inputs, scores[:, : len(routes)].tolist(), routes)

    def _create_scored_table(self, scores: np.ndarray) -> RoutingTable:
        count = successive_halving.count_evaluated(scores).max()
        return RoutingTable(self.vectors[:count], scores[:, :count])
