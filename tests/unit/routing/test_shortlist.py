"""Shortlists of labels."""

import numpy as np
import pytest

from dspy_l2i.routing.embedding import Embedder
from dspy_l2i.routing.shortlist import LabelIndex
from dspy_l2i.routing.table import RoutingTable
from tests.support.rule_worlds import embed_words

EMBEDDER = Embedder(embed_words)


def shortlist_labels(table, vector, labels, excluded_columns=()):
    return LabelIndex(labels, EMBEDDER).shortlist(table, vector, table.compute_similarity(vector), excluded_columns)


def make_table(vectors):
    return RoutingTable(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.zeros((1, len(vectors))))


@pytest.mark.parametrize("seed", range(10))
def test_rare_label_is_first_for_its_own_examples_among_frequent_ones(seed):
    rng = np.random.default_rng(seed)
    labels = ["rare"] * 2 + ["frequent"] * 30 + [None] * 5
    centres = {label: rng.standard_normal(256) for label in ("rare", "frequent", None)}
    table = make_table(np.array([centres[label] + 0.5 * rng.standard_normal(256) for label in labels]))
    for column in (0, 1, 2):
        assert shortlist_labels(table, table.vectors[column], labels, [column])[0] == labels[column]


def test_input_between_two_labels_gets_both():
    table, vector = make_table(EMBEDDER(["red", "green", "blue"])), EMBEDDER(["red green"])[0]
    assert sorted(shortlist_labels(table, vector, ["a", "b", "c"])) == ["a", "b"]


def test_label_is_found_by_its_name_without_a_near_example():
    table, vector = make_table(EMBEDDER(["red", "green"])), EMBEDDER(["late parcel"])[0]
    assert shortlist_labels(table, vector, ["REFUND", "LATE_PARCEL"]) == ["LATE_PARCEL"]
