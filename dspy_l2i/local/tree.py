"""Logits for many token sequences at once, computing each shared prefix once.

The sequences form a trie, whose new nodes are laid out as a single row of tokens. A mask lets each token see only its
ancestors, so nothing is padded and the key-value cache holds each distinct prefix once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from dspy_l2i.local.tree_pass import NodeCache, PassInputs, run_pass

Tokens = Sequence[int]
ROOT = -1
MIN_CAPACITY = 512  # nodes in the cache; unused ones stay until it is full, in case their prefix returns
CAPACITY_FACTOR = 1.5  # the capacity after growth, as a multiple of the nodes in use
MAX_KEY_COPIES = 3  # giving each query its own row pays until it copies the average key this many times
CHUNK_SIZE = 512  # new tokens per forward pass, which bounds the mask and the activations
MAX_MASKED_PAIRS = 60_000  # of a query and a key; on a CPU, these take about as long as another pass


class Segment(NamedTuple):
    """The nodes from the root to a new node. The last `new_count` are new, and have consecutive numbers."""

    path: np.ndarray
    new_count: int


class TokenTree:
    """With `cached=False` the tree serves one call, in one pass that gradients flow through."""

    def __init__(self, model: Any, windows: Mapping[str, int | None], *, cached: bool = True) -> None:
        self.cache = NodeCache() if cached else None
        self._run = partial(run_pass, model, windows, self.cache)
        # Another pass costs a GPU more than the masked pairs that it would save.
        self._max_masked_pairs = MAX_MASKED_PAIRS if model.device.type == "cpu" else math.inf
        self._edges: list[tuple[int, int]] = []  # node -> (parent, token)
        self._nodes: dict[tuple[int, int], int] = {}
        self._last_paths: dict[tuple[int, ...], np.ndarray] = {}  # saves a decoding step the walk from the root

    def compute_logits(self, sequences: Sequence[Tokens], last: Sequence[int]) -> list[torch.Tensor]:
        """For each sequence, return the logits after each of its `last` final tokens: [last, vocabulary]."""
        start, paths, segments = len(self._edges), [], []
        for tokens, count in zip(sequences, last, strict=True):
            node_count = len(self._edges)
            paths.append(self._insert_path(tokens, count, start))
            if len(self._edges) > node_count:
                segments.append(Segment(paths[-1], len(self._edges) - node_count))
        if self.cache is not None and len(self._edges) > self.cache.capacity:
            self._compact_nodes(self.cache, paths, start)
        self._last_paths = dict(zip(map(tuple, sequences), paths, strict=True))
        output_nodes, indices = np.unique(
            np.concatenate([path[-count:] for path, count in zip(paths, last, strict=True)]), return_inverse=True
        )
        passes = [segments] if self.cache is None else self._split_passes(segments)
        logits = torch.cat([self._compute_pass(each, output_nodes) for each in passes]).float()
        return list(logits[torch.from_numpy(indices).to(logits.device)].split(list(last)))  # type: ignore[no-untyped-call]

    def _insert_path(self, tokens: Tokens, last: int, start: int) -> np.ndarray:
        """Return the nodes along `tokens`. Logits are not cached, so a node whose logits are needed is added again."""
        known = self._last_paths.get(tuple(tokens[:-last]), np.empty(0, np.int64))
        path, parent = [], int(known[-1]) if len(known) else ROOT
        for position in range(len(known), len(tokens)):
            edge = (parent, tokens[position])
            node = self._nodes.get(edge)
            if node is None or (node < start and position >= len(tokens) - last):
                node = self._nodes[edge] = len(self._edges)
                self._edges.append(edge)
            path.append(parent := node)
        return np.concatenate([known, path])

    def _compact_nodes(self, cache: NodeCache, paths: list[np.ndarray], start: int) -> None:
        """Keep only the nodes of `paths`, which are renumbered in place. Those before `start` are in `cache`."""
        kept = np.unique(np.concatenate(paths))
        renamed = {ROOT: ROOT} | {old: new for new, old in enumerate(kept.tolist())}
        self._edges = [(renamed[self._edges[old][0]], self._edges[old][1]) for old in kept.tolist()]
        self._nodes = {edge: node for node, edge in enumerate(self._edges)}
        for path in paths:
            path[:] = np.searchsorted(kept, path)
        capacity = cache.capacity
        if len(kept) > 0.9 * capacity:
            capacity = max(MIN_CAPACITY, int(len(kept) * CAPACITY_FACTOR))
        cache.compact(torch.from_numpy(kept[kept < start]), capacity)

    def _split_passes(self, segments: list[Segment]) -> Iterator[list[Segment]]:
        """Parents come before children, so each ancestor is in the same pass or in the cache."""
        is_key = np.zeros(len(self._edges), dtype=bool)
        current: list[Segment] = []
        query_count = key_count = 0
        for path, new_count in segments:
            for first in range(len(path) - new_count, len(path), CHUNK_SIZE):
                part = path[: first + CHUNK_SIZE]
                count, shared_count = len(part) - first, int(is_key[part].sum())
                masked_count = count * (key_count - shared_count) + query_count * (len(part) - shared_count)
                if query_count + count > CHUNK_SIZE or (count > 1 and masked_count > self._max_masked_pairs):
                    yield current
                    current, query_count, key_count, shared_count = [], 0, 0, 0
                    is_key[:] = False
                current.append(Segment(part, count))
                query_count, key_count = query_count + count, key_count + len(part) - shared_count
                is_key[part] = True
        yield current

    def _compute_pass(self, segments: list[Segment], output_nodes: np.ndarray) -> torch.Tensor:
        """Return the logits of those `output_nodes` that are new in `segments`."""
        nodes = np.concatenate([path[-count:] for path, count in segments])
        tokens = np.array([token for _, token in self._edges[nodes[0] : nodes[-1] + 1]])
        outputs = output_nodes[slice(*np.searchsorted(output_nodes, (nodes[0], nodes[-1] + 1)))] - nodes[0]
        is_key = np.zeros(len(self._edges), dtype=bool)
        for path, _ in segments:
            is_key[path] = True
        copied_count = len(segments) * max(len(path) for path, _ in segments)
        is_decoding = self.cache is not None and len(outputs) == len(nodes) == len(segments)
        if is_decoding and copied_count <= MAX_KEY_COPIES * np.count_nonzero(is_key):
            return self._run(_lay_out_rows(segments, tokens, nodes))[:, 0]
        return self._run(_lay_out_single_row(segments, tokens, nodes, is_key, outputs))[0, : len(outputs)]


def _lay_out_single_row(
    segments: list[Segment], tokens: np.ndarray, nodes: np.ndarray, is_key: np.ndarray, outputs: np.ndarray
) -> PassInputs:
    key_nodes, columns = np.flatnonzero(is_key), np.cumsum(is_key) - 1
    key_positions, visible = np.zeros_like(key_nodes), np.zeros((len(nodes), len(key_nodes)), dtype=bool)
    for path, count in segments:
        path_columns, row = columns[path], path[-count] - nodes[0]
        key_positions[path_columns] = np.arange(len(path))
        visible[row : row + count, path_columns[:-count]] = True
        visible[row : row + count, path_columns[-count] : path_columns[-1] + 1] = np.tri(count, dtype=bool)
    arrays = (tokens, key_positions[columns[nodes]], nodes, key_positions, key_nodes, visible)
    output_queries = outputs if len(outputs) else np.zeros(1, np.int64)
    return PassInputs._make(map(torch.from_numpy, (*(array[None] for array in arrays), output_queries)))


def _lay_out_rows(segments: list[Segment], tokens: np.ndarray, nodes: np.ndarray) -> PassInputs:
    """Give each segment's single query a row, so that it attends to no other sequence's keys."""
    positions = np.array([[len(path) - 1] for path, _ in segments])
    key_positions = np.tile(np.arange(positions.max() + 1), (len(segments), 1))
    key_nodes, visible = np.zeros_like(key_positions), key_positions <= positions
    key_nodes[visible] = np.concatenate([path for path, _ in segments])
    arrays = (tokens[:, None], positions, nodes[:, None], key_positions, key_nodes, visible[:, None])
    return PassInputs._make(map(torch.from_numpy, (*arrays, np.zeros(1, np.int64))))
