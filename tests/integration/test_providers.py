"""Compiling through each provider's wire format."""

import re

import dspy
import pytest

from dspy_l2i import AdaInConfig
from tests.support import fakes
from tests.support.runs import ENGINES, each_engine, single_optimizer
from tests.support.server import WIRE_FORMATS

SAMPLING_PARAMETER_PATTERN = re.compile(
    r"temperature|^top|seed|stop|^n$|tokens|logprobs|predict|penalty", re.IGNORECASE
)


def get_sent_settings(server):
    """Return the distinct sets of sampling parameters in the requests."""
    bodies = [body | body.get("generationConfig", {}) | body.get("options", {}) for _, body in server.requests]
    return {
        tuple((name, str(value)) for name, value in sorted(body.items()) if SAMPLING_PARAMETER_PATTERN.search(name))
        for body in bodies
    }


@each_engine
@pytest.mark.parametrize("wire", WIRE_FORMATS)
def test_each_wire_format_compiles_and_receives_only_user_settings(compile_program, server, engine, wire):
    lm = server.make_lm(engine, wire)
    lm("Hello")
    user_settings, initial_tokens = get_sent_settings(server), sum(server.tokens)
    compiled = compile_program(lm, calls=60)
    report = compiled.l2i_report
    assert report.improved
    assert (report.calls, report.tokens) == (len(server.requests) - 1, sum(server.tokens) - initial_tokens)
    assert (report.usd is None) == (wire == "ollama")
    assert get_sent_settings(server) == user_settings
    assert compiled(text="stressed", lm=lm).answer == "desserts"


@single_optimizer
@pytest.mark.parametrize(  # LiteLLM rejects an Anthropic or Gemini response without usage
    ("engine", "wire"), [*(("lm15", wire) for wire in WIRE_FORMATS), ("litellm", "chat"), ("litellm", "ollama")]
)
def test_tokens_without_provider_usage_are_estimated_and_reported_as_approximate(compile_program, server, engine, wire):
    server.usage = False
    report = compile_program(server.make_lm(engine, wire), calls=60).l2i_report
    assert report.improved
    assert report.tokens == pytest.approx(sum(server.tokens), rel=0.4)
    assert report.usd != 0
    if (engine, wire) != ("litellm", "ollama"):  # for Ollama, LiteLLM reports its own estimate as usage
        assert f"about {report.tokens:,} tokens" in str(report)


def test_user_sampling_settings_reach_every_call_and_the_lm_is_unchanged(compile_program, server):
    lm = server.make_lm(temperature=0.3, max_tokens=77)
    before = dict(lm.kwargs), lm.num_retries
    compile_program(lm, calls=60)
    assert get_sent_settings(server) == {(("max_completion_tokens", "77"), ("temperature", "0.3"))}
    assert (lm.kwargs, lm.num_retries) == before


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("wire", "options"), [("chat", {"logprobs": True, "top_logprobs": 5}), ("anthropic", {})])
def test_voting_on_a_backend_without_logprobs_answers_correctly(server, engine, wire, options):
    optimizer = fakes.make_adain(
        config=AdaInConfig(mode="voted", groups=4, rounds=1, validation=10, self_correction="off"),
        candidates=["Just reverse it.", "Just double it."],  # the four random groups may all be of one cluster
    )
    with dspy.context(lm=server.make_lm(engine, wire, **options)):
        compiled = optimizer.compile(
            fakes.make_program(), trainset=fakes.make_word_examples(20) + fakes.make_number_examples(20)
        )
        assert compiled.routes.mode == "voted"
        assert (compiled(text="stressed").answer, compiled(text="21").answer) == ("desserts", "42")
