"""Metrics are called as DSPy's optimizers call them, and their scale is checked."""

import sys
from typing import Literal

import dspy
import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import MetricError
from tests.support import fakes

EXAMPLES = fakes.make_word_examples()


def compile_report(metric, program=None, trainset=EXAMPLES, **options):
    optimizer = fakes.make_adain(metric, **{"budget": Budget(calls=200)} | options)
    return optimizer.compile(program or fakes.make_program(), trainset=trainset).l2i_report


def make_examples(labels):
    pairs = zip(EXAMPLES, labels * len(EXAMPLES), strict=False)
    return [dspy.Example(text=each.text, answer=label).with_inputs("text") for each, label in pairs]


def test_metric_that_requires_the_trace_receives_it(lm):
    def metric(example, prediction, trace=None):
        ((predictor, inputs, outputs),) = trace
        return isinstance(predictor, dspy.Predict) and outputs.answer == inputs["text"][::-1]

    assert compile_report(metric).improved


def test_metric_that_thresholds_under_a_trace_keeps_its_graded_score(lm):
    def metric(example, prediction, trace=None):
        score = 0.9 if prediction.answer == example.answer else 0.2
        return score if trace is None else score > 0.5

    report = compile_report(metric)
    assert (report.baseline_score, report.score) == pytest.approx((0.2, 0.9))


def test_predictor_feedback_reaches_the_writer_without_a_second_judge_call(lm):
    judge, writer = (
        fakes.make_lm(lambda prompt: "ok", "fake/judge"),
        fakes.make_lm(fakes.write_instruction, "fake/writer"),
    )

    def metric(gold, pred, trace=None, pred_name=None, pred_trace=None):
        judge(pred.answer)
        feedback = pred_name and f"Step {pred_name} has {len(pred_trace)} call."
        return dspy.Prediction(score=float(pred.answer == gold.answer), feedback=feedback)

    report = compile_report(metric, prompt_model=writer, budget=Budget(calls=300))
    assert any("Step self has 1 call." in prompt for prompt in writer.engine.prompts)
    assert report.spend["fake/judge"].calls <= report.spend["fake/task"].calls


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_metric_with_an_unresolvable_annotation_is_accepted(lm):
    def metric(example: Undefined, prediction):  # noqa: F821
        return example.answer == prediction.answer

    assert compile_report(metric).improved


@pytest.mark.parametrize("metric", [None, lambda example, prediction: example.answer == prediction.answer])
def test_none_prediction_fails_one_example_and_is_counted(lm, metric):
    class PartialProgram(dspy.Module):
        def __init__(self):
            self.step = fakes.make_program()

        def forward(self, text):
            prediction = self.step(text=text)
            return None if text < "e" else prediction

    report = compile_report(metric, PartialProgram())
    assert report.improved
    assert 0 < report.score < 1
    assert f"{report.unparsed_replies} rollouts had an unparsable reply" in str(report)


@pytest.mark.parametrize(
    ("output_type", "labels", "metric"),
    [
        (int, [3, 40], lambda example, prediction: abs(example.answer - prediction.answer)),
        (str, [10], lambda example, prediction: (example.answer - float(prediction.answer)) ** 2),
        (str, ["yes", "maybe"], lambda example, prediction: example.answer not in prediction.answer),
        (str, ["yes", "no"], lambda example, prediction: example.answer != prediction.answer),
        (Literal["a", "b", "c"], ["a", "c"], lambda example, prediction: float(example.answer != prediction.answer)),
    ],
)
def test_metric_for_which_lower_is_better_is_refused_before_any_call(lm, output_type, labels, metric):
    program = dspy.Predict(dspy.Signature("text -> answer").with_updated_fields("answer", output_type))
    with pytest.raises(MetricError, match="negate it"):
        compile_report(metric, program, make_examples(labels))
    assert not lm.engine.prompts


