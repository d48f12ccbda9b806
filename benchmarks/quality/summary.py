"""Summarize any results file as tables and a plot of score against calls."""

from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.quality.aggregation import (
    compute_mean,
    compute_mean_usage,
    format_paired_gain,
    format_table,
    format_task_scores,
    group_results,
    index_by_task_and_seed,
)
from benchmarks.quality.results import Result, load_results

DEFAULT_BASELINE = "gepa-our-proposer"
USAGE_DECIMALS = {
    "task_calls": 0,
    "writer_calls": 0,
    "task_tokens": 0,
    "writer_tokens": 0,
    "calls_per_input": 2,
    "prompt_tokens_per_input": 0,
}
MAX_MEMOIZED_FRACTION = 0.25  # an experiment with more of its calls served by --memo is excluded from mean seconds


def write_summary(results_path: Path, baseline: str) -> str:
    """Write NAME.summary.md and NAME.png beside the results file NAME.jsonl, and return the summary."""
    results = load_results(results_path)
    summary = format_summary(results, baseline)
    results_path.with_suffix(".summary.md").write_text(summary, encoding="utf-8")
    if results:
        plot_scores(results).savefig(results_path.with_suffix(".png"), dpi=120)
    return summary


def format_summary(results: list[Result], baseline: str) -> str:
    return "\n".join(
        f"## {title}\n\n{_format_score_table(group)}\n\n{_format_cost_table(group, baseline)}\n"
        for title, group in _group_by_task_type(results).items()
    )


def plot_scores(results: list[Result]) -> Figure:
    """Plot only the methods and budgets that ran the largest set of (task, seed) pairs, so that means compare."""
    sections = _group_by_task_type(results)
    figure = Figure((6 * len(sections), 4), layout="constrained")
    all_axes = figure.subplots(1, len(sections), squeeze=False)[0]
    for axes, (title, section) in zip(all_axes, sections.items(), strict=True):
        groups = _group_by_budget_and_method(section).values()
        pairs = max(map(index_by_task_and_seed, groups), key=len).keys()
        comparable = [result for group in groups if index_by_task_and_seed(group).keys() == pairs for result in group]
        for method, method_results in group_results(comparable, itemgetter("method")).items():
            points = _group_by_budget_and_method(method_results).values()
            calls = [compute_mean_usage(point, "calls") for point in points]
            scores = [compute_mean(point, "score") for point in points]
            axes.plot(calls, scores, "o-", label=method)
        axes.set(title=title, xlabel="Task and writer calls", ylabel=f"Mean test score of {len(pairs)} experiments")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
    return figure


def _group_by_task_type(results: Iterable[Result]) -> dict[str, list[Result]]:
    return group_results(results, lambda result: "Mixed tasks" if "+" in result["task"] else "Single-cluster tasks")


def _group_by_budget_and_method(results: Iterable[Result]) -> dict[tuple[int, str], list[Result]]:
    return group_results(results, itemgetter("budget", "method"))


def _format_score_table(results: list[Result]) -> str:
    tasks = sorted({result["task"] for result in results})
    rows = [
        [method, str(budget), *format_task_scores(group, tasks, decimals=1)]
        for (budget, method), group in _group_by_budget_and_method(results).items()
    ]
    return format_table(["Method", "Budget", *tasks], rows)


def _format_cost_table(results: list[Result], baseline: str) -> str:
    groups = _group_by_budget_and_method(results)
    baseline_groups = {budget: group for (budget, method), group in groups.items() if method == baseline}
    header = [
        *("Method", "Budget", "Experiments", "Score", "Without holdout test"),
        *(f"Gain on {baseline} at {budget}" for budget in baseline_groups),
        *(name.replace("_", " ") for name in USAGE_DECIMALS),
        *("seconds", "usable"),
    ]
    rows = [
        [
            *(method, str(budget), str(len(group)), f"{compute_mean(group, 'score'):.1f}"),
            f"{np.mean([result.get('rejected_score', result['score']) for result in group]):.1f}",
            *("" if other is group else format_paired_gain(group, other) for other in baseline_groups.values()),
            *(f"{compute_mean(group, name):,.{decimals}f}" for name, decimals in USAGE_DECIMALS.items()),
            *(_format_mean_seconds(group), _format_usable_fraction(group)),
        ]
        for (budget, method), group in groups.items()
    ]
    return format_table(header, rows)


def _format_mean_seconds(results: list[Result]) -> str:
    timed_results = [
        result
        for result in results
        if result["memoized_calls"] <= MAX_MEMOIZED_FRACTION * (result["task_calls"] + result["writer_calls"])
    ]
    return f"{compute_mean(timed_results, 'seconds'):.0f}" if timed_results else ""


def _format_usable_fraction(results: list[Result]) -> str:
    usable, unusable = (sum(result["proposals"].get(name, 0) for result in results) for name in ("usable", "unusable"))
    return f"{usable / (usable + unusable):.0%}" if usable + unusable else ""
