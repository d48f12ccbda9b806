"""AdaIn's components and configuration in a complete compile."""

import itertools
import re
import zlib
from dataclasses import replace

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInConfig, Budget, InstructionRouter, LocalLM
from tests.support import fakes
from tests.support.routers import parse_voter_index

pytestmark = pytest.mark.usefixtures("lm")


def collect_writer_prompts(config, metric=None):
    optimizer = fakes.make_adain(metric, config=replace(config, by_kind=False))
    optimizer.compile(fakes.make_program(), trainset=fakes.make_mixed_examples(60))
    return optimizer.prompt_model.engine.prompts


def score_with_feedback(example, prediction):
    correct_count = example.answer == prediction.answer
    return dspy.Prediction(score=float(correct_count), feedback="" if correct_count else "That was no answer at all.")


@pytest.mark.parametrize(
    ("option", "marker"),
    [
        ("analysis", "Notes:"),
        ("guidance", "(score "),
        ("guidance", "no answer at all"),
        ("self_correction", "verbs and"),
    ],
)
def test_disabled_component_is_absent_from_writer_prompts(option, marker):
    enabled_config = AdaInConfig()
    assert any(marker in prompt for prompt in collect_writer_prompts(enabled_config, score_with_feedback))
    disabled_config = replace(enabled_config, **{option: "off" if option == "self_correction" else False})
    assert not any(marker in prompt for prompt in collect_writer_prompts(disabled_config, score_with_feedback))


@pytest.mark.parametrize("rule", ["both", "embedding", "solvers", "random"])
def test_groups_are_homogeneous_unless_grouping_is_random(rule):
    groups = [
        re.findall(r"^Input: (.)", p, re.MULTILINE)
        for p in collect_writer_prompts(AdaInConfig(grouping=rule, analysis=False))
    ]
    is_homogeneous = [len({char.isdigit() for char in group}) == 1 for group in groups if group]
    assert all(is_homogeneous) == (rule != "random")


@pytest.mark.parametrize("config", [AdaInConfig(), AdaInConfig(rounds=1), AdaInConfig(self_correction="all")])
def test_self_correction_scores_both_induced_and_corrected_candidates(config):
    def write_reply(prompt):
        return "Just reverse it, no more." if "simpler" in prompt else "Shout it backwards, twice."

    optimizer = fakes.make_adain(
        prompt_model=fakes.make_lm(write_reply, "fake/writer"), config=replace(config, by_kind=False)
    )
    compiled = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
    scores = {candidate.origin: candidate.score for candidate in compiled.l2i_report.candidates}
    assert scores == {"corrected": 1, "induced": 0, "baseline": 0}


def test_self_correction_takes_selected_instructions_first_and_each_once():
    def write_reply(prompt):
        return (
            "Shout it backwards, twice."
            if re.search(r"^Input: \d", prompt, re.MULTILINE)
            else fakes.write_instruction(prompt)
        )

    optimizer = fakes.make_adain(
        prompt_model=fakes.make_lm(write_reply, "fake/writer", cache=False), config=AdaInConfig(by_kind=False)
    )
    optimizer.compile(fakes.make_program(), trainset=fakes.make_mixed_examples(60))
    corrected = [prompt for prompt in optimizer.prompt_model.engine.prompts if "simpler" in prompt]
    assert corrected
    assert len(set(corrected)) == len(corrected)
    assert "Shout" not in corrected[0].splitlines()[0]


def test_paper_config_scores_every_candidate_equally_and_returns_a_voting_router():
    config = AdaInConfig.paper(validation=30)
    compiled = fakes.make_adain(config=config, budget=Budget(calls=2000)).compile(
        fakes.make_program(), trainset=fakes.make_mixed_examples(60)
    )
    assert isinstance(compiled, InstructionRouter)
    assert (compiled.routes.mode, len(compiled.instructions)) == ("voted", 7)
    assert {candidate.examples for candidate in compiled.l2i_report.candidates} == {30}


def test_adain_without_prompt_model_uses_the_task_lm_as_writer():
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_or_write))):
        report = (
            fakes.make_adain(prompt_model=None)
            .compile(fakes.make_program(), trainset=fakes.make_word_examples())
            .l2i_report
        )
    assert report.improved
    assert report.calls == len(lm.engine.prompts)


def test_local_writer_continues_the_prefill(tiny_model):
    compiled = fakes.make_adain(prompt_model=LocalLM(tiny_model)).compile(
        fakes.make_program(), trainset=fakes.make_word_examples()
    )
    assert re.fullmatch(
        r"(For each input,|The task is to|Each output is the) reverse \w+ \w+\.", fakes.get_instruction(compiled)
    )


def test_examples_over_the_writer_context_are_truncated_until_accepted():
    def write_reply(prompt):
        if len(prompt) > 2000:
            raise dspy.lm15.ContextLengthError("too long")
        return fakes.write_instruction(prompt)

    long_examples = [
        dspy.Example(text=e.text * 700, answer=e.answer * 700).with_inputs("text") for e in fakes.make_word_examples(30)
    ]
    assert (
        fakes.make_adain(prompt_model=fakes.make_lm(write_reply, "fake/writer"))
        .compile(fakes.make_program(), trainset=long_examples)
        .l2i_report.improved
    )


def test_equivalent_instructions_with_noisy_scores_rarely_yield_a_router():
    def solve_intermittently(prompt):
        return fakes.solve_task(prompt) if zlib.crc32(prompt.encode()) % 10 < 7 else "<answer>unsure</answer>"

    with dspy.context(lm=fakes.make_lm(solve_intermittently)):
        programs = [
            fakes.make_adain(seed=seed).compile(fakes.make_program(), trainset=fakes.make_word_examples(150))
            for seed in range(6)
        ]
    assert all(program.l2i_report.improved for program in programs)
    assert sum(isinstance(program, InstructionRouter) for program in programs) <= 1


def test_compiled_vote_outperforms_instructions_with_independent_errors():
    call_counter = itertools.count()

    def write_reply(prompt):
        return f"Answer as Voter {next(call_counter) % 7} would."

    def solve_as_voter(prompt):
        text = fakes.parse_field(prompt, "text")
        is_correct = (
            "Voter" in prompt and np.random.default_rng([parse_voter_index(prompt), *text.encode()]).random() < 0.6
        )
        return fakes.format_xml(answer=text[::-1] if is_correct else f"wrong {zlib.crc32(prompt.encode())}")

    config = AdaInConfig.paper(rounds=1, analysis=False, self_correction="off", validation=60)
    optimizer = fakes.make_adain(
        prompt_model=fakes.make_lm(write_reply, "fake/writer"), config=config, budget=Budget(calls=2000), num_threads=1
    )
    with dspy.context(lm=fakes.make_lm(solve_as_voter)):
        compiled = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples(110))
        unseen_accuracy = np.mean(
            [compiled(text=example.text).answer == example.answer for example in fakes.make_word_examples(seed=1)]
        )
    expected = compiled.l2i_report.predictors[0].routing.expected
    assert compiled.routes.mode == "voted"
    assert min(expected["voted"], unseen_accuracy) > expected["single"]
