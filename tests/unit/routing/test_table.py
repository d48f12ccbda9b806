"""Neighbour search and route selection in the routing table."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.routing.table import RoutingTable


@given(st.integers(1, 4), st.integers(1, 40), st.floats(0, 0.9), st.floats(-50, 50), st.integers(0, 999))
def test_route_is_invariant_to_the_metric_scale(row_count, column_count, missing_rate, shift, seed):
    rng = np.random.default_rng(seed)
    vectors, scores = rng.normal(size=(column_count, 4)), rng.random((row_count, column_count))
    scores[:, 1:][rng.random((row_count, column_count - 1)) < missing_rate] = np.nan
    table, rescaled = RoutingTable(vectors, scores), RoutingTable(vectors, 100 * scores + shift)
    neighbours, _ = table.find_nearest(rng.normal(size=4), table.neighbour_count)
    assert table.select_route(neighbours) == rescaled.select_route(neighbours)
    assert (rescaled.weights > 0).all()
    voters = rescaled.select_voters(neighbours, 2)
    assert 1 <= len(voters) == len(set(voters)) <= row_count


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30), st.integers(1, 35))
def test_nearest_equals_a_full_stable_sort(values, count):
    table = RoutingTable(np.array(values)[:, None], np.ones((1, len(values))))
    expected = [column for column in sorted(range(len(values)), key=lambda column: -values[column]) if column]
    assert table.find_nearest(np.ones(1), count, excluded=0)[0].tolist() == expected[:count]
