"""The data of a router, its choice for an input, and its saved form."""

import base64
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from dspy_l2i.dspy_compat import serialize_for_json
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.program.rendering import compute_input_key
from dspy_l2i.routing.choice import Choice, Neighbour
from dspy_l2i.routing.embedding import Embedder, EmbedderSpec, render_input
from dspy_l2i.routing.schema import ARRAY_DTYPES, Mode, SavedRoutes, parse_state
from dspy_l2i.routing.shortlist import LabelIndex, create_label_indexes
from dspy_l2i.routing.table import RoutingTable

FORMAT = 4
MAX_LINE_BYTES = 900  # of an array; a vector of the default embedder fits
MIN_PROBE_SIMILARITY = 0.995  # cosine of the probe's two vectors; hardware and precision alone stay above it
MAX_COPIES = 3  # of one input among the examples that a search uses


@dataclass(frozen=True, eq=False)
class Routes:
    instructions: list[str]  # guidance, the best single one first
    table: RoutingTable
    embedder: Embedder
    probe: np.ndarray
    mode: Mode = "routed"
    top_k: int = 1
    early_stop: bool = True
    replaces: str | None = None  # the user's instruction, if guidance was allowed to replace it
    shots: int = 0  # nearest examples attached as demos
    examples: list[dict[str, Any] | None] = field(default_factory=list)  # JSON data by column; kept only if `shots`
    labels: dict[str, list[str | None]] = field(default_factory=dict)  # by output field and column, for shortlists
    # Set only during a compile, where an example must not be its own neighbour or demo. They are not saved.
    columns_by_input: dict[str, list[int]] = field(default_factory=dict)  # by `compute_input_key`, if known
    leave_one_out: bool = False

    def select_route(self, inputs: dict[str, Any], output_names: Collection[str] = ()) -> Choice:
        """`output_names` are the fields of a stored demo that count as its labels."""
        excluded_columns = self.columns_by_input.get(compute_input_key(inputs), []) if self.columns_by_input else []
        vector = (
            self.table.vectors[excluded_columns[0]]
            if excluded_columns
            else _embed_text(self.embedder, render_input(inputs))
        )
        table = self.table.restrict_to_cluster(vector)
        excluded_columns = excluded_columns or (self._find_stored_columns(inputs, vector) if self.leave_one_out else [])
        similarity = table.compute_similarity(vector)
        find_nearest = partial(table.select_nearest, similarity, excluded=excluded_columns)
        near = find_nearest(max(table.neighbour_count, self.top_k), mask=self._is_neighbour)[0]
        if self.mode == "voted":
            rows = table.select_voters(near, self.top_k)
        else:
            rows = [table.select_route(near) if self.mode == "routed" else 0]
        local_scores = table.compute_local_scores(near).tolist()
        neighbours = self._describe_neighbours(table, near[: table.neighbour_count], similarity, output_names)
        demo_columns: Any = find_nearest(self.shots, mask=self._has_demo)[0] if self.shots else []
        demos = [dict(self.examples[column] or {}) for column in demo_columns[::-1]]  # the nearest comes last
        labels = {
            name: index.shortlist(table, vector, similarity, excluded_columns)
            for name, index in self._label_indexes.items()
        }
        return Choice(
            self.mode, rows, [self.instructions[row] for row in rows], local_scores, neighbours, demos, labels
        )

    def _describe_neighbours(
        self, table: RoutingTable, columns: np.ndarray, similarity: np.ndarray, output_names: Collection[str]
    ) -> list[Neighbour]:
        neighbours = []
        for column, value, scores in zip(
            columns.tolist(), similarity[columns].tolist(), table.scores[:, columns].T.tolist(), strict=True
        ):
            labels: dict[str, Any] = {name: each[column] for name, each in self.labels.items() if each[column]}
            if self.shots and (demo := self.examples[column]):
                labels = {name: demo[name] for name in output_names if name in demo} | labels
            neighbours.append(Neighbour(column, value, [None if math.isnan(each) else each for each in scores], labels))
        return neighbours

    def _find_stored_columns(self, inputs: dict[str, Any], vector: np.ndarray) -> list[int]:
        """Return the columns that hold `inputs`. A vector that many columns share identifies no input."""
        near, similarity = self.table.find_nearest(vector, MAX_COPIES + 1)
        duplicates = near[similarity >= MIN_PROBE_SIMILARITY * (vector @ vector)].tolist()
        excluded_columns = duplicates if len(duplicates) <= MAX_COPIES else []
        if self.shots:
            key = compute_input_key({name: serialize_for_json(value) for name, value in inputs.items()})
            for column in self.table.find_nearest(vector, self.shots + MAX_COPIES, mask=self._has_demo)[0]:
                if compute_input_key({name: (self.examples[column] or {}).get(name) for name in inputs}) == key:
                    excluded_columns.append(column)
        return excluded_columns

    @cached_property
    def _has_demo(self) -> np.ndarray:
        return np.array([example is not None for example in self.examples])

    @cached_property
    def _label_indexes(self) -> dict[str, LabelIndex]:
        return create_label_indexes(self.labels, self.embedder)

    @cached_property
    def _is_neighbour(self) -> np.ndarray | None:
        """The mask of `select_nearest`. Under a single instruction, an example counts with or without scores."""
        return np.ones_like(self.table.is_scored) if self.mode == "single" else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Routes":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the same versioned state as a JSON file, and gets the same check of its embedder."""
        return restore_routes, (self.to_json(), self.embedder.spec)

    def to_json(self) -> dict[str, Any]:
        table = self.table
        arrays = {"probe": self.probe, "vectors": table.vectors, "scores": table.scores, "kinds": table.clusters}
        return {
            "format": FORMAT,
            "instructions": [instruction.split("\n") for instruction in self.instructions],
            "replaces": None if self.replaces is None else self.replaces.split("\n"),
            "mode": self.mode,
            "top_k": int(self.top_k),  # the config also accepts NumPy scalars
            "early_stop": bool(self.early_stop),
            "shots": int(self.shots),
            "embedder": self.embedder.name,
            "examples": self.examples,
            "labels": self.labels,
            **{name: _encode_array(array, ARRAY_DTYPES[name]) for name, array in arrays.items()},
        }


