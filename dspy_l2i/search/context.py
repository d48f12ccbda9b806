"""`SearchContext`: what an algorithm needs to search one predictor, with the rest of the program fixed."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import dspy
import numpy as np

from dspy_l2i.candidate import Candidate, Policy, Proposal, Rule
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.rollout import KeyedExample, Rollout, create_evaluation_copy
from dspy_l2i.evaluation.score_matrix import ScoreMatrix
from dspy_l2i.program.predictors import get_task_signature
from dspy_l2i.program.rendering import normalize
from dspy_l2i.proposal.dataset import Exemplar, PredictorDataset
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.prompts import TaskContext, find_label_set
from dspy_l2i.proposal.rules import split_rules
from dspy_l2i.proposal.screening import ProposalScreen
from dspy_l2i.proposal.topics import Topic, find_topics
from dspy_l2i.report.events import Event, PhaseStarted, WriterAnswered
from dspy_l2i.report.schema import ProgressPoint
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.response_store import ResponseStore


@dataclass(frozen=True)
class SearchContext:
    """The columns of `scores` are `examples`."""

    program: dspy.Module
    name: str
    predictor: dspy.Predict  # the plain predictor to which policies are applied
    task: TaskContext
    dataset: PredictorDataset
    scores: ScoreMatrix
    screen: ProposalScreen
    evaluator: Evaluator
    store: ResponseStore
    rng: np.random.Generator
    emit_event: Callable[[Event], None]
    create_policy: Callable[[Candidate], Policy]  # the policy under which a single candidate is evaluated
    is_task_stated: bool  # the baseline already does the task, so that it needs rules and not a new instruction
    baseline: Policy  # the policy that the user's predictor follows
    cluster: int | None = None  # set if the dataset is one cluster of the predictor's inputs

    @cached_property
    def examples(self) -> list[KeyedExample]:
        return [*self.dataset.examples, *self.dataset.untraced_examples]

    @cached_property
    def topics(self) -> list[Topic]:
        if not self.dataset.has_targets:
            return []
        return find_topics(self.dataset.exemplars, get_task_signature(self.program, self.name))

    def restrict(self, indices: Sequence[int], cluster: int | None = None) -> "SearchContext":
        """Return a context with the examples at `indices` and an empty score matrix."""
        dataset = self.dataset.select(indices)
        task = self.task if cluster is None else replace(self.task, labels=find_label_set(dataset.exemplars.values()))
        scores = ScoreMatrix(len(indices), self.evaluator.score_range)
        return replace(self, task=task, dataset=dataset, scores=scores, cluster=cluster)

    def select_exemplars(self, indices: Sequence[int], count: int) -> list[Exemplar]:
        """Return a stratified sample of the exemplars at `indices`, and register it with the leak filter."""
        exemplars = self.dataset.exemplars
        indices = [index for index in indices if index in exemplars]
        sample = [exemplars[index] for index in self.task.sample_stratified(indices, exemplars, count)]
        self.screen.leak_filter.add_values(sample)
        return sample

    def is_new(self, candidate: Candidate) -> bool:
        instruction = candidate.instruction
        if instruction and normalize(instruction) == normalize(self.task.user_instruction):
            return False
        return self.scores.find_row(candidate) is None and not self.screen.is_rejected_by_review(instruction)

    def add_candidate(self, candidate: Candidate, origin: str, round_number: int) -> int | None:
        """Add a row to `scores` and return it, unless `candidate` is a duplicate or the user vetoes it."""
        if not self.is_new(candidate):
            self.screen.rejection_counts["duplicate"] += 1
        elif candidate.instruction and not self.screen.request_approval(candidate.instruction):
            self.screen.rejection_counts["vetoed"] += 1
        else:
            return self.scores.add_proposal(Proposal(candidate, origin, round_number))
        return None

    def get_rules(self, row: int) -> Sequence[Rule]:
        """Return the lines that an edit of `row` may change. Under `rewrite`, those of the user's instruction too."""
        proposal = self.scores.proposals[row]
        if self.task.rewrite and not proposal.candidate.instruction:
            return split_rules(self.task.user_instruction, "user")
        return proposal.candidate.rules or split_rules(proposal.candidate.instruction, proposal.origin)

    def build_program(self, policy: Policy) -> dspy.Module:
        return create_evaluation_copy(self.program, {self.name: policy.build_predictor(self.predictor)})

    def evaluate_rows(self, rows: Sequence[int], example_count: int, allowance: Allowance) -> int:
        """Complete `rows` on the first `example_count` examples, column by column. Return the number of rollouts."""
        columns = range(min(example_count, len(self.dataset.examples)))
        return self.evaluate_cells([(row, column) for column in columns for row in rows], allowance)

    def evaluate_cells(self, cells: Sequence[tuple[int, int]], allowance: Allowance) -> int:
        """Evaluate the leading (row, column) pairs that have no rollout yet. Return the number of rollouts."""
        scores = self.scores
        cells = [(row, column) for row, column in dict.fromkeys(cells) if column not in scores.rollouts[row]]
        programs = {row: self.build_program(self.create_policy(scores.proposals[row].candidate)) for row in dict(cells)}
        jobs = [(programs[row], self.examples[column]) for row, column in cells]
        rollouts = self.evaluator.evaluate(jobs, allowance, predictor_name=self.name)
        for (row, column), rollout in zip(cells, rollouts, strict=False):
            scores.add_rollout(row, column, rollout)
        return len(rollouts)

    def report_replies(self, step: str, replies: Iterable[Reply]) -> None:
        for reply in replies:
            self.emit_event(WriterAnswered(self.name, step, reply.question, reply.text))

    def report_progress(
        self, row: int, rollouts: Collection[Rollout], round_number: int, allowance: Allowance, next_phase: str = ""
    ) -> None:
        """Emit the best candidate, `row`, with the mean of `rollouts`, and then the start of `next_phase`."""
        if rollouts:
            spent, score = allowance.gateway.spent, np.mean([*map(self.evaluator.score_range.get_score, rollouts)])
            fields = (int(spent.calls), int(spent.tokens), self.scores.get_instruction(row), float(score), self.cluster)
            self.emit_event(ProgressPoint(self.name, round_number, *fields, len(rollouts)))
        if next_phase:
            predictor = f"{self.name}: " if self.task.step_name else ""
            cluster = "" if self.cluster is None else f"cluster {self.cluster + 1}, "
            self.emit_event(PhaseStarted(predictor + cluster + next_phase))
