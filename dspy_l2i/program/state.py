"""The state that `save` writes: DSPy's format with field names, without credentials, and always serializable."""

import enum
import inspect
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import dspy
import pydantic

from dspy_l2i.dspy_compat import format_field_value, serialize_for_json
from dspy_l2i.program.copying import create_view
from dspy_l2i.program.credentials import sanitize_settings
from dspy_l2i.program.instruction_lines import add_instruction_lines

logger = logging.getLogger(__name__)


def dump_state(owner: Any, json_mode: bool = True, *, warn: bool = True) -> Any:
    """Return the state of a module or parameter, as its class dumps it from a view with safe attributes."""
    if (method := getattr(type(owner), "dump_state", None)) is None:
        return {}
    view = create_view(owner)
    if isinstance(owner, dspy.Module):
        view.named_parameters = lambda: [
            (name, create_view(parameter, dump_state=partial(dump_state, parameter, warn=warn)))
            for name, parameter in owner.named_parameters()
        ]
    if isinstance(lm := getattr(owner, "lm", None), dspy.BaseLM):
        lm_state = _dump_lm(lm, warn)
        view.lm = None if lm_state is None else create_view(lm, dump_state=lambda: lm_state)
    if isinstance(owner, dspy.Predict):
        view.demos = [_convert_demo(demo, owner.signature) if json_mode else demo for demo in owner.demos or ()]
    has_json_mode = len(inspect.signature(method).parameters) > 1  # dspy.Retrieve's method has no such parameter
    state = method(view, json_mode=json_mode) if has_json_mode else method(view)
    return _convert_to_json(state) if json_mode else state


def annotate_signatures(module: dspy.Module, state: dict[str, Any]) -> None:
    """Add each field's name and type, and each instruction's lines, to the `state` of `module`. DSPy ignores them."""
    for name, predictor in module.named_predictors():
        entry = state if predictor is module else state.get(name)
        if isinstance(entry, dict) and "signature" in entry:
            for field, identity in zip(entry["signature"]["fields"], identify_fields(predictor.signature), strict=True):
                field["name"], field["direction"] = identity
                field["type"], field["choices"] = describe_type(predictor.signature.fields[field["name"]].annotation)
            entry["signature"] = add_instruction_lines(entry["signature"])


def identify_fields(signature: type[dspy.Signature]) -> list[tuple[str, str]]:
    return [(name, "input" if name in signature.input_fields else "output") for name in signature.fields]


def describe_type(annotation: Any) -> tuple[str, list[str]]:
    """Return a name that is equal for all spellings of a type, and separately the choices of its `Literal` parts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "Literal", [repr(choice) for choice in arguments]
    if origin is Annotated:
        return describe_type(arguments[0])
    parts = [describe_type(argument) for argument in arguments]
    names, choices = [name for name, _ in parts], [choice for _, each in parts for choice in each]
    if origin in (Union, UnionType):
        return " | ".join(sorted(set(names))), choices
    name = getattr(origin or annotation, "__name__", type(annotation).__name__)
    return f"{name}[{', '.join(names)}]" if names else name, choices


def _dump_lm(lm: dspy.BaseLM, warn: bool) -> dict[str, Any] | None:
    """Return the JSON settings of `lm`, or None if DSPy cannot save its engine."""
    try:
        state = lm.dump_state()
    except TypeError as error:
        if warn:
            logger.warning("The LM %r is omitted from the saved state. %s", lm.model, error)
        return None
    settings = {}
    for name, value in sanitize_settings(state).items():
        with suppress(TypeError, ValueError):  # the string form of an object would be an invalid setting
            settings[name] = json.loads(json.dumps(value))
    return settings


def _convert_demo(demo: Any, signature: type[dspy.Signature]) -> Any:
    values = {name: demo[name] for name in demo.keys()}  # noqa: SIM118
    for name, field in signature.fields.items():
        if field.annotation is str and isinstance(values.get(name), set | frozenset | tuple):
            values[name] = format_field_value(field, values[name])  # as a list, it would be formatted as passages
    return _convert_to_json(values)


def _convert_to_json(value: Any) -> Any:
    """Return `value` as JSON data. An object that has no JSON form is converted as an adapter formats it."""
    if isinstance(value, enum.Enum):
        return _convert_to_json(value.value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # a lone surrogate is not valid UTF-8
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping | dspy.Example):
        return {_convert_key(key): _convert_to_json(value[key]) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, pydantic.BaseModel):
        with suppress(ValueError):
            return _convert_to_json(value.model_dump(mode="json"))
    try:
        return _convert_to_json(serialize_for_json(value))
    except (TypeError, ValueError):
        return _convert_to_json(str(value))


def _convert_key(key: Any) -> Any:
    converted = _convert_to_json(key)
    return str(key) if isinstance(converted, list | dict) else converted