def test_class_indices_are_refused_unless_the_metric_maps_them(lm):
    program = dspy.Predict(dspy.Signature("text -> answer").with_updated_fields("answer", Literal["a", "b"]))
    trainset = make_examples([0, 1])
    with pytest.raises(MetricError, match="not among the output's choices"):
        fakes.make_adain(lambda example, pred: example.answer == pred.answer).estimate(program, trainset=trainset)
    assert fakes.make_adain(lambda example, pred: "ab"[example.answer] == pred.answer).estimate(
        program, trainset=trainset
    )


def test_constant_small_score_does_not_beat_a_maximum_that_was_not_seen(lm):
    trainset = [dspy.Example(text=each.text).with_inputs("text") for each in EXAMPLES]
    report = compile_report(
        lambda example, prediction: 0.03 * (prediction.answer == example.text[::-1]),
        trainset=trainset,
        candidates=["Just reverse it."],
    )
    assert (report.improved, report.challenger_score) == (False, pytest.approx(0.03))


@pytest.mark.parametrize("sign", [1, -1])
def test_metric_that_ignores_the_label_is_accepted(lm, sign):
    optimizer = fakes.make_adain(lambda example, prediction: sign * len(prediction.answer))
    assert optimizer.estimate(fakes.make_program(), trainset=EXAMPLES).calls == 600


def test_parsed_reply_beats_an_unparsable_one_under_a_negative_metric():
    with dspy.context(lm=fakes.make_lm(lambda prompt: "<answer>-990</answer>" if "reverse" in prompt else "no tags")):
        report = compile_report(
            lambda example, pred: -abs(example.answer - float(pred.answer)), None, make_examples([10])
        )
    assert report.improved
    assert report.baseline_score < report.score == -1000


def test_twelve_passes_are_not_reported_as_a_perfect_score():
    valset, seen = fakes.make_word_examples(60, seed=1), {}

    def reply(prompt):
        text = fakes.parse_field(prompt, "text")
        is_late = text in {each.text for each in valset} and seen.setdefault(text, len(seen)) >= 20
        return "<answer>no</answer>" if is_late else fakes.solve_task(prompt)

    with dspy.context(lm=fakes.make_lm(reply)):
        optimizer = fakes.make_adain(num_threads=1)
        report = optimizer.compile(fakes.make_program(), trainset=EXAMPLES, valset=valset).l2i_report
    assert (report.improved, report.held_out_examples, report.score) == (True, 24, pytest.approx(20 / 24))


def test_better_together_passes_a_teacher_list_and_a_tiny_valset(lm):
    def metric(example, prediction, trace=None):
        return example.answer == prediction.answer

    student, teacher = fakes.make_program(), fakes.make_program()
    for program in (student, teacher):
        program.set_lm(lm)
    optimizer = dspy.BetterTogether(metric, p=fakes.make_adain(metric))
    compiled = optimizer.compile(student, trainset=EXAMPLES[:30], teacher=teacher, strategy="p")
    assert not compiled.flag_compilation_error_occurred
    assert compiled(text="abc").answer == "cba"


def test_feedback_on_correct_answers_is_not_shown_as_a_mistake():
    def metric(example, prediction):
        is_correct = example.answer == prediction.answer
        return dspy.Prediction(score=float(is_correct), feedback="Well done." if is_correct else "Wrong order.")

    writer = fakes.make_lm(lambda prompt: "Answer with care.", "fake/writer")
    lm = fakes.make_lm(
        lambda prompt: fakes.solve_task(f"reverse {prompt}" if fakes.is_sampled(prompt, 0.5) else prompt)
    )
    with dspy.context(lm=lm):
        compile_report(metric, prompt_model=writer)
    assert any("Wrong order." in prompt for prompt in writer.engine.prompts)
    sections = "\n\n".join(writer.engine.prompts).split("\n\n")
    assert all(section.startswith("A similar success") for section in sections if "Well done." in section)
