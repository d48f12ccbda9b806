"""Which fields of the examples are labels. Any other field may be private, so no writer or report gets it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dspy

from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.search.dry_run import EXAMPLE_COUNT, CallSize, run_until_call
from dspy_l2i.search.metric_checks import get_output_fields


class _ConstantPrediction(dspy.Prediction):  # type: ignore[misc]
    """Has `value` under any name, because a program's `forward` may rename the outputs."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value = value

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self._value

    def __getitem__(self, name: str) -> Any:
        return self._value

    def get(self, name: str, default: Any = None) -> Any:
        return self._value


def find_label_names(
    program: dspy.Module, examples: Sequence[dspy.Example], metric: Metric, thread_count: int
) -> set[str]:
    """Return the outputs of the predictors and, if no example has one of those, the fields that `metric` needs."""
    names, sample = set(get_output_fields(program)), examples[:EXAMPLE_COUNT]
    fields = {name for example in sample for name in get_labels(example)}
    if not names.isdisjoint(fields):
        return names
    if metric.function is exact_match:  # it selects the labels by the names in each prediction
        return names | fields if len(fields) == 1 else names
    for example in sample:
        candidates = [name for name in get_labels(example) if name not in names]
        names.update(name for name in candidates if _needs_field(metric, example, name, program, thread_count))
    return names


def _needs_field(metric: Metric, example: dspy.Example, name: str, program: dspy.Module, thread_count: int) -> bool:
    """Return whether omitting the field `name` changes the error, score or LM call of `metric`. No call is sent."""

    def run_metric(argument: dspy.Example) -> tuple[type | None, Any]:
        calls: list[CallSize] = []
        task = partial(metric.compute_score, argument, _ConstantPrediction(example[name]), [])
        try:
            result = run_until_call(task, calls, program, thread_count)[0]
        except Exception as error:
            return type(error), None
        return None, result.score if result else [call.input_tokens for call in calls]

    complete, omitted = run_metric(example), run_metric(example.without(name))
    if complete[0] != omitted[0]:
        return True
    return complete != omitted and complete == run_metric(example)  # the repetition excludes a random metric
