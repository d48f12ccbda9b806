"""The likeliest labels of an input, estimated from the labels of its nearest examples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from dspy_l2i.routing.embedding import Embedder
from dspy_l2i.routing.table import RoutingTable

NEIGHBOUR_COUNT = 30
RIDGE_PENALTY = 0.2  # for vectors of unit length
MAX_LABELS = 3
MIN_RELATIVE_WEIGHT = 0.5  # of the likeliest label's weight


class LabelIndex:
    """The labels of one output field, with what each search among them needs. `labels` has one item per column."""

    def __init__(self, labels: Sequence[str | None], embedder: Embedder) -> None:
        self._labels = labels
        self._has_label = np.array([label is not None for label in labels])
        self._names = tuple(dict.fromkeys(label for label in labels if label is not None))
        self._name_vectors = _embed_names(embedder, self._names)

    def shortlist(
        self, table: RoutingTable, vector: np.ndarray, similarity: np.ndarray, excluded_columns: Sequence[int] = ()
    ) -> list[str]:
        """Return the likeliest labels of `vector`, given its `similarity` to each column of `table`.

        The neighbours are weighted to reconstruct `vector`. Unlike a vote, that does not favour a frequent label. Each
        label's name counts as one more example, which helps a rare label.
        """
        columns = table.select_nearest(similarity, NEIGHBOUR_COUNT, excluded=excluded_columns, mask=self._has_label)[0]
        point_labels = [*(str(self._labels[column]) for column in columns.tolist()), *self._names]
        offsets = np.concatenate([table.vectors[columns], self._name_vectors]) - vector
        nearest = np.vecdot(offsets, offsets).argsort(kind="stable")[:NEIGHBOUR_COUNT]
        offsets = offsets[nearest]
        gram_matrix = offsets @ offsets.T + RIDGE_PENALTY * np.eye(len(nearest))
        solution = np.linalg.solve(gram_matrix, np.ones(len(nearest)))
        weights: dict[str, float] = defaultdict(float)
        for index, weight in zip(nearest.tolist(), solution.tolist(), strict=True):
            weights[point_labels[index]] += weight
        ranking = sorted(weights, key=weights.__getitem__, reverse=True)[:MAX_LABELS]
        return [label for label in ranking if weights[label] >= MIN_RELATIVE_WEIGHT * weights[ranking[0]]]


def create_label_indexes(
    labels_by_field: Mapping[str, Sequence[str | None]], embedder: Embedder
) -> dict[str, LabelIndex]:
    return {name: LabelIndex(labels, embedder) for name, labels in labels_by_field.items()}


@lru_cache(maxsize=64)
def _embed_names(embedder: Embedder, names: tuple[str, ...]) -> np.ndarray:
    return embedder([name.replace("_", " ").lower() for name in names])


def render_shortlist(labels_by_field: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(
        f"For this input, {name} is most likely {', or else '.join(labels)}."
        for name, labels in labels_by_field.items()
        if labels
    )
