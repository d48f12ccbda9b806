"""The examples of one predictor: what it receives, and what it should return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_origin

import dspy

from dspy_l2i.dspy_compat import serialize_for_json
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.exact_match import get_alternatives
from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.rollout import KeyedExample, Rollout
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.program.predictors import get_task_signature, has_single_predictor
from dspy_l2i.program.rendering import render_value, truncate
from dspy_l2i.runtime.allowance import Allowance

INITIAL_ROLLOUTS = 8
MIN_EXEMPLARS = 3  # a predictor with fewer is not tuned


@dataclass(frozen=True)
class Exemplar:
    """An input-output pair of one predictor, as the writer sees it."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    rating: str = ""  # the score and feedback, if `outputs` is a model's attempt and not a label

    def is_demo_for(self, predictor: dspy.Predict) -> bool:
        """Return whether `outputs` are labels under the names that `predictor` shows in a demo."""
        return not self.rating and not self.outputs.keys().isdisjoint(predictor.signature.output_fields)

    def to_demo(self) -> dict[str, Any]:
        """Return JSON data, which renders the same prompt and, unlike a URL or a set, can be saved."""
        return {name: serialize_for_json(value) for name, value in (self.inputs | self.outputs).items()}


@dataclass(frozen=True)
class PredictorDataset:
    """The `examples` that reach a predictor, its `inputs` on each, and its `exemplars` by index in `examples`."""

    examples: list[KeyedExample]
    inputs: list[dict[str, Any]]
    exemplars: dict[int, Exemplar]
    traced_count: int  # the rollouts from which it was inferred
    has_targets: bool = False  # the exemplars' outputs are labels or a teacher's, and not the predictor's own
    untraced_examples: Sequence[KeyedExample] = ()  # search examples for which the predictor's inputs are unknown

    def select(self, indices: Sequence[int]) -> "PredictorDataset":
        exemplars = {new: self.exemplars[old] for new, old in enumerate(indices) if old in self.exemplars}
        examples, inputs = [self.examples[index] for index in indices], [self.inputs[index] for index in indices]
        return replace(self, examples=examples, inputs=inputs, exemplars=exemplars, untraced_examples=())


