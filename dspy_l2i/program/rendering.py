"""Rendering of field values and signatures as text, for writers, embedders and comparisons."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import re
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

import dspy
import numpy as np
import pydantic
from pydantic_core import to_jsonable_python

from dspy_l2i.dspy_compat import CUSTOM_TYPE_MARKERS, get_annotation_name

_MEDIA_TYPES = (dspy.Image, dspy.Audio, dspy.File)
# A file inside text: a data URI, or the result of `f"{image}"`.
_INLINE_FILE = re.compile(r"data:[\w.+-]+/[\w.+;=-]+;base64,[\w+/=-]+|" + "[^<]*".join(CUSTOM_TYPE_MARKERS))
_CHARACTER_VARIANTS = {
    "'": "\u2018\u2019\u201a\u201b\u2039\u203a\u02bc\u00b4\u2032",
    '"': "\u201c\u201d\u201e\u201f\u00ab\u00bb\u2033\u300c\u300d\u300e\u300f",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",
    ".": "\u3002",
    # Soft hyphen, zero-width characters, BOM, direction marks and variation selectors.
    "": "\u00ad\u200b\u200c\u200d\u2060\ufeff\u200e\u200f\u202a\u202b\u202c\u2066\u2067\u2068\u2069\ufe0e\ufe0f",
}
# NFKC also applies these decompositions, which change the meaning: "x²" would equal "x2".
_SEMANTIC_DECOMPOSITIONS = ("<super>", "<sub>", "<fraction>", "<circle>", "<font>", "<square>")
_MAX_DELIMITER_PAIRS = 6
_EXACT_CONTEXT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, a NaN of any type, a NaT or `pandas.NA`."""
    if isinstance(value, decimal.Decimal):
        return value.is_nan()
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    if isinstance(value, datetime.datetime):
        return is_missing(value.year)  # pandas.NaT is a datetime whose components are NaN
    return value is None or type(value).__name__ == "NAType"


