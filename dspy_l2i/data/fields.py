"""The inputs and outputs of a whole program, as far as they are known without running it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dspy

from dspy_l2i.evaluation.labels import allows_none
from dspy_l2i.evaluation.metric import get_signature
from dspy_l2i.program.predictors import is_agent, is_reasoning

NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class InputField:
    annotation: Any = Any
    default: Any = NO_DEFAULT
    is_required: bool = True  # as a column


@dataclass(frozen=True)
class ProgramFields:
    inputs: dict[str, InputField]
    outputs: dict[str, Any]  # annotations by name, without chains of thought
    is_declared: bool  # by a signature; otherwise `outputs` are the predictors', which `forward` may rename


def find_program_fields(program: dspy.Module) -> ProgramFields:
    """Return the fields of a built-in module's signature, or else the parameters of `forward`."""
    forward = getattr(type(program), "forward", None) or getattr(type(program), "aforward", None)
    is_built_in = getattr(forward, "__module__", "").startswith(("dspy.", "dspy_l2i."))
    if is_built_in and isinstance(program, dspy.BestOfN | dspy.Refine):
        return find_program_fields(program.module)
    if is_built_in and isinstance(program, dspy.ChainOfThought):
        return find_program_fields(program.predict)
    parameters = list(get_signature(forward).parameters.values())[1:] if forward else []
    parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if is_built_in and hasattr(program, "signature") and not parameters:
        return ProgramFields(_get_inputs(program.signature), _get_outputs(program.signature), is_declared=True)
    signatures = [each.signature for _, each in program.named_sub_modules(dspy.Predict | dspy.ReAct)]
    signatures = [each for each in signatures if not is_agent(each)]
    outputs = {name: annotation for each in signatures for name, annotation in _get_outputs(each).items()}
    # An optional parameter that is named after an output would receive the label.
    inputs = {
        each.name: _convert_parameter(each)
        for each in parameters
        if each.default is NO_DEFAULT or each.name not in outputs
    }
    return ProgramFields(inputs or _infer_inputs(signatures, outputs), outputs, is_declared=False)


def _get_inputs(signature: type[dspy.Signature]) -> dict[str, InputField]:
    inputs = {}
    for name, field in signature.input_fields.items():
        default = NO_DEFAULT if field.is_required() else field.get_default(call_default_factory=True)
        is_required = default is NO_DEFAULT and not allows_none(field.annotation)
        inputs[name] = InputField(field.annotation, default, is_required)
    return inputs


def _get_outputs(signature: type[dspy.Signature]) -> dict[str, Any]:
    annotations = {name: field.annotation for name, field in signature.output_fields.items()}
    return {name: annotation for name, annotation in annotations.items() if not is_reasoning(name, annotation)}


def _convert_parameter(parameter: inspect.Parameter) -> InputField:
    is_unknown = parameter.annotation is parameter.empty or isinstance(parameter.annotation, str)
    return InputField(Any if is_unknown else parameter.annotation, parameter.default, parameter.default is NO_DEFAULT)


def _infer_inputs(signatures: list[type[dspy.Signature]], outputs: Mapping[str, Any]) -> dict[str, InputField]:
    """Return the possible inputs of `forward(**kwargs)`: those of its predictors that no predictor produces."""
    inputs = {name: field for each in signatures for name, field in _get_inputs(each).items() if name not in outputs}
    return {name: InputField(field.annotation, field.default, is_required=False) for name, field in inputs.items()}
