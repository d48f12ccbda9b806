"""The round of "Adaptive Instruction Induction for Enhancing Large Language Model Performance", sections 3.2 to 3.4."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import dspy
import numpy as np

from dspy_l2i.adain import grouping, prompts, selection
from dspy_l2i.adain.policy_builder import PolicyBuilder
from dspy_l2i.adain.routing_search import select_routing
from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.evaluation.significance import MIN_PAIRS
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError, strip_reasoning
from dspy_l2i.proposal.rule_writer import RuleWriter
from dspy_l2i.proposal.writer import PromptBuilder, Writer, is_small_writer
from dspy_l2i.report.schema import Routing, StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Round, Schedule, Selection
from dspy_l2i.search.loop import evaluate_proposals, run_final_rungs, run_search
from dspy_l2i.search.rule_search import RuleSearch, RuleSettings

MAX_CORRECTIONS = 2  # per round; each takes two writer calls
ANALYSIS_EXEMPLARS = 8
MIN_RECORD_CHARS = 2000
MAX_FAILURE_GROUPS = 12  # per round
MIN_INDUCTION_CALLS = 100  # of the calls beyond these, half go to refining the best instruction
LABEL_REQUEST_SHARE = 0.4  # of the affordable rollouts, at most
INDUCTION_LABEL_SHARE = 0.1  # the same, while the task itself is to be induced


class AdaIn:
    """A `RoundAlgorithm`. `earlier_clusters` are the searches of the clusters before this one, if there are several."""

    def __init__(self, writer: dspy.BaseLM, builder: PolicyBuilder, earlier_clusters: Sequence["AdaIn"] = ()) -> None:
        self._builder, self._config, self._earlier = builder, builder.config, earlier_clusters
        self._writer = Writer(writer, builder.context.evaluator.executor)
        self.context = replace(builder.context, create_policy=builder.create_trial_policy)
        self.schedule = Schedule(
            self._config.rounds,
            self._config.validation,
            base_rollouts=25,
            min_rounds=1,
            max_rounds=8,
            proposal_factor=0.65,
        )
        self._analysis: list[str] | None = None
        self._corrected_rows = {0}
        config = builder.config
        self._rule_writer = RuleWriter(self.context.task, self.context.screen, is_small_writer(writer))
        self._rule_search = RuleSearch(
            self.context,
            builder.example_vectors,
            self._rule_writer,
            self._send_prompts,
            RuleSettings(
                config.rounds,
                config.groups or MAX_FAILURE_GROUPS,
                config.group_size,
                learns_from_errors=config.guidance,
                generalizes=config.self_correction != "off",
                label_request_share=LABEL_REQUEST_SHARE,
                inherits_shortlist=self.context.baseline.candidates[0].shortlists_labels and builder.can_shortlist,
            ),
            partial(select_routing, builder),
        )

    def run(self, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
        """Learn rules for a stated task. For any other, first induce the task in the paper's rounds."""
        evaluator = self.context.evaluator
        if self._config.learns_rules and self.context.is_task_stated:
            return self._rule_search.run(seeds, allowance)
        if not self._config.learns_rules or self._config.rounds:  # a set number of rounds all goes to induction
            return run_search(self, seeds, allowance)
        # The groups show only inputs and outputs, so a program with several calls needs its errors sooner.
        min_count = MIN_INDUCTION_CALLS / max(evaluator.rollout_cost.calls, 1)
        reserved_count = max(evaluator.count_affordable(allowance) - min_count, 0) // 2
        reason = run_search(self, seeds, allowance.reserve(evaluator.rollout_cost * reserved_count))
        rows = self.select_rows()[0]
        if reason == "perfect" or not self.context.screen.has_usable_reply:
            return reason
        if len(rows) > 1:
            run_final_rungs(self, allowance)
            return reason
        return self._rule_search.refine(rows[0], allowance)

    def run_round(self, current: Round) -> None:
        if current.number == 1:  # not in the paper
            self._add_shared_instruction(current)
            self._add_label_rules(current)
        groups = self._group_examples(current)  # section 3.2
        induced_rows = self._induce_instructions(groups, current)  # section 3.2
        self._correct_instructions(induced_rows, current)  # section 3.3
        evaluate_proposals(self, current)  # section 3.3

    def build_selection(self) -> Selection:  # section 3.4
        rows, routing = self.select_rows()
        scores, mode = self.context.scores, routing.mode if routing else "single"
        candidates, lineage = [scores.proposals[row].candidate for row in rows], self._rule_search.lineage
        policy = self._builder.create_policy(candidates, scores.values[rows], mode)
        return Selection(policy, [rows], routing, self._builder.suggest_demos(lineage.failures) if lineage else "")

    def select_survivors(self, scores: np.ndarray, max_count: int) -> list[int]:
        if not self._builder.can_route:
            rows = successive_halving.select_survivors(scores, max_count)
        elif self._config.selection == "top":
            rows = successive_halving.select_survivors(scores, max(max_count, self._config.keep))
        else:
            rows = selection.select_survivors(scores, max_count, self._config.keep)
        shared_row = self._find_shared_row()
        return rows + [shared_row] * (shared_row not in rows and selection.is_noninferior(scores, shared_row, rows[0]))

    def select_rows(self) -> tuple[list[int], Routing | None]:
        """Return the rows of the result and, if several were considered, the comparison of the modes."""
        scores, config = self.context.scores, self._config
        if lineage := self._rule_search.lineage:
            return [lineage.row], None
        rows = selection.select_members(scores.values, config.keep if self._builder.can_route else 1, config.selection)
        routing = self._builder.compare_modes(rows) if len(rows) > 1 else None
        if routing and routing.mode != "single":
            return rows, routing
        shared_row, best_row = self._find_shared_row(), rows[0]
        min_count = min(MIN_PAIRS, len(scores.rollouts[best_row]) * successive_halving.MIN_EVALUATED_SHARE)
        is_evaluated = len(scores.rollouts[shared_row]) >= min_count
        is_shared = is_evaluated and selection.is_noninferior(scores.values, shared_row, best_row)
        return [shared_row if is_shared else best_row], routing

    def _group_examples(self, current: Round) -> list[list[int]]:
        """Return, for each anchor, the indices of all exemplars in descending similarity."""
        config, rng, columns = self._config, self.context.rng, list(self.context.dataset.exemplars)
        count = current.proposal_count * 2 // 3 if config.self_correction == "all" else current.proposal_count
        count = config.groups or count + 1
        scores, vectors = self.context.scores.values[:, columns], self._builder.vectors[columns]
        points = grouping.compute_features(vectors, scores[1:], config.grouping, rng)
        if config.anchors == "random":
            anchors = rng.permutation(len(columns))[:count].tolist()
        else:
            weights = np.ones(len(columns))
            if current.number > 1:
                weights = grouping.compute_error_weights(scores[self._select_members()], vectors)
            anchors = grouping.sample_anchors(points, weights, count, rng)
        return [[columns[index] for index in grouping.sort_by_similarity(points, anchor)] for anchor in anchors]

    def _induce_instructions(self, groups: list[list[int]], current: Round) -> list[int]:
        builders = []
        for index, group in enumerate(groups):
            has_hints = self._config.hint_all_groups or index % 2 == 1
            hints = [*self._analyze_task(current), *self._render_guidance(group[0])] if has_hints else []
            exemplars = self.context.select_exemplars(group, self._config.group_size)
            arguments = (exemplars, index + current.number - 1, hints)
            builders.append(partial(self.context.task.fit_prompt, *arguments))
        return self._add_replies(self._request_replies("induce", builders, current), "induced", current)

    def _analyze_task(self, current: Round) -> list[str]:
        if self._analysis is None and self._config.analysis:
            self._analysis = []
            exemplars = self.context.select_exemplars(list(self.context.dataset.exemplars), ANALYSIS_EXEMPLARS)
            builder = partial(prompts.build_analysis_prompt, self.context.task, exemplars)
            for reply in self._request_replies("analyse", [builder], current):
                with suppress(UnusableReplyError):
                    self._analysis = [f"Notes: {strip_reasoning(reply)}"]
        return self._analysis or []

    def _render_guidance(self, anchor: int) -> list[str]:
        """Render the kept instructions with their scores, and the feedback on the failures nearest to `anchor`."""
        if not self._config.guidance:
            return []
        scores, members, vectors = self.context.scores, self._select_members(), self._builder.vectors
        rows = members if self._config.hint_all_groups else members[:2]
        scored = [(scores.get_instruction(row), scores.compute_mean(row) or 0.0) for row in rows if row]
        rollouts, score_range = scores.rollouts[members[0]], self.context.evaluator.score_range
        failed = [index for index, each in rollouts.items() if each.feedback and score_range.is_failure(each)]
        failed.sort(key=lambda index: -float(vectors[index] @ vectors[anchor]))
        feedback = list(dict.fromkeys(rollouts[index].feedback for index in failed))[:3]
        self.context.screen.leak_filter.add_values(feedback)
        return prompts.render_guidance(scored, feedback)

    def _correct_instructions(self, induced_rows: list[int], current: Round) -> None:
        """Rewrite instructions without needless restrictions. The originals stay, as a restriction may be the task."""
        scores, rows = self.context.scores, induced_rows if self._config.self_correction == "all" else []
        if self._config.self_correction == "kept":
            kept = [row for row in self._select_members() if row not in self._corrected_rows]
            others = induced_rows if current.count == 1 else successive_halving.rank_candidates(scores.values)
            rows = kept[:MAX_CORRECTIONS] or [row for row in others if row not in self._corrected_rows][:1]
        self._corrected_rows.update(rows)
        texts, builders = [scores.get_instruction(row) for row in rows], []
        keywords = self._request_replies(
            "words", [partial(prompts.build_keyword_prompt, text) for text in texts], current
        )
        for text, reply in zip(texts, keywords, strict=False):
            with suppress(UnusableReplyError):
                builders.append(partial(prompts.build_correction_prompt, text, strip_reasoning(reply)))
        self._add_replies(self._request_replies("correct", builders, current), "corrected", current)

    @cached_property
    def _shared_instructions(self) -> list[str]:
        """The best instructions of the earlier clusters, latest first. Reusing one can make a router unnecessary."""
        instructions = (each.context.scores.get_instruction(each.select_rows()[0][0]) for each in self._earlier)
        return list(filter(None, instructions))[::-1]

    def _find_shared_row(self) -> int:
        return next(filter(None, map(self.context.scores.find_row, self._shared_instructions)), 0)

    def _add_shared_instruction(self, current: Round) -> None:
        for instruction in self._shared_instructions[:1]:
            if self.context.is_new(Candidate(instruction)):
                self.context.add_candidate(Candidate(instruction), "carried over", current.number)
            # Evaluated first, because the writer's calls can exhaust a small allowance.
            self.context.evaluate_rows([self._find_shared_row()], 2, current.allowance)

    def _add_label_rules(self, current: Round) -> None:
        topics, affordable_count = self.context.topics, self.context.evaluator.count_affordable(current.allowance)
        is_affordable = self._rule_writer.count_requests(topics) <= INDUCTION_LABEL_SHARE * affordable_count
        if self._config.learns_rules and len(topics) > 1 and is_affordable:  # the groups already cover a single field
            self._rule_search.add_label_rules(0, INDUCTION_LABEL_SHARE, current.allowance)

    def _select_members(self) -> list[int]:
        return selection.select_members(self.context.scores.values, self._config.keep, self._config.selection)

    def _request_replies(self, step: str, builders: Sequence[PromptBuilder], current: Round) -> list[Reply]:
        return self._send_prompts(current.allowance, current.number, step, builders)

    def _send_prompts(
        self, allowance: Allowance, round_number: int, step: str, builders: Sequence[PromptBuilder]
    ) -> list[Reply]:
        label = f"{self.context.name} {round_number} {step}"  # hashed into the keys of stored replies
        texts = [*self.context.task.render(), *(each.candidate.instruction for each in self.context.scores.proposals)]
        min_chars = 2 * max(map(len, texts)) + MIN_RECORD_CHARS  # a prompt cuts a text that takes over half of it
        replies = self._writer.request_replies(label, builders, allowance, min_chars)
        self.context.report_replies(step, replies)
        return replies

    def _add_replies(self, replies: list[Reply], origin: str, current: Round) -> list[int]:
        instructions = self.context.screen.extract_instructions(replies)
        return [
            row for text in instructions if (row := self.context.add_candidate(Candidate(text), origin, current.number))
        ]
