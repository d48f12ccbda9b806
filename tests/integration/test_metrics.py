"""Compiling with metrics of every supported signature and scale."""

import math
from decimal import Decimal
from functools import partial

import dspy
import numpy as np
import pytest

from dspy_l2i.errors import MetricError
from tests.support import fakes
from tests.support.runs import single_optimizer


def is_correct(example, prediction):
    return prediction.answer == example.answer


def score_with_five_arguments(gold, pred, trace, pred_name, pred_trace):
    return dspy.Prediction(score=float(is_correct(gold, pred)), feedback="Look at the order.")


def score_on_scale(example, prediction, trace=None, *, low, high):
    return high if is_correct(example, prediction) else low


async def score_asynchronously(example, prediction):
    return is_correct(example, prediction)


class ModuleMetric(dspy.Module):
    def forward(self, example, prediction, trace):
        return is_correct(example, prediction)


METRICS = {
    "bool": (is_correct, 0, 1),
    "three_arguments": (lambda example, prediction, trace: trace is None and is_correct(example, prediction), 0, 1),
    "five_arguments": (score_with_five_arguments, 0, 1),
    "async": (score_asynchronously, 0, 1),
    "module": (ModuleMetric(), 0, 1),
    "dspy": (dspy.evaluate.answer_exact_match, 0, 1),
    "numpy": (lambda *args: np.bool_(is_correct(*args)), 0, 1),
    "percent": (partial(score_on_scale, low=0, high=Decimal(100)), 0, 100),
    "stars": (partial(score_on_scale, low=1, high=5), 1, 5),
    "loss": (partial(score_on_scale, low=-250.0, high=-3.0), -250, -3),
    "tiny": (partial(score_on_scale, low=0, high=1e-9), 0, 1e-9),
}


@single_optimizer
@pytest.mark.parametrize("metric_name", METRICS)
def test_each_metric_type_reports_the_gain_on_its_own_scale(compile_program, metric_name):
    metric, low, high = METRICS[metric_name]
    report = compile_program(fakes.make_lm(fakes.solve_or_write), metric=metric, calls=60).l2i_report
    assert report.improved
    assert [report.baseline_score, report.score] == pytest.approx([low, high], rel=1e-12, abs=0)


@single_optimizer
@pytest.mark.parametrize("value", [None, math.nan, math.inf, dspy.Prediction(feedback="Wrong.")], ids=str)
def test_invalid_score_for_a_wrong_answer_raises_after_one_call(compile_program, value):
    lm = fakes.make_lm(fakes.solve_or_write)
    with pytest.raises(MetricError, match="on every path"):
        compile_program(lm, metric=lambda example, prediction: is_correct(example, prediction) or value)
    assert len(lm.engine.prompts) == 1


@single_optimizer
def test_unparsed_reply_under_a_negative_metric_is_not_a_gain(compile_program):
    lm = fakes.make_lm(
        lambda p: "No tags." if "<text>" in p and "Given the fields" not in p else fakes.solve_or_write(p)
    )
    report = compile_program(lm, metric=METRICS["loss"][0]).l2i_report
    assert report.unparsed_replies
    assert (report.improved, report.score) == (False, -250)
