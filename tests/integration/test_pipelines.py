"""Each predictor is tuned on its own inputs and outputs, and scored by the program's metric."""

import re

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget
from dspy_l2i.errors import SetupError
from tests.support import fakes
from tests.support.programs import (
    Pipeline,
    WrapperProgram,
    compute_answer,
    look_up,
    make_request_examples,
    solve_agent_step,
    solve_pipeline_step,
)


def compile_and_collect_writer_examples(student, trainset, script, metric=None, teacher=None, **options):
    """Return the (input, output) pairs in the writer's prompts, and the compiled program."""
    optimizer = fakes.make_adain(metric, **options)
    with dspy.context(lm=fakes.make_lm(script)):
        compiled = optimizer.compile(student, trainset=trainset, teacher=teacher)
    pairs = re.findall(r"^Input: (.*)\nOutput: (.*)", "\n".join(optimizer.prompt_model.engine.prompts), re.MULTILINE)
    assert pairs
    return pairs, compiled


class UnlabelledStepProgram(dspy.Module):
    """The first predictor needs an instruction but has no labels: its output is the input of the second."""

    def __init__(self, instruction=None):
        self.transform = dspy.Predict(dspy.Signature("text -> answer", instruction))
        self.bracket = dspy.Predict("word -> result")

    def forward(self, text):
        return self.bracket(word=self.transform(text=text).answer)


def solve_and_bracket(prompt):
    return (
        fakes.format_xml(result=f"[{fakes.parse_field(prompt, 'word')}]")
        if "<result>" in prompt
        else fakes.solve_task(prompt)
    )


def make_bracketed_examples():
    return [dspy.Example(text=e.text, result=f"[{e.answer}]").with_inputs("text") for e in fakes.make_word_examples(30)]


def test_pipeline_compile_tunes_the_failing_predictor_and_keeps_the_correct_one(make_optimizer):
    with dspy.context(lm=fakes.make_lm(solve_pipeline_step)):
        compiled = make_optimizer().compile(Pipeline(), trainset=make_request_examples(fakes.make_word_examples(30)))
        assert compiled(request="please do: stressed").answer == "desserts"
    assert compiled.pick.signature.instructions == Pipeline().pick.signature.instructions


@pytest.mark.parametrize("teacher", [None, UnlabelledStepProgram("Just reverse it.")])
def test_predictor_without_labels_is_tuned_by_the_program_metric(make_optimizer, teacher):
    with dspy.context(lm=fakes.make_lm(solve_and_bracket)):
        compiled = make_optimizer().compile(
            UnlabelledStepProgram(), trainset=make_bracketed_examples(), teacher=teacher
        )
        assert compiled(text="stressed").result == "[desserts]"


def test_downstream_predictor_is_tuned_and_routed_on_its_own_inputs():
    pairs, compiled = compile_and_collect_writer_examples(
        Pipeline(), make_request_examples(fakes.make_mixed_examples()), solve_pipeline_step, predictors=["solve"]
    )
    assert set(pairs) <= {(example.text, example.answer) for example in fakes.make_mixed_examples()}
    assert "double" in compiled.solve.explain(text="4021").instructions[0]


def test_teacher_supplies_the_outputs_of_an_unlabelled_predictor():
    pairs, _ = compile_and_collect_writer_examples(
        UnlabelledStepProgram(),
        make_bracketed_examples(),
        solve_and_bracket,
        teacher=UnlabelledStepProgram("Just reverse it."),
        predictors=["transform"],
    )
    assert all(output == step_input[::-1] for step_input, output in pairs)


def test_teacher_supplies_the_inputs_of_a_downstream_predictor():
    pairs, _ = compile_and_collect_writer_examples(
        UnlabelledStepProgram(),
        make_bracketed_examples(),
        solve_and_bracket,
        teacher=UnlabelledStepProgram("Just reverse it."),
        predictors=["bracket"],
    )
    assert all(output == f"[{step_input}]" for step_input, output in pairs)


def test_teacher_with_different_predictors_is_rejected_before_any_call(make_optimizer):
    with dspy.context(lm=(lm := fakes.make_lm(solve_and_bracket))), pytest.raises(SetupError, match="teacher"):
        make_optimizer().compile(UnlabelledStepProgram(), trainset=make_bracketed_examples(), teacher=WrapperProgram())
    assert not lm.engine.prompts


class TwoStepProgram(dspy.Module):
    def __init__(self, output, second=None):
        self.first, self.second, self.output = (
            dspy.Predict(f"request -> {output}"),
            second or fakes.make_program(),
            output,
        )

    def forward(self, request):
        return self.second(text=self.first(request=request)[self.output])


