"""AIO on a stated task, where the engineer writes one rule per decode."""

import re

import dspy
import pytest
import torch

from dspy_l2i import AIOConfig, AIOOptimizer, Budget, InstructionEngineer
from dspy_l2i.local.decoder import GenerationRequest
from tests.integration.test_aio import parse_grade
from tests.support import fakes
from tests.support import rule_worlds as worlds


class ScriptedEngineer(InstructionEngineer):
    """Has the tiny model's weights, and continues each prompt as a writer of the triage task would."""

    def generate(self, prompts, biases, max_tokens=None):
        self.decoded_count = getattr(self, "decoded_count", 0) + len(prompts)
        return [
            GenerationRequest([], 0, text=continue_prompt(prompt), finish_reason="stop")
            for prompt, _ in zip(prompts, biases, strict=True)
        ]


def continue_prompt(prompt):
    if label := re.search(r'The output is "(\w+)"', prompt.heading):
        return f" ticket is on the subject of {label[1]}"
    return f" is an exception: {worlds.write_triage_rule(prompt.question)}"


def compile_triage(engineer, **options):
    optimizer = AIOOptimizer(engineer=engineer, **{"budget": Budget(calls=400), "num_threads": 1} | options)
    with dspy.context(lm=fakes.make_lm(worlds.triage_ticket)):
        compiled = optimizer.compile(dspy.Predict(worlds.Triage), trainset=worlds.make_tickets())
        return compiled, worlds.compute_accuracy(compiled, worlds.make_tickets(60, seed=99))


@pytest.mark.parametrize("gradient", ["text", "frozen"])
def test_engineer_writes_rules_from_labels_and_errors_into_a_plain_program(tiny_model, gradient):
    engineer = ScriptedEngineer(tiny_model)
    fingerprint = engineer.compute_fingerprint()
    compiled, accuracy = compile_triage(engineer, config=AIOConfig(gradient=gradient))
    assert (type(compiled), accuracy) == (dspy.Predict, 1)
    assert {"labels", "edited"} <= {candidate.origin for candidate in compiled.l2i_report.candidates}
    assert (engineer.compute_fingerprint() == fingerprint) == (gradient == "frozen")


def test_resumed_run_repeats_no_decode(tiny_model, tmp_path):
    engineers = [ScriptedEngineer(tiny_model) for _ in range(2)]
    programs = [compile_triage(each, run_dir=tmp_path, budget=Budget(calls=200))[0] for each in engineers]
    assert programs[0].signature.instructions == programs[1].signature.instructions != worlds.Triage.instructions
    assert [hasattr(each, "decoded_count") for each in engineers] == [True, False]


@pytest.mark.parametrize("effect", [0.3, -0.3])
def test_rule_becomes_more_likely_if_it_helps_and_less_if_it_hurts(tiny_model, effect):
    engineer = InstructionEngineer(tiny_model)
    prompt = engineer.decoder.encode_chat([{"role": "user", "content": "Write a rule."}])

    def compute_logprob(text):
        with torch.no_grad():
            return engineer.decoder.compute_logprobs([(prompt, engineer.decoder.encode(text))])[0].sum().item()

    initial_logprob = compute_logprob(rule := "reverse words exactly")
    lm = fakes.make_lm(lambda each: fakes.format_xml(answer=0.6 + effect * (rule in each)))
    config = AIOConfig(rounds=1, epsilon=1e-9, learning_rate=2e-2)
    optimizer = AIOOptimizer(parse_grade, engineer=engineer, config=config, budget=Budget(calls=100))
    with dspy.context(lm=lm):
        optimizer.compile(
            dspy.Predict(dspy.Signature("text -> answer", "Solve it.")), trainset=fakes.make_word_examples()
        )
    assert (compute_logprob(rule) - initial_logprob) * effect > 0


def test_demos_hold_no_column_that_is_no_field(tiny_model):
    rows = [{"text": each.text, "label": each.answer, "customer": "account-1"} for each in worlds.make_tickets(60)]
    optimizer = AIOOptimizer(
        lambda example, prediction: example.customer and example.label == prediction.answer,
        engineer=ScriptedEngineer(tiny_model),
        config=AIOConfig(demos=2, gradient="frozen"),
        budget=Budget(calls=60),
    )
    with dspy.context(lm=fakes.make_lm(worlds.triage_ticket)):
        [record] = optimizer.compile(dspy.Predict(worlds.Triage), trainset=rows).l2i_report.predictors
    assert record.added_demos == 0
