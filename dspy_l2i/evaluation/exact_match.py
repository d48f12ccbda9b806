"""The default metric, which compares each label with its output as a value of the output's type."""

import ast
import datetime
import enum
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import dspy
import numpy as np
import pydantic

from dspy_l2i.errors import MetricError
from dspy_l2i.program.predictors import is_reasoning
from dspy_l2i.program.rendering import is_missing, normalize, normalize_text, to_decimal, unwrap_value

_NUMERAL = re.compile(r"[+-]?(?:(?:[1-9]\d{0,2}(?:[, ']\d{3})+|\d+)(?:\.\d+)?|\.\d+|inf(?:inity)?$)(?:e[+-]?\d{1,4})?")
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*(?=(['"])?)""")
TEMPORAL_TYPES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)


def exact_match(example: dspy.Example, prediction: Any) -> bool:
    """Return whether every labelled output equals its label according to `is_equal`.

    A list that labels a single-valued output holds the acceptable answers. A chain of thought is not compared.
    """
    if not isinstance(prediction, dspy.Example | dict):
        raise MetricError(f"The program returned {type(prediction).__name__}, not a dspy.Prediction. Pass metric=.")
    labels = {name: label for name, label in example.labels().items() if label is None or not is_missing(label)}
    names = [name for name in labels if name in prediction and not is_reasoning(name, type(prediction[name]))]
    if not names:
        raise MetricError(
            f"No label in {list(labels)} is among the program's outputs {list(prediction.keys())}. "
            "Name the labels after the outputs, or pass metric=."
        )
    return all(_is_accepted(labels[name], prediction[name]) for name in names)


def _is_accepted(label: Any, output: Any) -> bool:
    alternatives = [] if isinstance(unwrap_value(output), list | set) else get_alternatives(label)
    return any(is_equal(each, output) for each in (label, *alternatives))


def get_alternatives(label: Any) -> list[Any]:
    """Return the acceptable answers that `label` lists. Text lists none: "[1, 2]" does not accept "1"."""
    items = unwrap_value(label)
    return list(items) if isinstance(items, list | set) else []


def is_equal(label: Any, output: Any) -> bool:
    """Return whether `label` denotes `output`. Text is parsed only if the other value is not text."""
    if _is_member_name(label, output) or _is_member_name(output, label):
        return True
    expected, actual = unwrap_value(label), unwrap_value(output)
    if expected is None or actual is None:
        return actual is None and (expected is None or (isinstance(expected, str) and not normalize_text(expected)))
    if isinstance(expected, str) and isinstance(actual, str):
        return normalize_text(expected) == normalize_text(actual)
    if isinstance(expected, bool) or isinstance(actual, bool):
        return parse_boolean(expected) == parse_boolean(actual)
    if isinstance(actual, dict):
        defaults = _get_defaults(output)
        if isinstance(fields := parse_collection(expected), dict) and _is_equal_collection(defaults | fields, actual):
            return True
        return _is_equal_collection(unwrap_value(convert_value(fields, type(output))), actual)  # aliases, validators
    if isinstance(expected, dict | list | set) or isinstance(actual, list | set):
        return _is_equal_collection(parse_collection(expected), parse_collection(actual))
    if to_decimal(expected) is not None or to_decimal(actual) is not None:
        return _is_equal_number(expected, actual)
    typed, other = (expected, actual) if isinstance(actual, str) else (actual, expected)
    value_type = next((each for each in TEMPORAL_TYPES if isinstance(typed, each)), type(typed))
    is_same = convert_value(other, value_type) == typed  # not a bool if the type compares elementwise
    return is_same is True or normalize(expected) == normalize(actual)


def _is_member_name(text: Any, member: Any) -> bool:
    """Return whether `text` is the name of the enum `member`. As in DSPy's parser, values take precedence."""
    return (
        isinstance(member, enum.Enum)
        and isinstance(text, str)
        and normalize_text(text) in (normalize_text(member.name), normalize_text(str(member)))
        and not any(is_equal(text, other.value) for other in type(member))
    )


def _get_defaults(output: Any) -> dict[str, Any]:
    fields = type(output).model_fields if isinstance(output, pydantic.BaseModel) else {}
    return {
        name: field.get_default(call_default_factory=True, validated_data=dict(iter(output)))
        for name, field in fields.items()
        if not field.is_required()
    }


def _is_equal_collection(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(is_equal(expected.get(key), actual.get(key)) for key in expected.keys() | actual.keys())
    if not isinstance(expected, list | set) or not isinstance(actual, list | set):
        return False
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(is_equal, expected, actual))
    is_subset = all(any(is_equal(label, output) for output in actual) for label in expected)
    return is_subset and all(any(is_equal(label, output) for label in expected) for output in actual)


def _is_equal_number(label: Any, output: Any) -> bool:
    """Compare integers and decimals exactly, and a fractional float within the rounding error of its type."""
    expected, actual = parse_number(label), parse_number(output)
    if expected is None or actual is None:
        return False
    if expected == actual:
        return True
    with np.errstate(over="ignore"):
        for value, other in ((label, float(actual)), (output, float(expected))):
            if isinstance(value, float | np.floating) and math.isfinite(value) and value % 1:
                if isinstance(value, float) and len(str(value)) > 15 and float(np.float32(value)) == value:
                    value = np.float32(value)  # `tolist` and `to_dict` widen float32 0.1 to 0.10000000149011612
                if type(value)(other) == value or math.isclose(value, other, rel_tol=1e-15):
                    return True
    return False


def parse_number(value: Any) -> Decimal | None:
    """Return the number that `value` is or spells, or None. A comma is a thousands separator."""
    if not isinstance(value, str):
        return Decimal(value) if isinstance(value, bool) else to_decimal(value)
    text = normalize_text(value)
    return Decimal(re.sub(r"[, ']", "", text)) if _NUMERAL.fullmatch(text) else None


def parse_boolean(value: Any) -> bool | None:
    if (number := parse_number(value)) is not None:
        return bool(number) if number in (0, 1) else None
    return convert_value(normalize_text(value), bool) if isinstance(value, str) else None


def parse_collection(value: Any) -> Any:
    """Return the collection that `value` spells in JSON or Python syntax, as in a CSV cell, or else `value`."""
    if isinstance(value, str) and (text := value.lstrip("\ufeff").strip()).startswith(("[", "{", "(", "set()")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # NumPy prints ['a' 'b'], which Python would concatenate.
            source = _STRING_LITERAL.sub(lambda match: match[1] + ("," if match[2] else ""), text)
            return unwrap_value(ast.literal_eval(source))
    return value


def convert_value(value: Any, value_type: Any) -> Any:
    """Return `value` as validated by pydantic for `value_type`, or None if it is invalid."""
    if isinstance(value, str) and value_type in TEMPORAL_TYPES:
        value = normalize_text(value).upper()
    try:
        return _create_adapter(value_type).validate_python(value)
    except Exception:  # a user's validator may raise any error on a value of an unexpected type
        return None


_create_adapter = lru_cache(maxsize=256)(pydantic.TypeAdapter)
