"""Metric results and the default metric."""

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.evaluation.metric import Metric, MetricResult


@given(st.floats(allow_nan=False, allow_infinity=False), st.text())
def test_metric_returns_score_and_feedback_unchanged(score, feedback):
    metric = Metric(lambda *_: dspy.Prediction(score=score, feedback=feedback))
    assert metric.compute_score(None, None, []) == MetricResult(score, feedback, is_boolean=False)


@pytest.mark.parametrize(
    ("label", "answer", "expected"),
    [
        ("Paris", " paris. ", True),
        (3, "3.0", True),
        (True, "true", True),
        (["car", "auto"], "Auto", True),
        (["a", "b"], ["b", "a"], False),
        ("-3", "3", False),
        ("10", "1", False),
        ("?", "!", False),
    ],
)
def test_default_metric_ignores_only_notation(label, answer, expected):
    example = dspy.Example(text="", answer=label).with_inputs("text")
    assert exact_match(example, dspy.Prediction(answer=answer)) is expected
