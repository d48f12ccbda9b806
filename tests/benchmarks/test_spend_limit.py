"""The benchmark's dollar cap, against a mock provider that records what it would bill."""

import dspy
import pytest

from benchmarks import internals
from benchmarks.quality.__main__ import main
from benchmarks.quality.models import create_hosted_lm
from benchmarks.quality.results import load_results
from benchmarks.quality.spend_limit import SpendLimit, SpendLimitReached
from tests.support import fakes
from tests.support.server import API_KEY, DISCONNECT, INVALID_KEY, RATE_LIMIT, MockServer

MODEL = "anthropic/claude-haiku-4-5"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)
    with MockServer(lambda prompt: fakes.format_xml(output="unsure", new_instruction=f"Read {len(prompt)}.")) as server:
        yield server


def compute_billed_usd(server):
    return sum(price * count for price, count in zip(internals.get_price(MODEL), server.tokens, strict=True))


@pytest.mark.parametrize("method", ["adain", "gepa", "best-of-n"])
def test_command_stops_below_the_cap_and_saves_only_finished_experiments(server, tmp_path, capsys, method):
    if method == "gepa":
        pytest.importorskip("gepa", reason="gepa has no release for Python 3.15")
    flags = ["--lm", MODEL, "--writer", MODEL, "--api-base", server.url, "--max-tokens", "200", "--usd", "0.006"]
    flags += ["--tasks", "last_word", "--test", "4", "--methods", "start", method, "--out", str(tmp_path / "a.jsonl")]
    with pytest.raises(SpendLimitReached, match=r"could exceed --usd 0\.006"):
        main(flags)
    assert 0.001 < compute_billed_usd(server) <= 0.006
    assert [(each["method"], each["precision"]) for each in load_results(tmp_path / "a.jsonl")] == [("start", "hosted")]
    assert "| start |" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "is_charged"), [(RATE_LIMIT, False), (INVALID_KEY, False), (DISCONNECT, True)])
def test_failed_call_is_charged_unless_it_was_rejected(server, fault, is_charged):
    server.fault = lambda request_number, prompt: fault
    lm = create_hosted_lm(MODEL, server.url, 200, spend_limit := SpendLimit(1)).copy(num_retries=0, cache=False)
    with pytest.raises(dspy.LMError):
        lm("text")
    assert (spend_limit.spent_usd > 0) is is_charged
