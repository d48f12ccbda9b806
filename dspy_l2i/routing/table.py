"""The instruction-by-sample matrix of "Adaptive Instruction Induction for Enhancing Large Language Model
Performance", section 3.4, and the choices made from it. NaN marks a pair that was not evaluated, not a failure.
"""

from functools import cached_property
from typing import Any

import numpy as np

MAX_NEIGHBOURS = 15
PRIOR_WEIGHT = 2.0  # in examples: the shrinkage of a local score towards the instruction's mean


def assign_to_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return np.asarray((np.einsum("ij,kj->ik", vectors, centroids) - (centroids**2).sum(axis=1) / 2).argmax(axis=1))


class RoutingTable:
    def __init__(self, vectors: np.ndarray, scores: np.ndarray, clusters: np.ndarray | None = None) -> None:
        # Rounded as the saved file rounds them, so that a loaded router chooses exactly as this one does.
        self.vectors = vectors.astype(np.float16).astype(np.float32)  # [examples, dimensions]
        self.scores = scores.astype(np.float32)  # [instructions, examples]
        self.clusters = np.zeros(len(vectors), dtype=int) if clusters is None else clusters  # [examples]
        self.is_scored: np.ndarray = (~np.isnan(self.scores)).sum(axis=0) > 0  # any other example can only be a demo
        # With few examples, a neighbourhood must still be a small part of them.
        self.neighbour_count = min(MAX_NEIGHBOURS, max(int(self.is_scored.sum()) // 6, 3))

    @cached_property
    def means(self) -> np.ndarray:
        """The mean score of each instruction (Eq. 3)."""
        counts = (~np.isnan(self.scores)).sum(axis=1)
        return np.asarray(np.nansum(self.scores, axis=1) / np.where(counts, counts, np.nan))

    @cached_property
    def weights(self) -> np.ndarray:
        """The vote weight of each instruction: its mean score above zero, or above a negative minimum score."""
        return np.asarray(self.means - self._range[0] + 1e-6)

    @cached_property
    def _range(self) -> tuple[float, float]:
        observed = self.scores[~np.isnan(self.scores)]
        return float(observed.min(initial=0.0)), float(observed.max(initial=-np.inf))

    @cached_property
    def _cluster_tables(self) -> tuple[np.ndarray, list["RoutingTable"]]:
        masks = [self.clusters == cluster for cluster in np.unique(self.clusters)]
        tables = [RoutingTable(self.vectors, np.where(mask, self.scores, np.nan)) for mask in masks]
        for table in tables:
            table.vectors = self.vectors  # shared by all clusters
        return np.array([self.vectors[mask].mean(axis=0) for mask in masks]), tables

    def restrict_to_cluster(self, vector: np.ndarray) -> "RoutingTable":
        """Return this table with only the scores of the cluster that `vector` belongs to."""
        if not self.clusters.any():
            return self
        centroids, tables = self._cluster_tables
        return tables[assign_to_centroids(vector[None], centroids)[0]]  # type: ignore[no-any-return]

    def route_vector(self, vector: np.ndarray) -> int:
        table = self.restrict_to_cluster(vector)
        return table.select_route(table.find_nearest(vector, table.neighbour_count)[0])

    def find_nearest(
        self, vector: np.ndarray, count: int, *, excluded: Any = (), mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest scored examples, or those in the mask `mask`, and their cosine similarities."""
        return self.select_nearest(self.compute_similarity(vector), count, excluded=excluded, mask=mask)

    def compute_similarity(self, vector: np.ndarray) -> np.ndarray:
        return np.asarray(
            np.vecdot(self.vectors, vector)
        )  # the threads of a matrix product compete with the embedder's

    def select_nearest(
        self, similarity: np.ndarray, count: int, *, excluded: Any = (), mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `find_nearest`, from the result of `compute_similarity`, which several searches can share."""
        allowed = (self.is_scored if mask is None else mask).copy()
        allowed[np.array(excluded, dtype=int)] = False
        columns = allowed.nonzero()[0]
        if count < len(columns):
            values = similarity[columns]
            columns = columns[values >= np.partition(values, -count)[-count]]
        columns = columns[(-similarity[columns]).argsort(kind="stable")[:count]]
        return columns, similarity[columns]

    def compute_local_scores(self, neighbours: np.ndarray) -> np.ndarray:
        """Return each instruction's shrunk mean over `neighbours`, or NaN if it has no score in this table."""
        near = self.scores[:, neighbours[: self.neighbour_count]]
        is_scored = ~np.isnan(near)
        totals = np.where(is_scored, near, 0).sum(axis=1)
        return np.asarray((totals + PRIOR_WEIGHT * self.means) / (is_scored.sum(axis=1) + PRIOR_WEIGHT))

    def select_route(self, neighbours: np.ndarray) -> int:
        return int(np.fmax(self.compute_local_scores(neighbours), -np.inf).argmax())  # `fmax` replaces NaN

    def select_voters(self, neighbours: np.ndarray, top_k: int) -> list[int]:
        """Return the paper's subset, by weight: the instructions that solved one of the `top_k` nearest examples."""
        near = self.scores[:, neighbours[:top_k]]
        near = np.where(np.isnan(near), self.compute_local_scores(neighbours)[:, None], near)
        has_solved: Any = (near > sum(self._range) / 2).any(axis=1)
        return [int(row) for row in np.argsort(-self.weights, kind="stable") if has_solved[row]] or [
            self.select_route(neighbours)
        ]
