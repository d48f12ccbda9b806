"""The programs that a task can be run with. Each takes `input` and returns `output`."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import dspy
import pydantic

from benchmarks.quality.metrics import compute_multiset_f1, normalize_answer


@dataclass
class ProgramSpec:
    build: Callable[[], dspy.Module]
    max_tokens: int  # for a local model; a hosted one keeps its own settings
    stop: str = "\n"
    parse_label: Callable[[str], Any] = str
    metric: Callable[[Any, str], float] | None = None  # None: the task's own metric


def _estimate_max_tokens(task_file: dict[str, Any]) -> int:
    lengths = sorted(len(row["outputs"][0]) for row in task_file["train"])
    return lengths[len(lengths) * 95 // 100] // 2 + 5


def create_bare_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    return ProgramSpec(lambda: dspy.Predict("input -> output"), _estimate_max_tokens(task_file))


def create_written_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    return ProgramSpec(
        lambda: dspy.Predict(dspy.Signature("input -> output", reference)), _estimate_max_tokens(task_file)
    )


def _build_typed_predictor(annotation: Any) -> dspy.Module:
    return dspy.Predict(
        dspy.make_signature({"input": (str, dspy.InputField()), "output": (annotation, dspy.OutputField())})
    )


def create_literal_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    return ProgramSpec(lambda: _build_typed_predictor(Literal[tuple(task_file["labels"])]), 10)


def create_extractor_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    """A pydantic model of the task's slots, scored by F1 over (slot, value) pairs."""
    slots = pydantic.create_model("Slots", **dict.fromkeys(task_file["slots"], (str | None, None)))

    def count_slot_values(values: dict[str, Any]) -> Counter:
        return Counter((slot, normalize_answer(value)) for slot, value in values.items() if value)

    def score_slots(answer: pydantic.BaseModel, gold: str) -> float:
        return compute_multiset_f1(count_slot_values(dict(answer)), count_slot_values(json.loads(gold)))

    return ProgramSpec(lambda: _build_typed_predictor(slots), 90, "\n\n", json.loads, score_slots)


def create_applied_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    """A program with the task's `start_instruction`, if any. Its output is typed if the task has labels or slots."""
    if has_labels := "labels" in task_file:
        spec = replace(create_literal_spec(task_file, reference), max_tokens=16)
    elif "slots" in task_file:
        spec = create_extractor_spec(task_file, reference)
    else:
        spec = replace(create_bare_spec(task_file, reference), max_tokens=48)
    instruction = task_file.get("start_instruction", "") + (" Reply with the label alone." if has_labels else "")

    def build_predictor() -> dspy.Module:
        signature = spec.build().signature
        return dspy.Predict(signature.with_instructions(instruction.strip() or signature.instructions))

    return replace(spec, build=build_predictor)


def create_reasoner_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    return ProgramSpec(lambda: dspy.ChainOfThought("input -> output"), 120, "\nInput:")


class TwoStepPipeline(dspy.Module):
    """The first step has no labels of its own."""

    def __init__(self) -> None:
        self.draft = dspy.Predict("input -> draft")
        self.finish = dspy.Predict("input, draft -> output")

    def forward(self, input: str) -> dspy.Prediction:
        return self.finish(input=input, draft=self.draft(input=input).draft)


def create_pipeline_spec(task_file: dict[str, Any], reference: str) -> ProgramSpec:
    return ProgramSpec(TwoStepPipeline, _estimate_max_tokens(task_file))


PROGRAM_FACTORIES = {
    "": create_bare_spec,
    "written": create_written_spec,
    "literal": create_literal_spec,
    "extractor": create_extractor_spec,
    "applied": create_applied_spec,
    "reasoner": create_reasoner_spec,
    "pipeline": create_pipeline_spec,
}
