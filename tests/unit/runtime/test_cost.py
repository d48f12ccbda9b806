"""Arithmetic on costs."""

from dataclasses import fields

from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i import Budget
from dspy_l2i.runtime.cost import Cost

costs = st.builds(Cost, *[st.integers(0, 1000)] * 4)


def test_cost_and_budget_have_the_same_units():
    assert [field.name for field in fields(Cost)] == [field.name for field in fields(Budget)]


@given(costs, costs.filter(any))
def test_min_ratio_is_the_largest_count_that_fits(available, cost):
    count = int(available.compute_min_ratio(cost))
    assert not (cost * count).exceeds(available)
    assert (cost * (count + 1)).exceeds(available)
