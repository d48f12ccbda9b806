"""The search over a list of rules: induce it from the labels, edit it from errors, and shorten it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np

from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.proposal.dataset import INITIAL_ROLLOUTS
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.rule_writer import RuleWriter
from dspy_l2i.proposal.rules import Change, apply_edit, split_rules
from dspy_l2i.proposal.topics import find_topic_name
from dspy_l2i.proposal.writer import PromptBuilder
from dspy_l2i.report.events import NoteAdded
from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search import loop, simplification
from dspy_l2i.search.context import SearchContext
from dspy_l2i.search.error_learning import ErrorLearner
from dspy_l2i.search.lineage import Lineage
from dspy_l2i.search.rule_ablation import drop_harmful_rules

START_SELECTION_SHARE = 0.3
MIN_CLEAR_LOSS = 1.5  # in examples
SCAN_SHARE = 0.45  # of what remains in a round, for new examples
MAX_SCAN_SIZE = 80  # in the first round; it grows by as much in each later one
MAX_ROUNDS, MAX_STALE_ROUNDS = 8, 3
MIN_ROUND_ROLLOUTS = 5
LARGE_GAIN = 0.2  # of the metric's range; the holdout test needs fewer examples to show it
SIMPLIFICATION_SHARE, MIN_ROLLOUTS_TO_SIMPLIFY = 0.12, 200  # with fewer, it gets only what the rounds leave

type SendStep = Callable[[Allowance, int, str, Sequence[PromptBuilder]], list[Reply]]  # takes a round and a step


@dataclass(frozen=True)
class RuleSettings:
    round_count: int | None
    group_count: int
    group_size: int
    learns_from_errors: bool
    generalizes: bool
    label_request_share: float  # of the affordable rollouts, at most, for a writer that takes a request per label
    inherits_shortlist: bool = False  # the rules of the earlier compile come with a shortlist of labels


class RuleSearch:
    """`vectors` are the embeddings of `context.examples`. `select_routing` is called once failures are known."""

    def __init__(
        self,
        context: SearchContext,
        vectors: np.ndarray,
        writer: RuleWriter,
        send: SendStep,
        settings: RuleSettings,
        select_routing: Callable[[Lineage, Allowance], None] = lambda lineage, allowance: None,
    ) -> None:
        self._context, self._vectors, self._writer, self._send = context, vectors, writer, send
        self._settings, self._select_routing = settings, select_routing
        self.lineage: Lineage | None = None  # None until a start is selected

    def run(self, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
        """Select a start among the baseline, the user's `seeds` and the rules from the labels, and refine it.

        The last two extend what remains of an inherited seed after its ablation.
        """
        context = self._context
        inherited = Candidate(shortlists_labels=self._settings.inherits_shortlist).with_rules(
            rule for text, origin in seeds if origin == "inherited" for rule in split_rules(text, origin)
        )
        row = 0 if inherited == Candidate() else context.add_candidate(inherited, "inherited", 0) or 0
        lineage = Lineage(context, self._vectors, row)
        self.lineage = lineage if row else None
        context.evaluate_rows([row], INITIAL_ROLLOUTS, allowance)  # the student's rollouts, which are paid for
        is_solved = loop.is_solved(context, row, context.evaluator.count_affordable(allowance), allowance)
        lineage.advance(row)
        lineage.report_progress(allowance, "" if is_solved else "earlier rules" if row else "labels")
        if is_solved:
            return "perfect"
        if row:
            drop_harmful_rules(lineage, self._create_learner(lineage), allowance)
        rows = [self._add_user_seed(lineage, text) for text, origin in seeds if origin != "inherited"]
        rows.append(self.add_label_rules(lineage.row, self._settings.label_request_share, allowance) or lineage.row)
        return self.refine(self._select_start([row for row in rows if row], allowance), allowance)

    def _add_user_seed(self, lineage: Lineage, text: str) -> int | None:
        rules = [*([] if self._context.task.rewrite else lineage.rules), *split_rules(text, "user")]
        return self._context.add_candidate(lineage.candidate.with_rules(rules), "user", 0)

    def add_label_rules(self, row: int, max_share: float, allowance: Allowance) -> int | None:
        """Extend the candidate at `row` by the topics that it does not define, and return the new row.

        The requests take at most `max_share` of `allowance`.
        """
        context, known_rules = self._context, self._context.get_rules(row)
        defined_names = {find_topic_name(rule.text, context.topics) for rule in known_rules}
        topics = [topic for topic in context.topics if topic.name not in defined_names]
        if not topics or not (request_count := int(context.evaluator.count_affordable(allowance) * max_share)):
            return None
        if self._writer.count_requests(topics) > request_count:
            count = len(topics) * request_count // self._writer.count_requests(topics)
            note = f"the budget paid for the rules of {count} of {len(topics)} labels and fields."
            context.emit_event(NoteAdded(context.name, note))
            topics = topics[:count]
        rules = self._writer.induce_rules(topics, context.dataset.exemplars, partial(self._send, allowance, 1))
        if rules and (merged := apply_edit(known_rules, [Change(None, rule) for rule in rules])):
            return context.add_candidate(context.scores.proposals[row].candidate.with_rules(merged), "labels", 1)
        return None

    def refine(self, row: int, allowance: Allowance) -> StopReason:
        """Edit the candidate at `row` until no failure is left to learn from, and then shorten it."""
        context, evaluator = self._context, self._context.evaluator
        if not self.lineage or self.lineage.row != row:
            self.lineage = Lineage(context, self._vectors, row)
        lineage, start_beats_baseline = self.lineage, self._compute_gain(row) > 0
        rounds_allowance = allowance
        if (count := evaluator.count_affordable(allowance)) >= MIN_ROLLOUTS_TO_SIMPLIFY:
            reserved = evaluator.rollout_cost * int(count * SIMPLIFICATION_SHARE)
            rounds_allowance = allowance.reserve(reserved)
        reason = self._run_rounds(lineage, rounds_allowance)
        lineage.report_progress(allowance, "final")
        if not start_beats_baseline:
            simplification.prune_label_rules(lineage, allowance)
        if self._settings.generalizes:
            send = partial(self._send, allowance, lineage.round_number)
            simplification.generalize_rules(lineage, self._writer, send, allowance)
        simplification.prune_rules(lineage, allowance)
        lineage.report_progress(allowance)
        return reason

    def _select_start(self, rows: list[int], allowance: Allowance) -> int:
        """Return the best of `rows`, unless it clearly loses to the baseline."""
        context, scores = self._context, self._context.scores
        example_count = len(context.dataset.examples)
        rollout_count = int(context.evaluator.count_affordable(allowance) * START_SELECTION_SHARE)
        if not rows:
            return 0
        sizes = successive_halving.compute_rung_sizes(len(rows)) if len(rows) > 1 else []
        for size in sizes:
            counts = [len(scores.rollouts[row]) for row in rows[:size]]
            prefix = successive_halving.compute_affordable_prefix(counts, rollout_count // len(sizes), example_count)
            context.evaluate_rows(rows[:size], min(max(prefix, 2), MAX_SCAN_SIZE), allowance)
            rows = [row for row in successive_halving.rank_candidates(scores.values) if row in rows[:size]] or rows
        size, row = INITIAL_ROLLOUTS, rows[0]
        while True:
            context.evaluate_rows([0, row], size, allowance)
            if scores.rollouts[row] and self._compute_gain(row) > -MIN_CLEAR_LOSS:
                return row
            # A loss on a few examples is often noise, so it is tested on twice as many.
            is_affordable = context.evaluator.count_affordable(allowance) >= 3 * size
            if size >= min(example_count, 4 * INITIAL_ROLLOUTS) or not is_affordable:
                return 0
            size *= 2

    def _compute_gain(self, row: int) -> float:
        """Return the gain over the baseline in examples, on the leading ones. Later ones were selected by score."""
        values = self._context.scores.values
        differences = takewhile(np.isfinite, values[row] - values[0])
        return float(sum(differences) / successive_halving.compute_range(values))

    def _create_learner(self, lineage: Lineage) -> ErrorLearner:
        return ErrorLearner(lineage, self._writer, self._settings.group_count, self._settings.group_size)

    def _run_rounds(self, lineage: Lineage, allowance: Allowance) -> StopReason:
        settings, evaluator = self._settings, self._context.evaluator
        learner = self._create_learner(lineage)
        round_count, stale_count = settings.round_count or MAX_ROUNDS, 0
        for index in range(round_count):
            if lineage.estimate_gain() >= LARGE_GAIN:
                allowance = allowance.release()
            if (affordable_count := evaluator.count_affordable(allowance)) < MIN_ROUND_ROLLOUTS:
                return "budget"
            lineage.report_progress(allowance, f"errors, round {index + 1}")
            lineage.round_number += 1
            scan_size = min(int(affordable_count * SCAN_SHARE), MAX_SCAN_SIZE * (index + 1))
            self._scan_examples(lineage, learner, scan_size, allowance)
            if index == 0:
                self._select_routing(lineage, allowance)
                lineage.evaluate_columns(
                    learner.list_open_failures()[: evaluator.count_affordable(allowance) // 3], allowance
                )
            row, has_failures = lineage.row, bool(learner.list_open_failures()) and settings.learns_from_errors
            if has_failures and evaluator.count_affordable(allowance) >= MIN_ROUND_ROLLOUTS:
                if not learner.run_round(partial(self._send, allowance, lineage.round_number), allowance):
                    return "budget"
                stale_count = stale_count + 1 if lineage.row == row else 0
            is_exhausted = len(lineage.latest) == len(self._vectors) or scan_size >= MAX_SCAN_SIZE
            if not has_failures and (is_exhausted or not settings.learns_from_errors):
                return "perfect" if all(map(evaluator.score_range.is_max, lineage.latest.values())) else "converged"
            if stale_count >= MAX_STALE_ROUNDS and not settings.round_count:
                return "converged"
        return "rounds" if evaluator.count_affordable(allowance) >= MIN_ROUND_ROLLOUTS else "budget"

    def _scan_examples(self, lineage: Lineage, learner: ErrorLearner, count: int, allowance: Allowance) -> None:
        """Evaluate the failures that a new rule may have fixed, and new examples, up to `count` in all."""
        outdated = [column for column in learner.list_open_failures() if not lineage.is_current(column)]
        new_columns = [column for column in range(len(self._vectors)) if column not in lineage.latest]
        lineage.evaluate_columns([*outdated, *new_columns][:count], allowance)
