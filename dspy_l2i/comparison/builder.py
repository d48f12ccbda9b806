"""Aggregation of each variant's rollouts into a `Comparison`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dspy_l2i.comparison.measurement import MeasuringRunner
from dspy_l2i.comparison.planning import Variant
from dspy_l2i.comparison.result import ALPHA, Comparison, ComparisonRow
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.evaluation.significance import compute_mean_interval
from dspy_l2i.program.rendering import compute_input_key
from dspy_l2i.runtime.budget import Spend


@dataclass(frozen=True)
class VariantRun:
    variant: Variant
    evaluator: Evaluator
    runner: MeasuringRunner
    rollouts: list[Rollout] = field(default_factory=list)  # on a prefix of `variant.examples`


def build_comparison(runs: Sequence[VariantRun], score_range: ScoreRange, spend: dict[str, Spend]) -> Comparison | None:
    """Return the results on the examples that every run finished, or None if there is none."""
    finished = list(zip(*(run.rollouts for run in runs), strict=False))
    paired = [rollouts for rollouts in finished if not any(rollout.is_oversized for rollout in rollouts)]
    if not paired:
        return None
    paired.sort(key=lambda rollouts: int(rollouts[0].example.key))
    columns = list(zip(*paired, strict=True))
    scores = np.array([[score_range.get_score(rollout) for rollout in column] for column in columns])
    low, high = min(score_range.min_observed, float(scores.min())), max(score_range.upper_bound, float(scores.max()))
    bounds, is_binary = (low, high if high > low else low + 1), bool(low == 0 and np.isin(scores, (0, high)).all())
    rows, notes = [], list(_describe_sample(runs, len(finished), columns[0]))
    for run, rollouts, row_scores in zip(runs, columns, scores, strict=True):
        interval = compute_mean_interval(row_scores, ALPHA, bounds, is_binary=is_binary)
        rows.append(_build_row(run, rollouts, row_scores, interval))
        notes += _describe_run(run, rollouts)
    if timeout_count := sum(each.timed_out_attempts for each in spend.values()):
        notes.append(f"Attempts that timed out may be billed beyond the cost above: {timeout_count:,}.")
    indices = [int(rollout.example.key) for rollout in columns[0]]
    comparison = Comparison(rows, indices, len(runs[0].variant.examples), bounds, spend, notes)
    return comparison.with_baseline(rows[0].program, rows[0].lm)


def _build_row(
    run: VariantRun, rollouts: Sequence[Rollout], scores: np.ndarray, interval: tuple[float, float]
) -> ComparisonRow:
    measurements = [run.runner.measurements[rollout.example.key] for rollout in rollouts]
    usages = [usage for each in measurements for usage in each.call_log.usages]
    prices = [usage.usd for usage in usages]
    durations = [
        each.seconds
        for each, rollout in zip(measurements, rollouts, strict=True)
        if not (each.call_log.has_replay or rollout.error)
    ]
    return ComparisonRow(
        program=run.variant.program_name,
        lm=run.variant.lm_name,
        score=float(scores.mean()),
        interval=interval,
        input_tokens=sum(usage.sent for usage in usages) / len(rollouts),
        output_tokens=sum(usage.received for usage in usages) / len(rollouts),
        tokens_estimated=any(usage.estimated for usage in usages),
        usd_per_1000=None if None in prices else 1000 * sum(filter(None, prices)) / len(rollouts),
        latency=float(np.median(durations)) if durations else None,
        failed_count=sum(rollout.score is None for rollout in rollouts),
        scores=scores.tolist(),
    )


def _describe_sample(runs: Sequence[VariantRun], finished_count: int, rollouts: Sequence[Rollout]) -> Iterator[str]:
    if finished_count < len(runs[0].variant.examples):
        yield f"The run stopped after a random sample of {finished_count:,} examples. Raise budget= to run them all."
    if oversized_count := finished_count - len(rollouts):
        yield f"Examples left out of every row, as a prompt was too large for the cap: {oversized_count:,}."
    if repeat_count := len(rollouts) - len({compute_input_key(rollout.example.inputs) for rollout in rollouts}):
        yield f"Examples that repeat an input, which makes the intervals too narrow: {repeat_count:,}."
    if runs[0].evaluator.executor.has_unattributed_calls:
        yield "A program's own worker made calls that are in no row's cost, and that may not have used the row's LM."


def _describe_run(run: VariantRun, rollouts: Sequence[Rollout]) -> Iterator[str]:
    variant, total = run.variant, len(rollouts)
    if errors := [rollout.error for rollout in rollouts if rollout.error]:
        cause = " ".join(run.evaluator.failures.describe_error(errors[0], 200).split())
        yield f"{variant} raised on {len(errors):,} of {total:,} examples, first {cause}"
    if unparsed_count := sum(rollout.score is None and not rollout.error for rollout in rollouts):
        yield f"{variant} had an unparsable reply on {unparsed_count:,} of {total:,} examples."
    models = {model for each in run.runner.measurements.values() for model in each.call_log.models}
    if other_models := sorted(models - {variant.settings["lm"].model}):
        yield f"{variant} called {', '.join(other_models)}, which its code selects. The row includes those calls."
