"""Examples and rollouts as the writer reads them, fitted to its context."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.program.credentials import strip_credentials
from dspy_l2i.program.rendering import render_fields, render_value, truncate

MIN_VALUE_CHARS = 40


@dataclass(frozen=True)
class Record:
    parts: Sequence[tuple[str, Any]]  # (heading, value); a value without a heading is a list item
    title: str = ""


def build_rollout_record(rollout: Rollout, title: str, describe_error: Callable[[BaseException], str]) -> Record:
    """Return the input, each step, the output, the labels and the feedback. No value is repeated by a later step."""
    inputs = rollout.example.inputs
    outputs = {name: value for name, value in rollout.prediction.items() if not isinstance(value, dspy.History)}
    parts: list[tuple[str, Any]] = [("Input", inputs)]
    shown_texts = set(map(render_value, inputs.values()))
    for step in rollout.steps:
        step_inputs = strip_credentials(step.inputs, nested=True) if step.is_tool else step.inputs
        if received := {
            key: each for key, each in step_inputs.items() if step.is_tool or render_value(each) not in shown_texts
        }:
            parts += [(f"Step {step.name} received {key}", value) for key, value in received.items()]
            shown_texts.update(map(render_value, received.values()))
        if step.error:
            parts.append((f"Step {step.name} raised", describe_error(_find_first_parse_error(step.error))))
        elif len(rollout.steps) > 1 or render_value(step.outputs) != render_value(outputs):
            parts.append((f"Step {step.name} returned", {"": step.outputs} if step.is_tool else step.outputs))
            if isinstance(step.outputs, Mapping):
                shown_texts.update(map(render_value, step.outputs.values()))
    results = {
        "Output": outputs,
        "Error": rollout.error and describe_error(rollout.error),
        "Expected output": rollout.expected_outputs,
        "Score": "" if rollout.score is None else f"{rollout.score:.3g}",
        "Feedback": rollout.feedback,
    }
    return Record([*parts, *((heading, value) for heading, value in results.items() if value)], title)


def _find_first_parse_error(error: BaseException) -> BaseException:
    """An adapter retries in JSON, and the error of that attempt would hide the cause."""
    while isinstance(error, dspy.AdapterParseError) and isinstance(error.__context__, dspy.AdapterParseError):
        error = error.__context__
    return error


def fit_records(records: Sequence[Record], max_chars: int, min_count: int = 1) -> list[str]:
    """Render the leading `records` that fit whole in `max_chars`, or `min_count` with their longest values cut."""
    texts, remaining_chars = [], max_chars
    for record in records:
        text = _render_record(record, None)
        if (remaining_chars := remaining_chars - len(text) - 2) < 0:
            break
        texts.append(text)
    if len(texts) >= min(min_count, len(records)):
        return texts

    def render_records(limit: int) -> list[str]:
        return [_render_record(record, limit) for record in records[:min_count]]

    limits = range(MIN_VALUE_CHARS, max(max_chars, MIN_VALUE_CHARS) + 1)
    index = bisect_right(limits, max_chars, lo=1, key=lambda limit: len("\n\n".join(render_records(limit))))
    return render_records(limits[index - 1])


def _render_record(record: Record, limit: int | None) -> str:
    """`limit` applies to each field, so that a short one is never cut beside a long one."""
    lines = [record.title] if record.title else []
    for heading, value in record.parts:
        fields = value if isinstance(value, Mapping) else {"": value}
        text = render_fields({name: truncate(render_value(each), limit) for name, each in fields.items()})
        lines.append(f"{heading}: {text}" if heading else f"- {text}")
    return "\n".join(lines)
