"""Statistics over results and their Markdown formatting, shared by the summary and the documentation tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy import stats

from benchmarks.quality.results import Result


def group_results[K](results: Iterable[Result], get_key: Callable[[Result], K]) -> dict[K, list[Result]]:
    """Return the groups in key order."""
    groups = defaultdict(list)
    for result in results:
        groups[get_key(result)].append(result)
    return dict(sorted(groups.items()))


def filter_results(results: Iterable[Result], **expected: object) -> list[Result]:
    """Return the results whose fields equal the `expected` values."""
    return [result for result in results if all(result[name] == value for name, value in expected.items())]


def index_by_task_and_seed(results: Iterable[Result]) -> dict[tuple[str, int], Result]:
    return {(result["task"], result["seed"]): result for result in results}


def pair_results(results: Iterable[Result], baseline_results: Iterable[Result]) -> list[tuple[Result, Result]]:
    """Return (result, baseline result) for each task and seed that both have."""
    baseline = index_by_task_and_seed(baseline_results)
    return [(result, baseline[key]) for key, result in index_by_task_and_seed(results).items() if key in baseline]


def compute_mean(results: Iterable[Result], field_name: str) -> float:
    return float(np.mean([result[field_name] for result in results]))


def compute_mean_usage(results: Sequence[Result], unit: str) -> float:
    """Return the mean "calls" or "tokens" of the task LM and the writer together."""
    return compute_mean(results, f"task_{unit}") + compute_mean(results, f"writer_{unit}")


def format_task_scores(results: Sequence[Result], tasks: Iterable[str], decimals: int = 0) -> list[str]:
    """Return the mean score on each of `tasks`, or "" for a task with no result."""
    groups = (filter_results(results, task=task) for task in tasks)
    return [f"{compute_mean(group, 'score'):.{decimals}f}" if group else "" for group in groups]


def format_paired_gain(results: Iterable[Result], baseline_results: Iterable[Result]) -> str:
    """Return the mean over tasks of the score difference in `pair_results`, with a 95% interval paired by example.

    The seeds of a task share its test examples, so each example's differences are averaged first. The interval covers
    the sampling of test examples, and not the variation between seeds.
    """
    differences_by_task = defaultdict(list)
    for result, baseline in pair_results(results, baseline_results):
        differences_by_task[result["task"]].append(np.subtract(result["scores"], baseline["scores"]))
    if not (tasks := [np.mean(differences, axis=0) for differences in differences_by_task.values()]):
        return ""
    mean = f"{np.mean([task.mean() for task in tasks]):+z.1f}".replace("+0.0", "0.0")
    if min(map(len, tasks)) < 2:
        return mean
    standard_error = np.linalg.norm([stats.sem(task) for task in tasks]) / len(tasks)
    return f"{mean} ± {stats.t.isf(0.025, sum(map(len, tasks)) - len(tasks)) * standard_error:.1f}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *lines = ("|" + "".join(f" {text} |" if text else " |" for text in row) for row in [header, *rows])
    return "\n".join([header_line, "|" + "---|" * len(header), *lines])
