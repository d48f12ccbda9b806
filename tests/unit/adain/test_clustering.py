"""Clustering of input vectors."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.adain.clustering import find_clusters
from dspy_l2i.routing.table import RoutingTable


def make_clusters(sizes, seed, noise=0.08):
    rng = np.random.default_rng(seed)
    clusters = rng.permutation(np.repeat(range(len(sizes)), sizes))
    vectors = np.eye(64)[clusters] + rng.normal(0, noise, (len(clusters), 64))
    return clusters, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@given(st.integers(1, 5), st.integers(12, 60), st.integers(0, 100))
def test_separated_clusters_are_found_in_order_of_size(cluster_count, min_size, seed):
    clusters, vectors = make_clusters(range(min_size + cluster_count, min_size, -1), seed)
    assert find_clusters(vectors, list(range(len(clusters))), 6) == clusters.tolist()


@given(st.integers(1, 200), st.integers(0, 100), st.sampled_from([0.0, 0.03, 0.1]))
def test_unimodal_vectors_form_one_cluster(size, seed, noise):
    assert not any(find_clusters(make_clusters([size], seed, noise)[1], list(range(size)), 6))


def test_outliers_join_a_cluster_without_merging_clusters():
    clusters, vectors = make_clusters([40, 30, 2, 1], 0)
    actual = np.array(find_clusters(vectors, list(range(len(clusters))), 2))
    assert set(actual) == {0, 1}
    assert (actual == clusters)[clusters < 2].all()


def test_instruction_is_never_routed_outside_the_cluster_it_was_evaluated_on():
    clusters, vectors = make_clusters([20, 20], 0)
    scores = np.where(clusters == np.arange(2)[:, None], [[1.0], [0.0]], np.nan)
    table = RoutingTable(vectors, scores, clusters)
    assert [table.route_vector(vector) for vector in vectors] == clusters.tolist()


def test_positive_reviews_join_negative_reviews_and_not_addresses():
    rows = np.loadtxt(Path(__file__).with_name("ticket_vectors.csv"), delimiter=",")
    tasks, clusters = rows[:, 0], find_clusters(rows[:, 1:], list(range(len(rows))), 7)
    assert len(set(zip(tasks, clusters, strict=True))) == len(set(clusters)) == 3