def collect_dataset(
    evaluator: Evaluator,
    program: dspy.Module,
    name: str,
    examples: list[KeyedExample],
    teacher: dspy.Module | None,
    allowance: Allowance,
) -> PredictorDataset:
    """Infer the dataset of predictor `name` from traces of `program` and `teacher`, which are evaluation copies.

    A few rollouts suffice if the predictor's inputs and labels are fields of the examples. Otherwise up to 40% of
    `allowance` is spent.
    """

    def trace(module: dspy.Module, subset: Sequence[KeyedExample]) -> list[Rollout]:
        return evaluator.evaluate([(module, example) for example in subset], allowance, predictor_name=name)

    affordable_count = evaluator.count_affordable(allowance)
    rollouts = trace(program, examples[:INITIAL_ROLLOUTS])
    max_count = min(len(examples), int(affordable_count * (0.2 if teacher else 0.4)))
    is_direct = _map_inputs(name, rollouts) and _map_labels(program, name, examples, rollouts)
    target_count = 0 if is_direct else min(max(affordable_count // 6, 12), 300)
    while (missing := target_count - sum(name in each.traces for each in rollouts)) > 0 and len(rollouts) < max_count:
        if not (more := trace(program, examples[len(rollouts) : max_count][: max(missing, INITIAL_ROLLOUTS)])):
            break
        rollouts += more

    input_mapping, label_mapping = _map_inputs(name, rollouts), _map_labels(program, name, examples, rollouts)
    traced_count, reached_count = len(rollouts), sum(name in rollout.traces for rollout in rollouts)
    untraced_examples = [] if input_mapping else examples[traced_count:]
    if input_mapping:
        inputs = [{field: each.example.get(key, "") for field, key in input_mapping.items()} for each in examples]
    else:
        rollouts = [rollout for rollout in rollouts if name in rollout.traces]
        examples, inputs = [each.example for each in rollouts], [each.traces[name].inputs for each in rollouts]
    exemplar_inputs = dict(enumerate(inputs))
    # A predictor's inputs come from earlier predictors, so the teacher's make better exemplars.
    if (
        teacher
        and not (input_mapping and label_mapping)
        and (teacher_rollouts := trace(teacher, examples[:reached_count]))
    ):
        rollouts = teacher_rollouts
        exemplar_inputs = {
            index: each.traces[name].inputs for index, each in enumerate(teacher_rollouts) if name in each.traces
        }
    fields = get_task_signature(program, name).output_fields
    if label_mapping:
        labels = {index: _extract_labels(examples[index], label_mapping, fields) for index in exemplar_inputs}
        exemplars = {index: Exemplar(exemplar_inputs[index], label) for index, label in labels.items() if label}
    else:
        exemplars = _bootstrap_exemplars(rollouts, name, fields, evaluator.score_range)
    return PredictorDataset(
        examples, inputs, exemplars, traced_count, bool(label_mapping or teacher), untraced_examples
    )


def _match_fields(pairs: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[str, str]:
    """Map each key of the first mappings to a key of the second mappings that has an equal value in every pair."""
    matches = {}
    for key in dict.fromkeys(key for first, _ in pairs for key in first):
        for source in sorted(pairs[0][1], key=lambda source: source != key):
            if all(render_value(first.get(key)) == render_value(second.get(source)) for first, second in pairs):
                matches[key] = source
                break
    return matches


def _map_inputs(name: str, rollouts: list[Rollout]) -> dict[str, str]:
    """Map the predictor's inputs to fields of the example. The result is empty unless that holds in every rollout."""
    rollouts = [rollout for rollout in rollouts if name in rollout.traces or not rollout.error]
    if any(name not in rollout.traces for rollout in rollouts):
        return {}
    mapping = _match_fields([(rollout.traces[name].inputs, rollout.example.inputs) for rollout in rollouts])
    return mapping if all(rollout.traces[name].inputs.keys() <= mapping.keys() for rollout in rollouts) else {}


def _map_labels(
    program: dspy.Module, name: str, examples: list[KeyedExample], rollouts: list[Rollout]
) -> dict[str, str]:
    """Map the predictor's outputs to the labels of the examples, if any label is about them.

    A label belongs to the last predictor that produces it, and not to one that is called on several inputs.
    """
    reached = [rollout for rollout in rollouts if name in rollout.traces]
    if any(rollout.traces[name].has_other_inputs for rollout in reached):
        return {}
    labels = dict.fromkeys(label for each in examples[:100] for label in get_labels(each.example))
    later_names = {other for each in reached for other in list(each.traces)[list(each.traces).index(name) + 1 :]}
    unassigned_labels = labels.keys() - {
        key for other in later_names for key in _map_outputs(program, other, reached).values()
    }
    mapping = {output: key for output, key in _map_outputs(program, name, reached).items() if key in unassigned_labels}
    if mapping or not has_single_predictor(program):
        return mapping
    keys = [label for label in labels if any(label in rollout.prediction for rollout in rollouts)]
    keys = keys or [label for label in labels if label in examples[0].label_names]
    outputs = get_task_signature(program, name).output_fields
    return dict(zip(outputs if len(keys) == len(outputs) == 1 else keys, keys, strict=True))


def _map_outputs(program: dspy.Module, name: str, rollouts: list[Rollout]) -> dict[str, str]:
    """Map each output of a predictor to the field that the program always returns it as, or else to itself."""
    pairs = [
        (each.traces[name].outputs, each.prediction) for each in rollouts if name in each.traces and each.prediction
    ]
    matches = _match_fields(pairs)
    return {output: matches.get(output, output) for output in get_task_signature(program, name).output_fields}


def _extract_labels(example: KeyedExample, mapping: dict[str, str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the labels by output name. Of several acceptable answers for a scalar output, the first is used."""
    known = get_labels(example.example, {key: fields.get(output) for output, key in mapping.items()})
    labels = {output: known[key] for output, key in mapping.items() if key in known}
    for output, label in labels.items():
        annotation = getattr(fields.get(output), "annotation", None)
        if annotation in (str, int, float, bool) or get_origin(annotation) is Literal:
            labels[output] = next(
                iter(sorted(label, key=str) if isinstance(label, set) else get_alternatives(label)), label
            )
    return labels


def _bootstrap_exemplars(
    rollouts: list[Rollout], name: str, fields: Mapping[str, Any], score_range: ScoreRange
) -> dict[int, Exemplar]:
    """Return the predictor's outputs in the rollouts with the maximum score or, if those are few, all with ratings."""
    is_in_unit_range = all(0 <= score_range.get_score(rollout) <= 1 for rollout in rollouts)
    max_score = 1.0 if score_range.max_score is None and is_in_unit_range else score_range.max_score
    reached = {index: rollout for index, rollout in enumerate(rollouts) if name in rollout.traces}
    correct = {index: rollout for index, rollout in reached.items() if rollout.score == max_score is not None}
    needs_rating = len(correct) < MIN_EXEMPLARS
    return {
        index: Exemplar(
            rollout.traces[name].inputs,
            {key: value for key, value in rollout.traces[name].outputs.items() if key in fields},
            f"{score_range.get_score(rollout):g}. {truncate(rollout.feedback, 300)}" if needs_rating else "",
        )
        for index, rollout in (reached if needs_rating else correct).items()
    }