@pytest.mark.parametrize("output", ["word", "answer"])
def test_predictor_does_not_get_the_labels_of_a_downstream_predictor_that_echoes_it(output):
    def script(prompt):
        if "<request>" in prompt:
            return fakes.format_xml(**{output: fakes.parse_field(prompt, "request").split()[-1]})
        return fakes.format_xml(answer=fakes.parse_field(prompt, "text"))

    pairs, _ = compile_and_collect_writer_examples(
        TwoStepProgram(output), make_request_examples(fakes.make_word_examples(30)), script, predictors=["first"]
    )
    assert all(step_input.endswith(step_output) for step_input, step_output in pairs)


def test_predictor_does_not_get_the_labels_of_a_frozen_predictor():
    frozen = WrapperProgram(dspy.Predict(dspy.Signature("text -> answer", "Just reverse it.")))
    frozen._compiled = True
    pairs, _ = compile_and_collect_writer_examples(
        TwoStepProgram("word", frozen),
        make_request_examples(fakes.make_mixed_examples()),
        solve_pipeline_step,
        config=AdaInConfig(mode="routed"),
    )
    assert all(step_input.endswith(step_output) for step_input, step_output in pairs)


def test_predictor_called_per_word_does_not_get_the_label_of_the_whole_input():
    class EachWord(WrapperProgram):
        def forward(self, text):
            return dspy.Prediction(answer=" ".join(self.inner(text=word).answer for word in text.split()))

    example_pairs = zip(fakes.make_word_examples(30), fakes.make_word_examples(30, seed=1), strict=True)
    examples = [dspy.Example(text=f"{a.text} {b.text}", answer=f"{a.answer} {b.answer}") for a, b in example_pairs]
    pairs, compiled = compile_and_collect_writer_examples(
        EachWord(), [example.with_inputs("text") for example in examples], fakes.solve_task
    )
    assert not any(" " in step_input + step_output for step_input, step_output in pairs)
    assert compiled.l2i_report.score == 1


def test_output_returned_under_another_name_gets_that_label():
    class RenamingPipeline(Pipeline):
        def forward(self, request):
            return dspy.Prediction(result=super().forward(request).answer)

    examples = [
        dspy.Example(request=e.request, result=e.answer).with_inputs("request")
        for e in make_request_examples(fakes.make_word_examples(30))
    ]
    pairs, _ = compile_and_collect_writer_examples(
        RenamingPipeline(), examples, solve_pipeline_step, predictors=["solve"]
    )
    assert all(output == step_input[::-1] for step_input, output in pairs)


def score_with_feedback(example, prediction):
    is_correct = prediction.answer == example.text[::-1]
    return dspy.Prediction(score=0.9 if is_correct else 0.1, feedback="" if is_correct else "It should read backwards.")


def make_unlabelled_examples():
    return [dspy.Example(text=example.text).with_inputs("text") for example in fakes.make_word_examples(30)]


def test_compile_without_labels_improves_under_a_judge_lm(make_optimizer):
    def judge_reply(prompt):
        return fakes.format_xml(good=fakes.parse_field(prompt, "reply") == fakes.parse_field(prompt, "question")[::-1])

    grader = dspy.Predict("question, reply -> good: bool")
    grader.lm = fakes.make_lm(judge_reply, "fake/judge")
    optimizer = make_optimizer(
        lambda example, prediction: grader(question=example.text, reply=prediction.answer).good,
        budget=Budget(calls=800),
    )
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        compiled = optimizer.compile(fakes.make_program(), trainset=make_unlabelled_examples())
        assert compiled(text="stressed").answer == "desserts"
    assert compiled.l2i_report.spend["fake/judge"].calls == len(grader.lm.engine.prompts)


def test_writer_without_labels_receives_predictions_and_feedback():
    optimizer = fakes.make_adain(score_with_feedback)
    with dspy.context(lm=fakes.make_lm(lambda prompt: fakes.format_xml(answer=compute_answer(prompt)))):
        optimizer.compile(fakes.make_program(), trainset=make_unlabelled_examples())
    assert "Output: unsure\nRating: 0.1. It should read backwards." in optimizer.prompt_model.engine.prompts[0]


def test_agent_examples_contain_submitted_outputs_and_no_tool_calls():
    pairs, compiled = compile_and_collect_writer_examples(
        dspy.ReAct("text -> answer", [look_up]), make_unlabelled_examples()[:14], solve_agent_step, score_with_feedback
    )
    assert {output for _, output in pairs} == {"unsure"}
    assert compiled.l2i_report.improved
