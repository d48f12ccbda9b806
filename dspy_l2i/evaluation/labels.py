"""The labels of an example, and the check that the default metric can match them."""

import dataclasses
import enum
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin, is_typeddict

import dspy
import pydantic

from dspy_l2i.dspy_compat import get_annotation_name
from dspy_l2i.errors import MetricError
from dspy_l2i.evaluation import exact_match
from dspy_l2i.program.predictors import is_reasoning
from dspy_l2i.program.rendering import get_choices, is_missing, normalize_text, to_decimal, truncate, unwrap_value

_Predicate = Callable[[Any], bool]
_COLLECTION_TYPES = (list, set, frozenset, tuple, abc.Sequence, abc.Set)
_MAX_TYPE_DEPTH = 5  # bounds recursive types; deeper values are accepted


def get_labels(example: dspy.Example, output_fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the labels that are not missing. None is a label unless its output field excludes it."""

    def is_label(name: str, value: Any) -> bool:
        if value is not None:
            return not is_missing(value)
        field = (output_fields or {}).get(name)
        return field is None or allows_none(field.annotation)

    return {name: value for name, value in example.labels().items() if is_label(name, value)}


def allows_none(annotation: Any) -> bool:
    return any(
        member in (Any, object, NoneType) or (get_origin(member) is Literal and None in get_args(member))
        for member in _get_union_members(annotation)
    )


def check_labels(
    examples: Sequence[dspy.Example], output_fields: Mapping[str, Any], *, is_program_signature: bool
) -> None:
    """Raise `MetricError` for an example that has no label, or a label that no output can match.

    Types are checked only if `is_program_signature`, because a custom `forward` may convert a predictor's output.
    """
    reasoning = {name for name, field in output_fields.items() if is_reasoning(name, field.annotation)}
    predicates = {
        name: _create_field_predicate(field.annotation)
        for name, field in output_fields.items()
        if is_program_signature and name not in reasoning
    }
    for example in examples:
        names = get_labels(example, output_fields).keys()
        if not (names & predicates.keys() if is_program_signature else names):
            expected = f" for {list(predicates)}" if is_program_signature else ""
            raise MetricError(
                f"The example {truncate(str(example.toDict()), 200)} has no label{expected}. Label it, name its label "
                "after the program's output, or pass a metric= that needs none."
            )
        for name, can_match in predicates.items():
            # `exact_match` does not know the field's type, so it compares None even where `get_labels` omits it.
            if name in example and (name in names or example[name] is None) and not can_match(example[name]):
                raise MetricError(
                    f"The label {name}={truncate(repr(example[name]), 200)} can never match the output {name!r}, which "
                    f"allows {_describe_values(output_fields[name].annotation)}. Correct or remove the label, change "
                    f"the field's type, or pass metric=. Inputs: {truncate(str(example.inputs().toDict()), 200)}."
                )


def _describe_values(annotation: Any) -> str:
    name = get_annotation_name(annotation)
    choices = "" if "Literal" in name else ", ".join(map(repr, get_choices(annotation)))
    return truncate(f"values of type {name}" + (f" ({choices})" if choices else ""), 1000)


def _get_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _get_union_members(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _get_union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _get_union_members(argument)]
    return [annotation]


def _create_field_predicate(annotation: Any) -> _Predicate:
    """Return a predicate that also accepts a list of acceptable answers, of which one must be possible."""
    can_equal = _create_predicate(annotation, _MAX_TYPE_DEPTH)
    scalars = [each for each in _get_union_members(annotation) if (get_origin(each) or each) not in _COLLECTION_TYPES]
    predicates = [_create_predicate(each, _MAX_TYPE_DEPTH) for each in scalars]
    return lambda label: (
        can_equal(label)
        or any(predicate(each) for each in exact_match.get_alternatives(label) for predicate in predicates)
    )


def _create_predicate(annotation: Any, depth: int) -> _Predicate:
    """Return a predicate for whether a label can equal a value of type `annotation`. It is true if undecidable."""
    if not depth:
        return lambda label: True
    predicates = [_create_member_predicate(member, depth - 1) for member in _get_union_members(annotation)]

    def can_equal(label: Any) -> bool:
        return any(predicate(label) for predicate in predicates)

    cached = lru_cache(maxsize=65_536, typed=True)(can_equal)
    return lambda label: (cached if isinstance(label, str | int | float) else can_equal)(label)


def _create_member_predicate(annotation: Any, depth: int) -> _Predicate:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal or isinstance(origin, enum.EnumMeta):
        return _create_choice_predicate(arguments or list(annotation))
    if origin in (bool, NoneType):
        return _create_choice_predicate([True, False] if origin is bool else [None])
    if origin in (int, float, Decimal):
        return lambda label: _can_equal_number(label, is_integer=origin is int)
    if origin is str:
        return lambda label: not is_missing(label)
    if origin in exact_match.TEMPORAL_TYPES:
        return lambda label: (
            to_decimal(value := unwrap_value(label)) is None and exact_match.convert_value(value, origin) is not None
        )
    if origin in _COLLECTION_TYPES:
        items = [_create_predicate(each, depth) for each in arguments or [Any] if each is not ...]
        is_fixed = origin is tuple and len(items) == len(arguments)
        return lambda label: _can_equal_items(_parse_label(label), items, is_fixed=is_fixed)
    if origin in (dict, abc.Mapping) or is_typeddict(origin) or dataclasses.is_dataclass(origin):
        can_equal = _create_predicate(arguments[1] if origin in (dict, abc.Mapping) and arguments else Any, depth)
        return lambda label: (
            isinstance(fields := _parse_label(label), dict)
            and all(is_missing(value) or can_equal(value) for value in fields.values())
        )
    if isinstance(origin, type) and issubclass(origin, pydantic.BaseModel):
        return _create_model_predicate(origin, depth)
    return lambda label: True


def _parse_label(label: Any) -> Any:
    return exact_match.parse_collection(unwrap_value(label))


def _create_choice_predicate(choices: Sequence[Any]) -> _Predicate:
    texts = {normalize_text(value) for value in map(unwrap_value, choices) if isinstance(value, str)}
    return lambda label: (
        (isinstance(label, str) and normalize_text(label) in texts)  # avoids a linear search of the choices
        or any(exact_match.is_equal(label, choice) for choice in choices)
    )


def _can_equal_number(label: Any, *, is_integer: bool) -> bool:
    number = exact_match.parse_number(unwrap_value(label))
    if number is None or not is_integer:
        return number is not None
    nearest = number.to_integral_value()
    return number.is_finite() and (number == nearest or exact_match.is_equal(label, nearest))


def _can_equal_items(items: Any, predicates: list[_Predicate], *, is_fixed: bool) -> bool:
    if isinstance(items, list) and is_fixed:
        return len(items) == len(predicates) and all(each(item) for each, item in zip(predicates, items, strict=True))
    return isinstance(items, list | set) and all(any(each(item) for each in predicates) for item in items)


def _create_model_predicate(model: type[pydantic.BaseModel], depth: int) -> _Predicate:
    predicates = {name: _create_predicate(field.annotation, depth) for name, field in model.model_fields.items()}
    required = {name for name, field in model.model_fields.items() if field.is_required()}

    def can_equal(label: Any) -> bool:
        fields = _parse_label(label)
        return exact_match.convert_value(fields, model) is not None or (
            isinstance(fields, dict)
            and all(name in predicates or is_missing(value) for name, value in fields.items())
            and all(predicates[name](fields.get(name)) for name in required | (fields.keys() & predicates.keys()))
        )

    return can_equal
