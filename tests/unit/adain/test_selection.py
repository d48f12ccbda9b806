"""Selection of a router's instructions and mode."""

import numpy as np
import pytest

from dspy_l2i.adain import selection


def test_coverage_selection_keeps_the_specialist_that_top_selection_drops():
    scores = np.zeros((4, 30))
    scores[1, :20], scores[2, :19], scores[3, 20:] = 1, 1, 1
    assert selection.select_members(scores, 2, "coverage") == [1, 3]
    assert selection.select_members(scores, 2, "top") == [1, 2]


@pytest.mark.parametrize(("voter_count", "mode"), [(1.0, "voted"), (2.0, "routed")])
def test_voted_mode_is_selected_only_if_its_gain_justifies_the_extra_calls(voter_count, mode):
    scores = {
        name: (np.arange(100) < correct_count) * 1.0
        for name, correct_count in [("single", 30), ("routed", 60), ("voted", 66)]
    }
    assert selection.LeaveOneOutResult(scores, [], voter_count).select_mode() == mode


def test_best_candidate_with_few_scores_does_not_prevent_routing():
    scores = np.full((4, 20), np.nan)
    scores[0, :8], scores[1, :4], scores[2], scores[3] = 0, 1, np.arange(20) % 2, 1 - np.arange(20) % 2
    assert sorted(selection.select_members(scores, 7, "coverage")) == [2, 3]


def test_best_candidate_with_few_scores_is_preferred_to_the_baseline():
    scores = np.full((2, 8), np.nan)
    scores[0], scores[1, :2] = 0, 1
    assert selection.select_members(scores, 7, "coverage")[0] == 1
