"""Rollout allocation and candidate ranking."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.evaluation import successive_halving


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6), st.integers(0, 200))
def test_affordable_prefix_is_the_longest_that_fits(evaluated_counts, rollout_count):
    length = successive_halving.compute_affordable_prefix(evaluated_counts, rollout_count, 50)
    cost = [
        sum(max(target - evaluated_count, 0) for evaluated_count in evaluated_counts) for target in (length, length + 1)
    ]
    assert cost[0] <= rollout_count
    assert length == 50 or cost[1] > rollout_count


def test_few_perfect_scores_rank_below_many_good_scores():
    scores = np.full((3, 60), np.nan)
    scores[0, :10], scores[1], scores[2, :3] = 0, np.arange(60) % 5 < 4, 1
    assert successive_halving.rank_candidates(scores) == [1, 2, 0]
    assert successive_halving.select_survivors(scores, 3) == [1, 2]


def test_baseline_ranks_first_on_a_tie():
    scores = np.array([[1, 0, np.nan, np.nan], [1, 0, 1, 1]])
    assert successive_halving.rank_candidates(scores)[0] == 0


@given(st.integers(1, 12), st.integers(12, 60))
def test_candidate_is_eliminated_only_after_six_losses(loss_count, baseline_count):
    scores = np.full((2, baseline_count), np.nan)
    scores[0], scores[1, :loss_count] = 1, 0
    assert (1 in successive_halving.select_survivors(scores, 2)) == (loss_count < 6)