def to_json_data(value: Any, *, media: bool = False) -> Any:
    """Return `value` as JSON data. Unless `media` is set, media become a placeholder and missing values None."""
    if isinstance(value, str) and not isinstance(value, enum.Enum):
        # Lone surrogates, which truncated exports contain, are replaced because tokenizers reject them.
        return value if media else _replace_inline_files(value).encode(errors="replace").decode()
    if is_missing(value) and (not media or isinstance(value, datetime.datetime)):  # stored hashes include NaN
        return None
    if isinstance(value, _MEDIA_TYPES) and not media:
        return f"[{type(value).__name__.lower()}]"
    if isinstance(value, dspy.Reasoning):
        return str(value)
    if (fields := _get_fields(value)) is not None:
        return {str(key): to_json_data(item, media=media) for key, item in fields.items()}
    if isinstance(value, list | tuple | deque | set | frozenset):
        items = [to_json_data(item, media=media) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    if isinstance(value, bytes):
        return value.hex() if media else "[file]"
    return to_jsonable_python(value, fallback=lambda unknown: _convert_unknown(unknown, media))


def _replace_inline_files(text: str) -> str:
    has_file = "data:" in text or CUSTOM_TYPE_MARKERS[0] in text  # much faster than the pattern's own search
    return _INLINE_FILE.sub("[file]", text) if has_file else text


def _get_fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping | dspy.Example):
        return dict(value.items())
    if isinstance(value, pydantic.BaseModel):
        return dict(iter(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    return None


def _convert_unknown(value: Any, media: bool) -> Any:
    """Return the items of an array, or else the text of `value` without its memory address."""
    if isinstance(value, np.floating):
        return float(value)  # `tolist` returns a longdouble unchanged
    if hasattr(value, "tolist"):
        return to_json_data(value.tolist(), media=media)
    return re.sub(r" at 0x\w+", "", str(value))


def unwrap_value(value: Any) -> Any:
    """Return the outermost level of `value` as a built-in type. A NumPy float keeps its type, hence its precision."""
    if type(value) in (str, int, bool, list, set):
        return value
    if is_missing(value):
        return None
    if isinstance(value, enum.Enum):
        return unwrap_value(value.value)
    if isinstance(value, dspy.Reasoning):
        return str(value)
    if isinstance(value, tuple | deque | frozenset):
        return set(value) if isinstance(value, frozenset) else list(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()  # `item` returns nanoseconds as an int
    if hasattr(value, "tolist") and not isinstance(value, np.floating | type):
        array = value.to_numpy() if hasattr(value, "to_numpy") else value
        if isinstance(array, np.ndarray):
            return list(array) if array.ndim else unwrap_value(array[()])
        return value.tolist()
    fields = _get_fields(value)
    return value if fields is None else {str(unwrap_value(key)): item for key, item in fields.items()}


def iterate_leaves(data: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key path and the value of each scalar in the JSON value `data`."""
    if isinstance(data, dict):
        for key, item in data.items():
            yield from iterate_leaves(item, f"{path}.{key}".removeprefix("."))
    elif isinstance(data, list):
        for item in data:
            yield from iterate_leaves(item, path)
    else:
        yield path, data


def render_value(value: Any) -> str:
    data = to_json_data(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def render_fields(values: Mapping[str, Any], limit: int | None = None) -> str:
    """Render one field as its value and several as `name: value` lines, in about `limit` characters at most."""
    texts = {name: truncate(render_value(value), limit and limit // len(values)) for name, value in values.items()}
    return "\n".join(text if len(texts) == 1 else f"{name}: {text}" for name, text in texts.items())


def truncate(text: str, limit: int | None) -> str:
    """Remove the middle of a `text` that exceeds `limit`, because a question may be at either end of a document."""
    if limit is None or len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]} [...] {text[len(text) - limit // 3 :]}"


def normalize(value: Any, *, merge_numerals: bool = True) -> Any:
    """Return JSON data that is equal for values that differ only in notation.

    With `merge_numerals`, the texts "3.0" and ".5" also equal 3 and 0.5, as they do when one input is read from
    files of two formats. "3.10" never equals "3.1".
    """
    value = unwrap_value(value)
    if isinstance(value, dict):
        fields = {key: normalize(item, merge_numerals=merge_numerals) for key, item in sorted(value.items())}
        return {key: item for key, item in fields.items() if item is not None}
    if isinstance(value, list | set):
        items = [normalize(item, merge_numerals=merge_numerals) for item in value]
        return sorted(items, key=str) if isinstance(value, set) else items
    if (number := to_decimal(value)) is not None:
        number = _EXACT_CONTEXT.plus(number).normalize(_EXACT_CONTEXT)  # without trailing zeros or a signed zero
        return format(number, "f" if abs(number.adjusted()) < 100 else "e")
    if value is None:
        return None
    text = normalize_text(str(to_json_data(value, media=True)))
    if merge_numerals and (match := re.fullmatch(r"(-?)(\d*)(?:\.0|(\.\d+))", text)):
        return f"{match[1]}{match[2] or 0}{match[3] or ''}"
    return text


def to_decimal(value: Any) -> decimal.Decimal | None:
    """Return an int, float or Decimal as the Decimal that it prints as, or None for another type, including bool."""
    if isinstance(value, float | np.floating):
        return decimal.Decimal(str(value))
    return decimal.Decimal(value) if isinstance(value, int | decimal.Decimal) and type(value) is not bool else None


def normalize_text(text: str) -> str:
    """Return `text` without differences of case, spacing, typography, enclosing delimiters or end punctuation."""
    if not text.isascii():
        text = re.sub(r"[^\x00-\x7f]", lambda match: _normalize_character(match[0]), text)
    text = " ".join(unicodedata.normalize("NFD", unicodedata.normalize("NFD", text).casefold()).split())
    for _ in range(_MAX_DELIMITER_PAIRS):
        # Leading and unpaired symbols are significant: ".5", "*args", "A*".
        text = text.rstrip(" .!?,;:").lstrip(" ¿¡") or text
        if len(text) < 3 or text[0] != text[-1] or text[0] not in "\"'`*":
            break
        text = text[1:-1]
    return text


@cache
def _normalize_character(character: str) -> str:
    for replacement, variants in _CHARACTER_VARIANTS.items():
        if character in variants:
            return replacement
    if unicodedata.decomposition(character).startswith(_SEMANTIC_DECOMPOSITIONS):
        return character
    decomposed = unicodedata.normalize("NFKD", character)
    return character if decomposed == character else "".join(map(_normalize_character, decomposed))


def get_choices(annotation: Any) -> tuple[Any, ...]:
    """Return the values that a `Literal` or an enum allows, also inside an optional or a list."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if isinstance(annotation, enum.EnumMeta):
        return tuple(member.value for member in annotation)  # type: ignore[var-annotated]
    return tuple(choice for inner in get_args(annotation) for choice in get_choices(inner))


def contains_media(annotation: Any) -> bool:
    return annotation in _MEDIA_TYPES or any(map(contains_media, get_args(annotation)))


def describe_fields(signature: type[dspy.Signature]) -> list[str]:
    """Return a line for each field or nested member with a description, and for each output whose type is not text."""
    lines = []
    for name, field in signature.fields.items():
        description = field.json_schema_extra.get("desc", "")
        notes = [description] if description and not description.startswith("${") else []
        if name in signature.output_fields and field.annotation not in (str, dspy.Reasoning):
            notes.append(_describe_type(field.annotation))
        if notes:
            lines.append(f"{name}: {'; '.join(notes)}")
        lines += _describe_members(name, field.annotation)
    return lines


def _describe_members(path: str, annotation: Any, ancestors: tuple[type, ...] = ()) -> Iterator[str]:
    """Yield a line for each described member of the user's pydantic models in `annotation`, at any depth."""
    for inner in get_args(annotation):
        yield from _describe_members(path, inner, ancestors)
    is_model = isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel)
    if is_model and annotation not in ancestors and not annotation.__module__.startswith("dspy."):
        for name, member in annotation.model_fields.items():
            if member.description:
                yield f"{path}.{name}: {member.description}"
            yield from _describe_members(f"{path}.{name}", member.annotation, (*ancestors, annotation))


def _describe_type(annotation: Any) -> str:
    if options := get_choices(annotation):
        amount = "a JSON list of" if get_origin(annotation) is list else "one of"
        return f"{amount} {', '.join(map(str, options))}"
    if annotation in (int, float, bool):
        return {int: "a whole number", float: "a number", bool: "True or False"}[annotation]
    return f"JSON, {_describe_schema(annotation)}"


def _describe_schema(annotation: Any, depth: int = 3) -> str:
    if depth and isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        members = (
            f'"{name}": {_describe_schema(item.annotation, depth - 1)}'
            for name, item in annotation.model_fields.items()
        )
        return "{" + ", ".join(members) + "}"
    if get_origin(annotation) is list:
        return f"[{_describe_schema(get_args(annotation)[0], depth)}, ...]"
    if type(None) in get_args(annotation):
        return " or ".join(
            "null" if inner is type(None) else _describe_schema(inner, depth) for inner in get_args(annotation)
        )
    return str(get_annotation_name(annotation))


def render_messages(request: Any) -> list[dict[str, str]]:
    """Return the messages of an lm15 request or adapter prompt. A non-text part is rendered as its type."""
    turns = [("system", request.system)] if request.system else []
    turns += [(message.role, message.parts) for message in request.messages]
    return [{"role": role, "content": _render_content(content)} for role, content in turns]


def _render_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.text if part.type == "text" else f"[{part.type}]" for part in content)


def compute_hash(*values: Any) -> str:
    """Return a hash that is equal in every process. Run directories store it, so its definition is fixed."""
    return hashlib.sha256(json.dumps(to_json_data(values, media=True), sort_keys=True).encode()).hexdigest()[:32]


def compute_input_key(inputs: Any) -> str:
    """Return a hash that is equal for inputs that differ only in what `normalize` removes."""
    return compute_hash(normalize(inputs))
