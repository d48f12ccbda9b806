"""Compiling programs with different module structures."""

import asyncio
import threading
from typing import ClassVar

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget, InstructionRouter
from dspy_l2i.errors import SetupError
from tests.support import fakes
from tests.support.programs import WrapperProgram, compute_answer, get_instructions, look_up, solve_agent_step

pytestmark = pytest.mark.usefixtures("lm")


class BranchingProgram(dspy.Module):
    def __init__(self):
        self.for_words, self.for_numbers, self.for_nothing = (
            fakes.make_program(),
            fakes.make_program(),
            fakes.make_program(),
        )

    def forward(self, text):
        return (self.for_nothing if not text else self.for_numbers if text.isdigit() else self.for_words)(text=text)


def test_chain_of_thought_is_tuned_and_keeps_its_type_and_reasoning(make_optimizer):
    lm = fakes.make_lm(lambda prompt: fakes.format_xml(plan="Think.", answer=compute_answer(prompt)))
    with dspy.context(lm=lm):
        compiled = make_optimizer().compile(
            dspy.ChainOfThought("text -> answer"), trainset=fakes.make_word_examples(30)
        )
        prediction = compiled(text="stressed")
    assert (type(compiled), str(prediction.reasoning), prediction.answer) == (dspy.ChainOfThought, "Think.", "desserts")


def test_agent_is_tuned_and_keeps_its_tool_protocol(make_optimizer):
    student = dspy.ReAct(dspy.Signature("text -> answer", "Look it up first."), tools=[look_up], max_iters=3)
    with dspy.context(lm=fakes.make_lm(solve_agent_step)):
        compiled = make_optimizer().compile(student, trainset=fakes.make_word_examples(16))
        assert compiled(text="stressed").answer == "desserts"
    user_instruction, protocol = student.react.signature.instructions.split("\n", 1)
    assert compiled.react.signature.instructions.startswith(user_instruction)
    assert compiled.react.signature.instructions.endswith(protocol)


def test_agent_is_routed_once_per_call():
    embedded = []

    def record_and_embed(texts):
        embedded.extend(texts)
        return fakes.embed_texts(texts)

    with dspy.context(lm=(lm := fakes.make_lm(solve_agent_step))):
        optimizer = fakes.make_adain(
            embedder=record_and_embed, config=AdaInConfig(rounds=1, groups=4, self_correction="off")
        )
        compiled = optimizer.compile(dspy.ReAct("text -> answer", [look_up]), trainset=fakes.make_mixed_examples(16))
        embedded.clear(), lm.engine.prompts.clear()
        first = compiled(text="4021")
        second = compiled(text="stressed", history=first.history)
    assert (first.answer, second.answer) == ("8042", "desserts")
    assert embedded == ["4021", "stressed"]
    assert ["double" in prompt for prompt in lm.engine.prompts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("make_container", "name"),
    [
        (lambda step: [step], "steps[0].inner"),
        (lambda step: (step,), "steps[0].inner"),
        (lambda step: {0: step}, "steps['0'].inner"),
    ],
)
def test_predictor_in_a_list_tuple_or_dict_is_tuned(make_optimizer, make_container, name):
    class ContainerProgram(dspy.Module):
        def __init__(self):
            self.steps, self.lock = make_container(WrapperProgram()), threading.Lock()

        def forward(self, text):
            return self.steps[0](text=text)

    student = ContainerProgram()
    compiled = make_optimizer().compile(student, trainset=fakes.make_word_examples(30))
    assert "reverse" in get_instructions(compiled)[name]
    assert compiled(text="stressed").answer == "desserts"
    assert get_instructions(student) == {name: fakes.DEFAULT_INSTRUCTION}


def test_shared_predictor_remains_shared_after_compile(make_optimizer):
    student = BranchingProgram()
    student.for_numbers = student.for_nothing = student.for_words
    compiled = make_optimizer().compile(student, trainset=fakes.make_mixed_examples())
    assert compiled.l2i_report.improved
    assert compiled.for_words is compiled.for_numbers is compiled.for_nothing is not student.for_words


def test_rare_branch_is_tuned_and_an_unreached_branch_is_reported_unchanged(make_optimizer):
    compiled = make_optimizer(candidates={"for_numbers": ["Just double it."]}, budget=Budget(calls=900)).compile(
        BranchingProgram(), trainset=fakes.make_word_examples(160) + fakes.make_number_examples(40)
    )
    assert [compiled(text=text).answer for text in ("stressed", "21")] == ["desserts", "42"]
    assert compiled.for_nothing.signature.instructions == fakes.DEFAULT_INSTRUCTION
    assert "for_nothing" in str(compiled.l2i_report)
    assert "not tuned" in compiled.l2i_report.predictors[-1].note


def test_writer_for_a_branch_receives_only_the_examples_of_that_branch():
    optimizer = fakes.make_adain(predictors=["for_numbers"], budget=Budget(calls=900))
    compiled = optimizer.compile(
        BranchingProgram(), trainset=fakes.make_word_examples(160) + fakes.make_number_examples(40)
    )
    prompt_lines = [line for prompt in optimizer.prompt_model.engine.prompts for line in prompt.splitlines()]
    assert {line.removeprefix("Input: ").isdigit() for line in prompt_lines if line.startswith("Input: ")} == {True}
    assert "double" in compiled.for_numbers.signature.instructions


