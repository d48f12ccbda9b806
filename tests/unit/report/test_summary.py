"""The text summary of a report."""

from dataclasses import replace
from typing import get_args

import pytest

from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.budget import Spend
from tests.support.reports import make_full_report

BASE_REPORT = replace(make_full_report(), predictors=[], failures=[], unparsed_replies=0)


def test_summary_of_a_gain_has_four_lines():
    assert str(BASE_REPORT).splitlines() == [
        "Result:  improved from 0.25 to 0.75 on 3 held-out examples (gain +0.5, 80% interval +0.2 to +0.8).",
        "Cost:    95 calls (and 10 cached), about 6,400 tokens, $0.75, 12 s.",
        "Stopped: the search used its share of the budget, after 3 candidates.",
        "Next:    save the program, and open it with dspy_l2i.load. A larger budget may find more.",
    ]


@pytest.mark.parametrize(
    ("changes", "outcome", "advice"),
    [
        ({}, "shows no significant gain", "give more examples and a larger budget"),
        ({"stop_reason": "rounds"}, "shows no significant gain", "give more examples: "),
        ({"challenger_score": None, "interval": None}, "no candidate beat it. It scores 0.25", "task_description"),
        ({"baseline_score": -3, "challenger_score": None}, "It scores -3", "task_description"),
        ({"baseline_score": None}, "too small for the holdout test", "larger budget"),
        ({"unparsed_replies": 60}, "unchanged", "couldn't be parsed"),
        ({"stop_reason": "perfect_baseline"}, "unchanged", "harder examples"),
        ({"stop_reason": "perfect", "challenger_score": None}, "It scores 0.25", "like the hard ones"),
        ({"stop_reason": "interrupted"}, "not been checked", "run it again"),
    ],
)
def test_summary_without_a_gain_gives_the_cause_and_advice(changes, outcome, advice):
    lines = str(replace(BASE_REPORT, improved=False, **changes)).splitlines()
    assert outcome in lines[0]
    assert advice in lines[-1]


def test_unchanged_second_compile_at_its_cap_advises_a_larger_budget():
    predictors = [replace(make_full_report().predictors[0], inherited_rules=["Be brief."])]
    report = replace(BASE_REPORT, improved=False, challenger_score=None, predictors=predictors)
    assert "keep this program, or give a larger budget" in str(report)


@pytest.mark.parametrize("reason", get_args(StopReason))
def test_every_stop_reason_has_a_description(reason):
    assert len(str(replace(BASE_REPORT, stop_reason=reason)).splitlines()[2].split()) > 6


def test_scores_on_any_scale_are_rounded_and_grouped():
    report = replace(BASE_REPORT, baseline_score=1250.0, challenger_score=1400.0, interval=(99.5, 200.4))
    assert "from 1,250 to 1,400 on 3 held-out examples (gain +150, 80% interval +99.5 to +200)" in str(report)
    assert "gain +0," in str(replace(BASE_REPORT, baseline_score=0.1 + 0.2, challenger_score=0.3))


def test_unparsable_replies_are_counted():
    assert "Note:    2 rollouts had an unparsable reply." in str(replace(BASE_REPORT, unparsed_replies=2)).splitlines()


def test_unknown_price_is_not_shown_as_zero():
    assert "price unknown" in str(replace(BASE_REPORT, spend=BASE_REPORT.spend | {"mine": Spend(1, usd=None)}))


def test_router_and_its_cost_are_mentioned_only_if_adopted():
    report = make_full_report()
    assert "Routing: router: each input gets one of 2 instructions." in str(report)
    assert "dspy_l2i.load" in str(report)
    report.predictors[1].routing.mode = "voted"
    assert "up to 2 instructions vote on each input, at a call each" in str(report)
    assert "Routing" not in str(replace(report, improved=False))
