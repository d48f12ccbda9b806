"""The order in which AIO evaluates examples."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.aio.input_vectors import embed_texts, order_by_coverage
from tests.support.tiny_model import load_decoder


@given(st.integers(2, 5), st.integers(0, 2**16))
def test_first_examples_cover_every_cluster(cluster_count, seed):
    rng = np.random.default_rng(seed)
    clusters = rng.permutation(np.arange(60) % cluster_count)
    vectors = np.eye(16)[clusters] + 0.05 * rng.standard_normal((60, 16))
    assert len(set(clusters[order_by_coverage(vectors, 0)[:cluster_count]])) == cluster_count


@given(st.integers(1, 250), st.integers(0, 12))
def test_order_is_a_permutation_that_starts_with_the_paid_examples(count, paid_count):
    order = order_by_coverage(np.random.default_rng(count).standard_normal((count, 4)), paid_count)
    assert sorted(order) == list(range(count))
    assert set(order[:paid_count]) == set(range(min(paid_count, count)))


def test_texts_with_common_words_are_nearest(random_model):
    vectors = embed_texts(load_decoder(random_model), ["sort words", "copy values", "sort words exactly", ""])
    assert np.isfinite(vectors).all()
    assert (vectors[1:] @ vectors[0]).argmax() == 1
