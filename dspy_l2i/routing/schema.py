"""The schemas of saved predictors and routers."""

import base64
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import dspy
import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from dspy_l2i.errors import LoadError
from dspy_l2i.program.state import describe_type, identify_fields
from dspy_l2i.routing.table import RoutingTable

Mode = Literal["single", "routed", "voted"]
ARRAY_DTYPES = {"probe": "<f4", "vectors": "<f2", "scores": "<f4", "kinds": "u1"}
_DEFAULT_DESCRIPTION = re.compile(r"\$\{(\w+)\}")
_DEFAULT_PREFIX = re.compile(r"[A-Z]\w*( [A-Z\d]\w*)*:")


def _join_lines(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) and all(isinstance(line, str) for line in value) else value


Text = Annotated[str, BeforeValidator(_join_lines)]  # a list of lines from format 4


def parse_state[Schema: BaseModel](schema: type[Schema], state: Any, label: str) -> Schema:
    """Validate `state`, or raise a LoadError that names the invalid keys without quoting their values."""
    try:
        return schema.model_validate(state)
    except ValidationError as error:
        causes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ") for each in error.errors()]
        raise LoadError(f"The saved {label} is damaged: {'; '.join(causes[:5])}.") from None


class SavedLM(BaseModel, strict=True):
    """The common settings. The class of the LM checks the others."""

    model: str = ""
    model_type: Literal["auto", "chat", "text", "responses"] = "auto"
    cache: bool = True
    num_retries: NonNegativeInt = 0
    temperature: Annotated[float, Field(ge=0)] | None = None
    max_tokens: int | None = None


class SavedRetriever(BaseModel, strict=True):
    k: NonNegativeInt


class SavedField(BaseModel, strict=True):
    prefix: str
    description: str
    name: str | None = None  # DSPy alone and release 0.1.0 save neither the name nor the direction
    direction: Literal["input", "output"] | None = None
    type: str | None = None
    choices: list[str] = []

    def check_type(self, annotation: Any) -> None:
        """Raise LoadError if the saved type differs from `annotation` by more than added `Literal` choices."""
        type_name, choices = describe_type(annotation)
        if self.type not in (None, type_name):
            raise LoadError(f"The field {self.name!r} was saved with type {self.type}, and now has type {type_name}.")
        if removed := [choice for choice in self.choices if choice not in choices]:
            raise LoadError(f"The type of the field {self.name!r} lacks the saved choices {', '.join(removed)}.")

    def matches_field(self, name: str, direction: str, attributes: dict[str, Any]) -> bool:
        """Compare by name. In a file without names, DSPy's default description and prefix are derived from them."""
        if self.name is not None:
            return (self.name, self.direction) == (name, direction)
        if match := _DEFAULT_DESCRIPTION.fullmatch(self.description):
            return match[1] == name or self.description == attributes["desc"]
        if self.prefix == attributes["prefix"] or not _DEFAULT_PREFIX.fullmatch(self.prefix):
            return True
        return re.sub(r"[\W_]", "", self.prefix).casefold() == name.replace("_", "").casefold()


class SavedSignature(BaseModel, strict=True):
    instructions: str
    instruction_lines: list[str] | None = None
    instruction_hash: str | None = None
    fields: list[SavedField]

    def check_fields(self, signature: type[dspy.Signature]) -> None:
        """Raise LoadError unless the fields match, because DSPy assigns the saved descriptions by index."""
        expected = identify_fields(signature)
        if len(expected) != len(self.fields) or not all(
            field.matches_field(name, direction, signature.fields[name].json_schema_extra)
            for field, (name, direction) in zip(self.fields, expected, strict=True)
        ):
            saved = ", ".join(f"{each.name} ({each.direction})" if each.name else each.prefix for each in self.fields)
            actual = ", ".join(f"{name} ({direction})" for name, direction in expected)
            raise LoadError(f"It was saved with other fields, [{saved}], than its signature has, [{actual}].")
        for field, info in zip(self.fields, signature.fields.values(), strict=True):
            field.check_type(info.annotation)


class SavedPredictor(BaseModel, strict=True):
    traces: list[Any]
    train: list[Any]
    demos: list[Any]
    signature: SavedSignature
    fields: dict[str, Any] = {}
    lm: SavedLM | None

    @model_validator(mode="after")
    def _check_demos(self) -> Self:
        if not all(isinstance(demo, dict | dspy.Example) for demo in self.demos):  # a .pkl state holds examples
            raise ValueError("each item of demos must be a dictionary")
        return self


class SavedRouterLM(BaseModel, strict=True):
    lm: SavedLM | None


class SavedRoutes(BaseModel, strict=True):
    format: Annotated[int, Field(ge=1)]
    instructions: Annotated[list[Text], Field(min_length=1)]
    mode: Mode
    top_k: PositiveInt
    early_stop: bool
    replaces: Text | None
    shots: NonNegativeInt
    examples: list[dict[str, Any] | None]
    labels: dict[str, list[str | None]] = {}  # from format 3
    embedder: Annotated[str, Field(min_length=1)] | None
    probe: Text
    vectors: Text
    scores: Text
    kinds: Text | None = None  # format 1 omits it if there is one cluster

    @cached_property
    def probe_vector(self) -> np.ndarray:
        return self._decode_array("probe", -1)

    @cached_property
    def table(self) -> RoutingTable:
        vectors = self._decode_array("vectors", -1, len(self.probe_vector))
        scores = self._decode_array("scores", len(self.instructions), len(vectors))
        return RoutingTable(vectors, scores, None if self.kinds is None else self._decode_array("kinds", len(vectors)))

    def _decode_array(self, name: str, *shape: int) -> np.ndarray:
        try:
            data = b"".join(base64.b64decode(line, validate=True) for line in getattr(self, name).split("\n"))
            array = np.frombuffer(data, dtype=ARRAY_DTYPES[name]).reshape(shape)
        except ValueError as error:
            raise ValueError(f"{name} is not a base64 array of shape {shape}: {error}") from None
        values = array[~np.isnan(array)] if name == "scores" else array
        if not values.size or not np.isfinite(values).all():
            raise ValueError(f"{name} is empty or has a value that is not finite")
        return array

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        example_count = len(self.table.vectors)
        if self.shots and len(self.examples) != example_count:
            raise ValueError(f"examples has {len(self.examples)} items, and vectors has {example_count}")
        if self.format > 2 and "labels" not in self.model_fields_set:
            raise ValueError("labels is missing")
        if any(len(labels) != example_count or not any(labels) for labels in self.labels.values()):
            raise ValueError(f"a list of labels is blank, or does not have the {example_count} items of vectors")
        if self.table.clusters.max() >= example_count:
            raise ValueError(f"kinds has an index that is out of range for {example_count} examples")
        # The instructions of one search share their first examples, so disjoint scores imply separate clusters.
        is_scored = ~np.isnan(self.table.scores)
        is_scored = is_scored[is_scored.any(axis=1)]
        if self.kinds is None and (self.format > 1 or not (is_scored @ is_scored.T).all()):
            raise ValueError("kinds is missing")
        return self
