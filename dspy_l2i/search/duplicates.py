"""Grouping of duplicate and near-duplicate examples, each group being one independent sample."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import dspy
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.rollout import KeyedExample
from dspy_l2i.program.rendering import compute_hash, compute_input_key, render_value

MIN_SHARED_WORDS, MAX_DIFFERENT_WORDS = 4, 4  # per input; the shared must also be twice as many as the different
MIN_LABEL_AGREEMENT = 0.75
MAX_WORD_SHARE = 1 / 3  # of the inputs; a more frequent word belongs to a template
MAX_TEMPLATE_COUNT = 2  # if all inputs reduce to so few texts, those are templates and not repeated messages
MAX_COMPARED_TEXTS, MAX_COMPARED_WORDS = 10_000, 400  # limits of the pairwise comparison
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{1,2}|\w+")  # scripts without spaces: two characters
_DIGIT = re.compile(r"\d")

type Words = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class DuplicateGroup:
    examples: list[KeyedExample]  # those of the valset first
    position: float  # a seeded hash in [0, 1) that added examples can only raise
    is_in_valset: bool
    is_in_trainset: bool

    @property
    def stratum(self) -> str:
        return self.examples[0].stratum


def group_duplicates(
    examples: Sequence[dspy.Example], valset_size: int, seed: int, min_count: int, label_names: Collection[str]
) -> list[DuplicateGroup]:
    """Group `examples`, the first `valset_size` of which are the valset, and sort the groups by position.

    Inputs are duplicates if they differ only in notation. They are near-duplicates if they have the same label and
    differ only in numbers, or in few of their distinctive words.
    """
    input_keys, hashes = [compute_input_key(each.inputs()) for each in examples], list(map(compute_hash, examples))
    strata, labels = _find_strata(examples, label_names)
    messages = _extract_word_sequences(examples, input_keys, labels, min_count)
    keys = [compute_hash(words) if words else key for words, key in zip(messages, input_keys, strict=True)]
    positions = [int(compute_hash(seed, key)[:13], 16) / 16**13 for key in keys]
    # Of a very large set, only the examples with the most extreme positions are used.
    compared = list(
        {keys[index]: index for index, words in enumerate(messages) if 0 < len(words) <= MAX_COMPARED_WORDS}.values()
    )
    compared = sorted(compared, key=lambda index: -abs(positions[index] - 0.5))[:MAX_COMPARED_TEXTS]
    similar = [(compared[one], compared[other]) for one, other in _link_similar([messages[i] for i in compared])]
    edges = [*_link_equal(keys), *_link_equal(input_keys), *(e for e in similar if labels[e[0]] == labels[e[1]])]
    groups = []
    for indices in _find_components(len(examples), edges):
        ordered = sorted(indices, key=lambda index: (index >= valset_size, hashes[index]))
        members = {
            hashes[index]: KeyedExample(hashes[index], examples[index], strata[index], label_names) for index in ordered
        }
        sides = (indices[0] < valset_size, indices[-1] >= valset_size)
        groups.append(DuplicateGroup(list(members.values()), max(positions[index] for index in indices), *sides))
    return sorted(groups, key=lambda group: group.position)


def _find_strata(examples: Sequence[dspy.Example], label_names: Collection[str]) -> tuple[list[str], list[str]]:
    """Return each example's categorical labels, and the labels on which near-duplicates must agree.

    The columns in `label_names` are the labels, or all columns if there are none. A column is categorical if its
    values repeat.
    """
    rows = [{key: render_value(value).casefold().strip() for key, value in get_labels(e).items()} for e in examples]
    names = sorted({name for row in rows for name in row})
    names = [name for name in names if name in label_names] or names
    categorical = [name for name in names if len({row.get(name) for row in rows}) <= len(rows) / 2]
    strata = ["\n".join(row.get(name, "") for name in categorical) for row in rows]
    return strata, ["\n".join(row.get(name, "") for name in names) for row in rows]


def _extract_word_sequences(
    examples: Sequence[dspy.Example], input_keys: list[str], labels: list[str], min_count: int
) -> list[Words]:
    """Return each input's words without digits, or no words if its numbers may be what the task is about.

    They may be if inputs that differ only in numbers have different labels. If fewer than `min_count` texts would
    remain, any such difference suffices, and so does the absence of labels.
    """
    texts = (" ".join(render_value(value) for _, value in sorted(each.inputs().items())) for each in examples)
    words = [tuple(word for word in _WORD.findall(text.casefold()) if not _DIGIT.search(word)) for text in texts]
    labels_by_words: dict[Words, dict[str, str]] = defaultdict(dict)
    for key, label, each in zip(input_keys, labels, words, strict=True):
        labels_by_words[each][key] = label
    agreement = {key: max(Counter(each.values()).values()) / len(each) for key, each in labels_by_words.items()}
    messages = [each * (len(each) > 1 and agreement[each] >= MIN_LABEL_AGREEMENT) for each in words]
    count = len({each or key for each, key in zip(messages, input_keys, strict=True)})
    is_uncertain = not any(labels) or min(agreement.values()) < 1
    return [()] * len(examples) if count <= MAX_TEMPLATE_COUNT or (count < min_count and is_uncertain) else messages


def _link_equal(keys: Sequence[str]) -> Iterator[tuple[int, int]]:
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return (pair for pair in pairwise(order) if keys[pair[0]] == keys[pair[1]])


def _link_similar(texts: Sequence[Words]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of `texts` that differ in few distinctive words. Two questions on one document differ in more."""
    word_sets = [{(word, index) for word, count in Counter(text).items() for index in range(count)} for text in texts]
    counts = Counter(word for words in word_sets for word in words)
    columns = {word: index for index, word in enumerate(counts) if counts[word] <= max(MAX_WORD_SHARE * len(texts), 2)}
    cells = [(row, columns[word]) for row, words in enumerate(word_sets) for word in words if word in columns]
    matrix = _create_matrix(cells, (len(texts), len(counts)))
    sizes, transposed = matrix.sum(axis=1), matrix.T.tocsr()
    for start in range(0, len(texts), 500):
        shared = (matrix[start : start + 500] @ transposed).tocoo()
        rows, others = shared.row + start, shared.col
        different = np.maximum(sizes[rows], sizes[others]) - shared.data
        is_similar = (shared.data >= np.maximum(2 * different, MIN_SHARED_WORDS)) & (different <= MAX_DIFFERENT_WORDS)
        is_similar &= rows < others
        yield from zip(rows[is_similar].tolist(), others[is_similar].tolist(), strict=True)


def _find_components(node_count: int, edges: Sequence[tuple[int, int]]) -> list[list[int]]:
    components: dict[int, list[int]] = defaultdict(list)
    for node, label in enumerate(connected_components(_create_matrix(edges, (node_count,) * 2), directed=False)[1]):
        components[label].append(node)
    return list(components.values())


def _create_matrix(cells: Sequence[tuple[int, int]], shape: tuple[int, ...]) -> sparse.csr_array:
    rows, columns = np.array(cells, dtype=int).reshape(-1, 2).T
    return sparse.csr_array((np.ones(len(cells), dtype=np.float32), (rows, columns)), shape=shape)
