"""The tables of docs/benchmarks.md that are computed from the committed results."""

from collections.abc import Iterator
from operator import itemgetter

from benchmarks.quality.aggregation import (
    compute_mean,
    compute_mean_usage,
    filter_results,
    format_paired_gain,
    format_table,
    format_task_scores,
    group_results,
)
from benchmarks.quality.results import RESULTS_DIRECTORY, Result, load_results
from benchmarks.quality.suites import SUITES

METHOD_LABELS = {
    "start": "The starting program",
    "logistic-regression": "Logistic regression, no LM",
    "nearest-shots": "`KNNFewShot`",
    "mipro:demos=4": "MIPROv2 with demos",
    "gepa": "GEPA",
    "gepa-our-proposer": "GEPA with our proposer",
    "aio:gradient=frozen": "AIO, frozen",
    "aio": "**AIO**",
    "adain": "**AdaIn**",
    "adain:demos=auto": "**AdaIn** with demos",
}


def format_doc_tables() -> dict[str, str]:
    """Return each table by the name in its `<!-- table: NAME -->` marker, which is that of its results file."""
    results_by_name = {path.stem: load_results(path) for path in RESULTS_DIRECTORY.glob("*.jsonl")}
    return {
        name: _format_suite(results, SUITES[name].baseline) if name in SUITES else _format_papers(results)
        for name, results in results_by_name.items()
    }


def _iterate_rows(results: list[Result]) -> Iterator[tuple[str, list[Result]]]:
    for method, label in METHOD_LABELS.items():
        for budget, group in group_results(filter_results(results, method=method), itemgetter("budget")).items():
            yield f"{label}, {budget} calls" if budget else label, group


def _format_suite(results: list[Result], baseline: str) -> str:
    """A row that lacks a task has no mean. Its gain and costs are over the tasks that it has."""
    tasks, baseline_results = sorted({result["task"] for result in results}), filter_results(results, method=baseline)
    rows = [
        [
            *(label, *format_task_scores(group, tasks)),
            f"{compute_mean(group, 'score'):.1f}" if {each["task"] for each in group} == set(tasks) else "",
            "" if group[0]["method"] == baseline else format_paired_gain(group, baseline_results),
            *(_format_usage(group, unit) for unit in ("calls", "tokens")),
            f"{compute_mean(group, 'prompt_tokens_per_input'):.0f}",
        ]
        for label, group in _iterate_rows(results)
    ]
    names = [task.partition("@")[0] for task in tasks]
    return format_table(["Method", *names, "Mean", "Gain", "Calls", "Tokens", "Prompt tokens per input"], rows)


def _format_papers(results: list[Result]) -> str:
    rows = []
    for label, group in _iterate_rows(results):
        subsets = group_results(group, lambda result: "+" in result["task"]).values()
        rows.append([label, *(f"{compute_mean(each, 'score'):.1f}" for each in subsets), _format_usage(group, "calls")])
    return format_table(["Method", "Six single tasks", "Two mixes of three", "Calls"], rows)


def _format_usage(results: list[Result], unit: str) -> str:
    return f"{compute_mean_usage(results, unit):,.0f}"
