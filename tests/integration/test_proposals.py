"""Handling of unusable, refused and long writer replies during a compile."""

import zlib

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget
from dspy_l2i.errors import ProposalError
from tests.support import fakes
from tests.support.replies import UNUSABLE_REPLIES


def write_unusable_reply(prompt):
    reply = UNUSABLE_REPLIES[zlib.crc32(prompt.encode()) % len(UNUSABLE_REPLIES)][0]
    return reply.text, "stop" if reply.is_complete else "length"


def test_unusable_replies_are_counted_and_never_evaluated(lm):
    optimizer = fakes.make_adain_with_writer(
        lambda prompt: (
            write_unusable_reply(prompt) if zlib.adler32(prompt.encode()) % 10 < 3 else fakes.write_instruction(prompt)
        )
    )
    report = optimizer.compile(
        fakes.make_program(), trainset=fakes.make_word_examples() + fakes.make_number_examples()
    ).l2i_report
    assert report.improved
    assert report.dropped.keys() - {"duplicate"}
    assert not any(
        word in prompt for prompt in lm.engine.prompts for word in ("plural", "sorry", "following", "and the")
    )


def test_writer_with_only_unusable_replies_raises_early(lm):
    with pytest.raises(ProposalError, match=r"no usable instruction.*cut off.*max_tokens") as caught:
        fakes.make_adain_with_writer(write_unusable_reply, budget=Budget(calls=5000)).compile(
            fakes.make_program(), trainset=fakes.make_word_examples()
        )
    assert len(lm.engine.prompts) <= 16  # baseline rollouts only: tracing and the first rung
    assert caught.value.best_program.signature.instructions == fakes.make_program().signature.instructions


def test_vetoed_seed_candidate_does_not_mask_an_unusable_writer(lm):
    optimizer = fakes.make_adain_with_writer(
        write_unusable_reply, candidates=["Guess."], review=lambda name, text: False
    )
    with pytest.raises(ProposalError, match="no usable instruction") as caught:
        optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert "vetoed" not in str(caught.value)


def test_duplicate_seed_candidate_does_not_mask_an_unusable_writer(lm):
    optimizer = fakes.make_adain_with_writer(write_unusable_reply, candidates=["Guess.", "guess."])
    assert "no usable instruction" in str(
        optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples()).l2i_report
    )


def test_long_instruction_from_a_hosted_writer_is_kept_and_no_token_limit_is_sent(lm):
    long_instruction = "Always reverse the text. " + " ".join(
        f"Rule {n}: mind case number {n * 7}." for n in range(150)
    )
    optimizer = fakes.make_adain_with_writer(lambda prompt: long_instruction, config=AdaInConfig(self_correction="off"))
    compiled = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert fakes.get_instruction(compiled) == long_instruction
    assert all(entry["request"].config == dspy.lm15.Config() for entry in optimizer.prompt_model.history)


def test_writer_refusals_raise_only_if_every_request_is_refused(lm):
    def make_refusing_optimizer(banned):
        def script(prompt):
            if banned in prompt:
                raise dspy.lm15.InvalidRequestError("content policy")
            return fakes.write_instruction(prompt)

        return fakes.make_adain_with_writer(script)

    examples = fakes.make_word_examples(30)
    reports = [
        make_refusing_optimizer(e.text).compile(fakes.make_program(), trainset=examples).l2i_report
        for e in examples[:6]
    ]
    assert all(report.improved for report in reports)
    assert any("refused by the provider" in report.dropped for report in reports)
    with pytest.raises(dspy.LMInvalidRequestError, match="content policy"):
        make_refusing_optimizer("").compile(fakes.make_program(), trainset=examples)


def test_review_that_returns_none_vetoes_nothing(lm):
    assert (
        fakes.make_adain(review=lambda name, text: None)
        .compile(fakes.make_program(), trainset=fakes.make_word_examples())
        .l2i_report.improved
    )
