"""Composition with DSPy's optimizers and callbacks."""

from collections import Counter

import dspy
import pytest
from dspy.utils.callback import BaseCallback

from dspy_l2i import load
from tests.support import fakes
from tests.support.programs import WrapperProgram
from tests.support.routers import make_two_route_router

pytestmark = pytest.mark.usefixtures("lm")


def score_answer(example, prediction, trace=None, pred_name=None, pred_trace=None):
    return float(example.answer == prediction.answer)


def predict_word_and_number(program):
    return [program(text=text).answer for text in ("stressed", "21")]


def make_bootstrap_optimizer():
    return dspy.BootstrapFewShot(score_answer, max_bootstrapped_demos=2, max_labeled_demos=2)


def make_gepa_optimizer(instruction):
    pytest.importorskip("gepa", reason="gepa has no release for Python 3.15")
    return dspy.GEPA(
        score_answer,
        max_metric_calls=60,
        instruction_proposer=lambda candidate, reflective_dataset, components_to_update: dict.fromkeys(
            components_to_update, instruction
        ),
    )


def test_compile_after_bootstrap_few_shot_improves_and_keeps_the_demos(make_optimizer):
    few_shot_program = make_bootstrap_optimizer().compile(
        WrapperProgram(), trainset=fakes.make_word_examples(4, seed=1)
    )
    compiled = make_optimizer().compile(few_shot_program, trainset=fakes.make_word_examples(30))
    assert predict_word_and_number(compiled)[0] == "desserts"
    assert compiled.inner.demos == few_shot_program.inner.demos != []


def test_bootstrap_few_shot_after_compile_adds_demos_that_survive_a_reload(make_optimizer, lm, tmp_path):
    compiled = make_optimizer().compile(WrapperProgram(), trainset=fakes.make_mixed_examples())
    few_shot_program = make_bootstrap_optimizer().compile(compiled, trainset=fakes.make_mixed_examples(2, seed=1))
    assert [sorted(demo.keys()) for demo in few_shot_program.inner.demos] == [["answer", "augmented", "text"]] * 2
    few_shot_program.save(tmp_path / "x.json")
    assert (
        predict_word_and_number(load(WrapperProgram(), tmp_path / "x.json", embedder=fakes.embed_texts))
        == predict_word_and_number(few_shot_program)
        == predict_word_and_number(compiled)
    )
    assert few_shot_program.inner.demos[0].text in lm.engine.prompts[-6]


def solve_if_prompted_with_please(prompt):
    """Solve inputs that start with 1-5 or a-m, and other inputs only if `prompt` contains "Please"."""
    text = fakes.parse_field(prompt, "text")
    return fakes.solve_task(
        prompt if "Please" in prompt or text[0] in "12345abcdefghijklm" else f"<text>\n{text}\n</text>"
    )


def test_gepa_after_compile_improves_the_program_further(make_optimizer):
    with dspy.context(lm=fakes.make_lm(solve_if_prompted_with_please)):
        compiled = make_optimizer().compile(WrapperProgram(), trainset=fakes.make_word_examples(60))
        assert (compiled.l2i_report.improved, predict_word_and_number(compiled)[0]) == (True, "unsure")
        edited_instruction = f"Please. {compiled.inner.signature.instructions}"
        assert (
            predict_word_and_number(
                make_gepa_optimizer(edited_instruction).compile(compiled, trainset=fakes.make_word_examples(10, seed=1))
            )[0]
            == "desserts"
        )


def test_gepa_edit_of_a_router_applies_to_every_route():
    with dspy.context(lm=fakes.make_lm(solve_if_prompted_with_please)):
        routed = WrapperProgram(make_two_route_router())
        gepa_program = make_gepa_optimizer("Please.").compile(routed, trainset=fakes.make_mixed_examples(5, seed=1))
        assert [routed(text=text).answer for text in ("stressed", "91")] == ["unsure", "unsure"]
        assert [gepa_program(text=text).answer for text in ("stressed", "91")] == ["desserts", "182"]


