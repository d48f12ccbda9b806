"""Paired comparison of a challenger with the baseline, on as few examples as decide it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice

import dspy
import numpy as np

from dspy_l2i.evaluation import significance
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.rollout import KeyedExample, Rollout
from dspy_l2i.runtime.allowance import Allowance

type Pair = tuple[Rollout, ...]  # one example's rollout under the baseline and, if there is one, the challenger


@dataclass(frozen=True)
class HoldoutResult:
    pairs: list[Pair]
    scores: np.ndarray  # [pairs, programs]
    decision: significance.Decision | None  # None if nothing was compared
    oversized_count: int  # examples on which the cap refused a prompt of either program

    @property
    def is_improved(self) -> bool:
        return self.decision is not None and self.decision.is_improved


def compare_programs(
    evaluator: Evaluator,
    examples: Sequence[KeyedExample],
    programs: Sequence[dspy.Module],
    allowance: Allowance,
    max_perfect_pairs: int = 0,
) -> HoldoutResult:
    """Evaluate `programs`, the baseline and an optional challenger, on more `examples` until the test is final.

    While the better program has passed every example, evaluation continues up to `max_perfect_pairs`, so that a few
    passes are not reported as a perfect score.

    A prompt that the cap refuses counts against the challenger. If it is the challenger's, the rollout fails. If it is
    the baseline's, the example is omitted from the scores, and the test assumes the maximum score for the baseline.
    """
    max_pairs = min(len(examples), evaluator.count_affordable(allowance) // len(programs))
    score_range, remaining = evaluator.score_range, iter(examples)
    pairs: list[Pair] = []
    omitted: list[Pair] = []
    decision, scores = None, np.empty((0, len(programs)))
    for size in significance.compute_sample_sizes(max_pairs):
        for pair in _evaluate_pairs(evaluator, remaining, programs, size - len(pairs), allowance):
            (omitted if pair[0].is_oversized else pairs).append(pair)
        if not pairs:
            break
        scores = np.array([[score_range.get_score(rollout) for rollout in pair] for pair in pairs])
        if len(programs) == 2:
            unpaired = np.array([score_range.get_score(pair[1]) for pair in omitted if not pair[1].is_oversized])
            scale = max(score_range.upper_bound - score_range.min_observed, np.ptp(scores)) or 1.0
            # A sample that the budget cut short is the last one. That does not depend on the scores.
            last_size = max_pairs if len(pairs) == size else len(pairs)
            arguments = (last_size, scale, unpaired - score_range.upper_bound)
            latest = significance.evaluate_differences(
                np.diff(scores)[:, 0], *arguments, is_binary=score_range.is_binary
            )
            decision = replace(decision, interval=latest.interval) if decision and decision.is_final else latest
        selected_index = int(bool(decision and decision.is_improved))
        needs_more_pairs = size < max_perfect_pairs and all(score_range.is_max(pair[selected_index]) for pair in pairs)
        if len(pairs) < size or not (needs_more_pairs or (decision and not decision.is_final)):
            break
    return HoldoutResult(pairs, scores, decision, len(omitted) + sum(pair[-1].is_oversized for pair in pairs))


def _evaluate_pairs(
    evaluator: Evaluator,
    remaining: Iterator[KeyedExample],
    programs: Sequence[dspy.Module],
    count: int,
    allowance: Allowance,
) -> list[Pair]:
    """Evaluate examples until `count` of them are not oversized for the baseline, or `allowance` runs out."""
    pairs: list[Pair] = []
    while examples := list(islice(remaining, count - sum(not pair[0].is_oversized for pair in pairs))):
        jobs = [(program, example) for example in examples for program in programs]
        rollouts = evaluator.evaluate(jobs, allowance, record_messages=True)
        pairs += [pair for pair in batched(rollouts, len(programs)) if len(pair) == len(programs)]
        if len(rollouts) < len(jobs):
            break
    return pairs
