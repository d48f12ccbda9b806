"""The result of `compile`, for both optimizers."""

import dspy

from dspy_l2i import Budget
from tests.support import fakes


def test_compile_of_a_default_predictor_learns_the_task_and_leaves_the_student_unchanged(make_optimizer, lm):
    student = fakes.make_program()
    compiled = make_optimizer(budget=Budget(calls=300)).compile(student, trainset=fakes.make_word_examples())
    report = compiled.l2i_report
    assert (report.improved, report.baseline_score, report.score) == (True, 0, 1)
    assert 0 < report.interval[0] <= report.interval[1] <= 1
    assert report.spend["fake/task"].calls == len(lm.engine.prompts) <= report.calls <= 300
    assert len(set(lm.engine.prompts)) == len(lm.engine.prompts)
    assert compiled(text="stressed").answer == "desserts"
    assert type(compiled) is dspy.Predict
    assert student.signature.instructions == fakes.make_program().signature.instructions
    assert not hasattr(student, "l2i_report")


def test_compile_on_mixed_inputs_returns_a_router(lm):
    compiled = fakes.make_adain().compile(
        fakes.make_program(), trainset=fakes.make_word_examples() + fakes.make_number_examples()
    )
    assert compiled.routes.mode == "routed"
    assert (compiled(text="stressed").answer, compiled(text="21").answer) == ("desserts", "42")


def test_compile_with_only_worse_candidates_returns_the_original_instruction(make_optimizer):
    def script(prompt):  # correct on half of the inputs, and only with the default instruction
        text = fakes.parse_field(prompt, "text")
        return f"<answer>{text[::-1] if 'Given the fields' in prompt and text < 'n' else 'unsure'}</answer>"

    with dspy.context(lm=fakes.make_lm(script)):
        compiled = make_optimizer().compile(fakes.make_program(), trainset=fakes.make_word_examples())
    report = compiled.l2i_report
    assert compiled.signature.instructions == fakes.make_program().signature.instructions
    assert not report.improved
    assert report.score == report.baseline_score > 0
    assert "unchanged" in str(report)


def test_gain_on_search_examples_only_is_rejected(make_optimizer):
    trainset, valset = fakes.make_word_examples(), fakes.make_word_examples(30, seed=1)
    training_inputs = {example.text for example in trainset}
    lm = fakes.make_lm(
        lambda p: fakes.solve_task(p) if fakes.parse_field(p, "text") in training_inputs else "<answer>unsure</answer>"
    )
    with dspy.context(lm=lm):
        compiled = make_optimizer().compile(fakes.make_program(), trainset=trainset, valset=valset)
    report = compiled.l2i_report
    assert (report.candidates[0].score, report.improved, report.score) == (1, False, 0)
    assert compiled.signature.instructions == fakes.make_program().signature.instructions


def test_compile_with_a_perfect_baseline_stops_early(make_optimizer, lm):
    student = dspy.Predict(dspy.Signature("text -> answer", "Just reverse it."))
    report = make_optimizer().compile(student, trainset=fakes.make_word_examples()).l2i_report
    assert (report.stop_reason, report.improved, report.score) == ("perfect_baseline", False, 1)
    assert report.calls <= 60  # at most one per example
    assert [candidate.origin for candidate in report.candidates] == ["baseline"]


def test_perfect_baseline_is_confirmed_on_48_holdout_examples_of_a_large_set(make_optimizer, lm):
    student = dspy.Predict(dspy.Signature("text -> answer", "Just reverse it."))
    optimizer = make_optimizer(budget=Budget(calls=300))
    report = optimizer.compile(student, trainset=fakes.make_word_examples(300)).l2i_report
    assert (report.stop_reason, report.held_out_examples, report.calls) == ("perfect_baseline", 48, 30 + 48)


def test_each_unparsed_rollout_is_counted_once():
    def script(prompt):
        return fakes.solve_task(prompt) if "reverse" in prompt else "no"

    with dspy.context(lm=(lm := fakes.make_lm(script))):
        report = fakes.make_adain().compile(fakes.make_program(), trainset=fakes.make_word_examples()).l2i_report
    assert (
        report.unparsed_replies == sum("reverse" not in prompt for prompt in lm.engine.prompts) / 2
    )  # plus one JSON retry each