@pytest.mark.parametrize("program_factory", [fakes.make_program, WrapperProgram])
def test_compile_after_gepa_extends_its_instruction(make_optimizer, program_factory):
    def script(prompt):  # words before "g" need only "Please"; other inputs need the verb
        text = fakes.parse_field(prompt, "text")
        return fakes.solve_task(f"reverse {prompt}" if "Please" in prompt and text < "g" and text.isalpha() else prompt)

    with dspy.context(lm=fakes.make_lm(script)):
        gepa_program = make_gepa_optimizer("Please.").compile(
            program_factory(), trainset=[e for e in fakes.make_word_examples(seed=1) if e.text < "g"]
        )
        compiled = make_optimizer().compile(gepa_program, trainset=fakes.make_word_examples(30))
        assert predict_word_and_number(compiled)[0] == "desserts"
    assert compiled.predictors()[0].signature.instructions.startswith("Please.\n\n")


def test_predictor_traced_by_another_optimizer_can_be_routed():
    from dspy.teleprompt.bootstrap_trace import bootstrap_trace_data

    student = fakes.make_program()
    bootstrap_trace_data(student, fakes.make_word_examples(2), score_answer)  # sets `forward` on the instance
    assert predict_word_and_number(make_two_route_router(student)) == ["desserts", "42"]


def test_optimizer_inside_better_together_improves_the_program(make_optimizer, lm):
    student = WrapperProgram()
    student.set_lm(lm)
    combined_optimizer = dspy.BetterTogether(
        score_answer, instruct=make_optimizer(score_answer), shots=make_bootstrap_optimizer()
    )
    compiled = combined_optimizer.compile(
        student,
        trainset=fakes.make_word_examples(30),
        valset=fakes.make_word_examples(10, 1),
        strategy="instruct -> shots",
    )
    assert not compiled.flag_compilation_error_occurred
    assert predict_word_and_number(compiled)[0] == "desserts"
    assert [entry["score"] for entry in compiled.candidate_programs] == [100, 100, 0]


def test_recompile_of_a_perfect_program_changes_nothing(make_optimizer):
    first = make_optimizer().compile(WrapperProgram(), trainset=fakes.make_word_examples(30))
    second = make_optimizer(seed=1).compile(first, trainset=fakes.make_word_examples(seed=1))
    assert (first.l2i_report.improved, second.l2i_report.improved, second.l2i_report.score) == (True, False, 1)
    assert second.dump_state() == first.dump_state()


def test_recompile_of_a_perfect_router_keeps_its_score(make_optimizer):
    first = fakes.make_adain().compile(WrapperProgram(), trainset=fakes.make_mixed_examples())
    second = make_optimizer(seed=1).compile(first, trainset=fakes.make_mixed_examples(seed=1))
    assert (second.l2i_report.baseline_score, second.l2i_report.improved) == (1, False)
    assert predict_word_and_number(second) == ["desserts", "42"]


def test_recompile_with_an_unhelpful_writer_routes_the_inherited_instructions():
    stale = make_two_route_router(mode="single")
    unhelpful_writer = fakes.make_lm(lambda prompt: "Answer with great care.", "fake/writer")
    compiled = fakes.make_adain(prompt_model=unhelpful_writer).compile(stale, trainset=fakes.make_mixed_examples())
    assert predict_word_and_number(compiled) == ["desserts", "42"]
    assert {candidate.origin for candidate in compiled.l2i_report.candidates if candidate.chosen} == {"inherited"}


class RecordingCallback(BaseCallback):
    def __init__(self):
        self.events = []

    def on_compile_start(self, call_id, instance, inputs):
        self.events.append("compile")

    def on_compile_end(self, call_id, outputs, exception=None):
        self.result = outputs

    def on_module_start(self, call_id, instance, inputs):
        self.events.append("module")

    def on_lm_end(self, call_id, outputs, exception=None):
        self.events.append("lm")


def test_callbacks_receive_the_compile_and_every_call(make_optimizer):
    global_callback, module_callback = RecordingCallback(), RecordingCallback()
    with dspy.context(callbacks=[global_callback]):
        compiled = make_optimizer().compile(
            dspy.Predict("text -> answer", callbacks=[module_callback]), trainset=fakes.make_mixed_examples()
        )
    counts, report = Counter(global_callback.events), compiled.l2i_report
    assert (counts["compile"], global_callback.result) == (1, compiled)
    assert counts["lm"] >= report.calls
    assert counts["module"] >= report.spend["fake/task"].calls <= len(module_callback.events)
    assert compiled.callbacks == [module_callback]