@pytest.mark.parametrize("exclusion", ["frozen", "named"])
def test_frozen_or_unlisted_predictor_is_not_tuned(make_optimizer, exclusion):
    student = BranchingProgram()
    student.for_words, student.for_numbers = WrapperProgram(), WrapperProgram()
    student.for_numbers._compiled = exclusion == "frozen"
    optimizer = make_optimizer(predictors=["for_words"] if exclusion == "named" else None)
    compiled = optimizer.compile(student, trainset=fakes.make_mixed_examples())
    assert [compiled(text=text).answer for text in ("stressed", "21")] == ["desserts", "unsure"]
    assert compiled.for_numbers.inner.signature.instructions == fakes.DEFAULT_INSTRUCTION
    assert compiled.for_numbers._compiled == (exclusion == "frozen")


def test_unknown_predictor_name_raises_with_the_valid_names(make_optimizer, lm):
    with pytest.raises(SetupError, match="for_numbers"):
        make_optimizer(predictors=["for_num"]).compile(BranchingProgram(), trainset=fakes.make_mixed_examples())
    assert not lm.engine.prompts


def test_predictor_inside_best_of_n_is_tuned(make_optimizer):
    student = dspy.BestOfN(
        fakes.make_program(), 2, lambda inputs, prediction: prediction.answer != "unsure", threshold=1
    )
    assert (
        make_optimizer().compile(student, trainset=fakes.make_word_examples(30))(text="stressed").answer == "desserts"
    )


def test_predict_subclass_and_refined_predictor_are_tuned_without_a_router():
    class CountingPredict(dspy.Predict):
        calls: ClassVar = []

        def forward(self, **inputs):
            self.calls.append(inputs)
            return super().forward(**inputs)

    compiled = fakes.make_adain().compile(CountingPredict("text -> answer"), trainset=fakes.make_mixed_examples())
    assert (type(compiled), compiled.l2i_report.improved) == (CountingPredict, True)

    def compute_reward(inputs, prediction):
        return 1.0

    refined = fakes.make_adain().compile(
        dspy.Refine(fakes.make_program(), 2, compute_reward, threshold=1), trainset=fakes.make_mixed_examples()
    )
    assert (type(refined.module), refined.l2i_report.improved) == (dspy.Predict, True)


def test_compile_preserves_user_instruction_fields_demos_lm_and_config(make_optimizer):
    labels = "\n".join(f"- label_{index}: anything of kind {{{index}}}" for index in range(12))

    class Task(dspy.Signature):
        text: str = dspy.InputField(desc="what the customer typed")
        answer: str = dspy.OutputField(desc="no more than a word")

    student = dspy.Predict(Task.with_instructions(f"Never guess.\n\n{labels}"), max_tokens=77)
    student.demos, student.lm = [dspy.Example(text="ab", answer="ba")], fakes.make_lm(fakes.solve_task, "fake/own")
    compiled = make_optimizer().compile(student, trainset=fakes.make_mixed_examples())
    assert compiled.l2i_report.improved
    assert (compiled.lm, compiled.demos, compiled.config) == (student.lm, student.demos, {"max_tokens": 77})
    compiled(text="stressed")
    expected_texts = [
        "Never guess.",
        *labels.splitlines(),
        "what the customer typed",
        "no more than a word",
        "<answer>\nba\n",
    ]
    assert all(text in student.lm.engine.prompts[-1] for text in expected_texts)
    assert compiled.signature.instructions.startswith(student.signature.instructions)
    assert not dspy.settings.lm.engine.prompts


def test_rewrite_replaces_a_misleading_instruction(make_optimizer):
    student, seed_candidates = dspy.Predict(dspy.Signature("text -> answer", "Always double it.")), ["Just reverse it."]
    assert (
        not make_optimizer(candidates=seed_candidates)
        .compile(student, trainset=fakes.make_word_examples(20))
        .l2i_report.improved
    )
    compiled = make_optimizer(candidates=seed_candidates, rewrite=True).compile(
        student, trainset=fakes.make_word_examples(30)
    )
    assert compiled(text="stressed").answer == "desserts"
    assert "Always" not in compiled.signature.instructions


def test_router_compiled_with_rewrite_applies_a_later_instruction_edit():
    student = dspy.Predict(dspy.Signature("text -> answer", "Always double it."))
    compiled = fakes.make_adain(rewrite=True).compile(student, trainset=fakes.make_mixed_examples())
    assert isinstance(compiled, InstructionRouter)
    assert [compiled(text=text).answer for text in ("stressed", "21")] == ["desserts", "42"]
    compiled.signature = compiled.signature.with_instructions("Be brief.")
    assert all(instruction.startswith("Be brief.") for instruction in compiled.instructions)


def test_compile_inside_a_running_event_loop_tunes_an_async_program(make_optimizer):
    class AsyncOnly(dspy.Module):
        def __init__(self):
            self.step = fakes.make_program()

        async def aforward(self, text):
            return await self.step.acall(text=text)

    async def compile_and_call():
        compiled = make_optimizer().compile(AsyncOnly(), trainset=fakes.make_word_examples(30))
        return await compiled.acall(text="stressed")

    assert asyncio.run(compile_and_call()).answer == "desserts"
