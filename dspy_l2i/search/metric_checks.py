"""Checks of the metric and the labels, on predictions that are made up without any LM call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import dspy

from dspy_l2i.dspy_compat import get_input_keys
from dspy_l2i.errors import MetricError
from dspy_l2i.evaluation.exact_match import convert_value, exact_match, get_alternatives, is_equal
from dspy_l2i.evaluation.labels import check_labels, get_labels
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.program.rendering import get_choices
from dspy_l2i.search.dry_run import CallSize, get_program_signature, run_until_call

type Scorer = Callable[[dspy.Example, dict[str, Any]], float | None]  # None if the metric needs an LM


def trace_metric(
    program: dspy.Module, examples: Sequence[dspy.Example], metric: Metric, thread_count: int
) -> tuple[list[CallSize], ScoreRange]:
    """Score each example's own labels, and wrong outputs. Return the metric's LM calls and its `ScoreRange`."""
    signature, fields = get_program_signature(program), get_output_fields(program)
    calls: list[CallSize] = []
    correct_scores, margins, errors, score_range = set(), [], [], ScoreRange()

    def compute_score(calls: list[CallSize], example: dspy.Example, outputs: dict[str, Any]) -> float | None:
        values = {name: "" if outputs.get(name) is None else outputs[name] for name in fields}
        prediction = dspy.Prediction(**(values if signature else get_labels(example) | values))
        trace = [(predictor, example.inputs().toDict(), prediction) for predictor in program.predictors()]
        task = partial(metric.compute_score, example, prediction, trace)
        result = run_until_call(task, calls, program, thread_count)[0]
        return result.score if result else None

    for example in examples:
        labels = get_labels(example)
        outputs = {name: _convert_label(labels.get(name), field.annotation) for name, field in fields.items()}
        is_complete = all(outputs[name] is not None or fields[name].annotation is dspy.Reasoning for name in fields)
        try:
            score = compute_score(calls, example, outputs)
        except MetricError:
            raise
        except Exception as error:
            if "No LM is loaded" in str(error):  # DSPy raises a plain ValueError
                raise MetricError(
                    "The metric calls a predictor that has no LM. Give it one with set_lm, or call dspy.configure(lm=)."
                ) from error
            lacks_field = isinstance(error, AttributeError) and error.obj is example
            # Otherwise `outputs` may be the cause.
            if isinstance(error, NameError) or lacks_field or (signature and is_complete):
                errors.append(error)
            continue
        correct_scores.add(score if is_complete else None)
        if score is not None and (wrong := _score_wrong_outputs(partial(compute_score, []), example, outputs, fields)):
            margins.append([score - each for each in wrong])
            score_range.min_observed = min(score_range.min_observed, *wrong)
    if len(errors) == len(examples):
        raise MetricError(
            f"The metric raised {errors[0]!r} on a prediction that equals the example's labels. It is called as "
            f"metric(example, prediction), and the prediction's fields are {list(fields)}."
        ) from errors[0]
    if len(margins) > len(examples) / 2 and all(min(each) < 0 and max(each) <= 0 for each in margins):
        raise MetricError(
            "The metric scores each example's own label below a wrong answer, but higher scores must be better. "
            "If it returns an error or a distance, negate it."
        )
    for name, field in fields.items() if signature else ():
        _check_choices(partial(compute_score, []), examples, name, field.annotation)
    score = correct_scores.pop() if len(correct_scores) == 1 else None
    if score is not None and (score > 0 or min(map(min, margins), default=0) > 0):
        score_range.max_score = score
    elif metric.function is exact_match:
        score_range.max_score = 1.0
    return calls, score_range


def _score_wrong_outputs(
    compute_score: Scorer, example: dspy.Example, outputs: dict[str, Any], fields: dict[str, Any]
) -> list[float]:
    labelled = {name: value for name, value in outputs.items() if value is not None}
    scores = []
    for index in (0, 1) if labelled else ():
        wrong = {name: _create_wrong_value(value, fields[name].annotation, index) for name, value in labelled.items()}
        with suppress(Exception):  # the metric need not handle outputs that the program never returns
            scores.append(compute_score(example, wrong))
    return [score for score in scores if score is not None]


def _check_choices(compute_score: Scorer, examples: Sequence[dspy.Example], name: str, annotation: Any) -> None:
    """Refuse labels that are not among the output's choices, unless the metric maps them to those."""
    labels, choices = [get_labels(example).get(name) for example in examples], get_choices(annotation)
    if None in labels or len(choices) < 2 or any(_convert_label(label, annotation) is not None for label in labels):
        return
    scores = set()
    with suppress(Exception):
        values = [_convert_label(choice, annotation) for choice in choices]
        scores = {compute_score(each, {name: value}) for each in examples for value in values if value is not None}
    if len(scores) == 1 and None not in scores:
        raise MetricError(
            f"The label {name}={labels[0]!r} is not among the output's choices {list(choices)}, and the metric scores "
            "all of them equally. Convert the labels to those choices."
        )


def _create_wrong_value(value: Any, annotation: Any, index: int) -> Any:
    """Return another value of the same type: a greater or longer one for `index` 0, and a lesser or shorter for 1.

    A metric that ignores the label and prefers one direction thus scores one of the two below `value`.
    """
    if choices := [each for each in get_choices(annotation) if each != getattr(value, "value", value)]:
        return _convert_label([choices[-index]] if isinstance(value, list) else choices[-index], annotation)
    if isinstance(value, bool):
        return not value
    with suppress(ValueError, TypeError, OverflowError):
        return type(value)(int(float(value)) + (2, -2)[index])
    return (value * 2, value[: len(value) // 2])[index] if isinstance(value, str | list) else value


def prepare_labels(examples: list[dspy.Example], metric: Metric, program: dspy.Module) -> list[dspy.Example]:
    """Under the default metric, check the labels, and remove each None that its output's type makes a missing value."""
    if metric.function is not exact_match:
        return examples
    fields, is_known = get_output_fields(program), get_program_signature(program) is not None
    prepared = []
    for example in examples:
        missing = [name for name in fields if is_known and example.labels().get(name, "") is None]
        missing = [name for name in missing if name not in get_labels(example, fields)]
        prepared.append(example.without(*missing).with_inputs(*get_input_keys(example)) if missing else example)
    check_labels(prepared, fields, is_program_signature=is_known)
    return prepared


def get_output_fields(program: dspy.Module) -> dict[str, Any]:
    return {name: field for each in program.predictors() for name, field in each.signature.output_fields.items()}


def _convert_label(label: Any, annotation: Any) -> Any:
    """Return `label` as the type that the program returns, or None if it is not valid for that type."""
    for value in () if label is None else (label, *get_alternatives(label)):
        choices = [choice for choice in get_choices(annotation) if is_equal(value, choice)]
        for candidate in (value, *choices, *[str(value)] * isinstance(value, int | float)):
            if (converted := convert_value(candidate, annotation)) is not None:
                return converted
    return None
