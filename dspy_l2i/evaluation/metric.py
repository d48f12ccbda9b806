"""Calling any DSPy metric as DSPy's own optimizers do."""

import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dspy
import numpy as np

from dspy_l2i.errors import MetricError
from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.program.rendering import truncate
from dspy_l2i.runtime.interception import await_in_scope

type Trace = list[tuple[dspy.Predict, dict[str, Any], dspy.Prediction]]  # as in `dspy.settings.trace`


class MetricResult(NamedTuple):
    score: float
    feedback: str
    is_boolean: bool  # the metric returned a bool, so its maximum is 1


class Metric:
    """Wraps a sync or async metric with 2, 3 or 5 parameters. None selects `exact_match`."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self.function = exact_match if function is None else function
        if not callable(self.function) or inspect.isclass(self.function):
            raise MetricError(f"metric must be a function or callable object, not {function!r}.")
        self._call = target = self.function
        if isinstance(target, dspy.Module):
            is_sync = hasattr(type(target), "forward")
            self._call = target if is_sync else target.acall
            target = partial(type(target).forward if is_sync else type(target).aforward, target)
        signature = get_signature(target)
        self._required_count = _count_required_arguments(signature)
        names = [*signature.parameters, *[""] * 4]
        self._takes_trace = self._required_count > 2 or names[2] == "trace"
        self.takes_predictor = self._required_count == 5 or names[3] == "pred_name"

    def compute_score(
        self, example: dspy.Example, prediction: Any, trace: Trace, before_retry: Callable[[], None] = lambda: None
    ) -> MetricResult:
        """Score `prediction` with `trace=None`, as DSPy does, because many metrics return only pass or fail otherwise.

        A metric that fails on that None is called again with `trace`.
        """
        padding = [None] * (self._required_count - 2)
        try:
            return self._invoke(example, prediction, *padding)
        except (TypeError, AttributeError) as error:
            if not (self._takes_trace and "NoneType" in str(error)):
                raise
        before_retry()
        return self._invoke(example, prediction, trace, *padding[1:])

    def compute_feedback(
        self, example: dspy.Example, prediction: Any, trace: Trace, name: str, predictor_trace: Trace
    ) -> str:
        """Return the feedback on the predictor `name`, which GEPA requests in this way. Requires `takes_predictor`."""
        return self._invoke(example, prediction, trace, name, predictor_trace).feedback

    def _invoke(self, *arguments: Any) -> MetricResult:
        result = self._call(*arguments)
        result = await_in_scope(result) if inspect.isawaitable(result) else result
        value, feedback = result, ""
        if isinstance(result, dspy.Prediction):
            value, feedback = result.get("score"), str(result.get("feedback") or "")
        try:
            score = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, OverflowError):
            score = math.nan
        if not math.isfinite(score):
            raise MetricError(
                f"The metric returned {truncate(repr(result), 200)}. Return a bool, a finite number, or "
                "dspy.Prediction(score=..., feedback=...) on every path."
            )
        return MetricResult(score, feedback, isinstance(value, bool | np.bool_))


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may name a type that is imported only for type checking. That becomes a forward reference."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _count_required_arguments(signature: inspect.Signature) -> int:
    for count in (2, 3, 5):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count
    raise MetricError(
        f"The metric takes {signature}. It must take (example, prediction), optionally followed by trace, "
        "or by trace, pred_name and pred_trace."
    )