_JSON_FIELDS = ("instructions", "mode", "top_k", "early_stop", "replaces", "shots", "examples", "labels")


def restore_routes(state: dict[str, Any], embedder: EmbedderSpec | None = None) -> Routes:
    """Rebuild routes from `Routes.to_json`. Pickles refer to this function by its import path."""
    if isinstance(version := state.get("format"), int) and version > FORMAT:
        raise LoadError(f"This router has format {version}, and this release reads 1 to {FORMAT}. Upgrade dspy_l2i.")
    saved = parse_state(SavedRoutes, state, "router")
    embedding = _verify_embedder(saved.embedder, embedder, saved.probe_vector)
    settings = {name: getattr(saved, name) for name in _JSON_FIELDS}
    return Routes(table=saved.table, embedder=embedding, probe=saved.probe_vector, **settings)


@lru_cache(maxsize=128)
def _embed_text(embedder: Embedder, text: str) -> np.ndarray:
    """Memoized, because an agent passes the same inputs on each turn."""
    return np.asarray(embedder([text])[0])


def _verify_embedder(saved: str | None, override: EmbedderSpec | None, probe: np.ndarray) -> Embedder:
    spec = saved if override is None else override
    if spec is None:
        raise LoadError("This router was compiled with your own embedder. Pass it: load(program, path, embedder=...).")
    embedder = Embedder(spec)
    try:
        actual_probe = embedder.embed_probe()
    except SetupError as error:
        raise LoadError(f"The router's embedder is missing. If it has moved, pass embedder=. {error}") from error
    if actual_probe.shape != probe.shape or actual_probe @ probe < MIN_PROBE_SIMILARITY * (probe @ probe):
        raise LoadError(
            f"The embedder gives other vectors than {saved or 'the one'} did when the router was compiled, so inputs "
            "would be misrouted. Pass the original as embedder=, in a dict by predictor name if routers differ, or "
            "compile again."
        )
    return embedder


def _encode_array(array: np.ndarray, dtype: str) -> list[str]:
    """Return lines of base64. Each row starts a line, so that a changed example changes no other vector's line."""
    return [
        base64.b64encode(data[start : start + MAX_LINE_BYTES]).decode()
        for data in (row.tobytes() for row in np.atleast_2d(array.astype(dtype)))
        for start in range(0, len(data), MAX_LINE_BYTES)
    ]
