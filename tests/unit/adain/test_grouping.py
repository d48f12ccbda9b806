"""Anchor sampling for example groups."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.adain import grouping


def test_anchor_sampling_prefers_examples_near_failures():
    vectors = np.repeat(np.eye(2), 20, axis=0) + np.random.default_rng(0).normal(0, 0.05, (40, 2))
    scores = np.full((1, 40), np.nan)
    scores[0, :5], scores[0, 20:25] = 1, 0
    error_weights = grouping.compute_error_weights(scores, vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    first_anchors = [
        grouping.sample_anchors(vectors, error_weights, 1, np.random.default_rng(seed))[0] for seed in range(50)
    ]
    assert sum(anchor >= 20 for anchor in first_anchors) >= 45


@given(st.integers(1, 12), st.integers(1, 15), st.integers(0, 100))
def test_anchors_among_identical_examples_are_distinct(example_count, anchor_count, seed):
    anchors = grouping.sample_anchors(
        np.ones((example_count, 3)), np.zeros(example_count), anchor_count, np.random.default_rng(seed)
    )
    assert len(set(anchors)) == min(anchor_count, example_count)
