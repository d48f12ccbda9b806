"""Inputs on which a provider always fails, servers that share a model name, and damaged run directories."""

import sqlite3
from contextlib import closing

import dspy
import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import RunFolderError
from dspy_l2i.search.splitting import split_examples
from tests.support import fakes
from tests.support import server as faults
from tests.support.runs import get_deterministic_result
from tests.support.server import MockServer

pytestmark = pytest.mark.usefixtures("short_retry_delays")
EXAMPLES = fakes.make_word_examples()
SEARCH_TEXTS = [each.example.text for each in split_examples(EXAMPLES, [], 0).search]
FAULTS = {
    "500": faults.SERVER_ERROR,
    "429": faults.RATE_LIMIT,
    "403": faults.Fault(403, "forbidden"),
    "451": faults.Fault(451, "unavailable"),
    "long retry-after": faults.Fault(429, "rate_limit_exceeded", retry_after=150),
    "timeout": faults.TIMEOUT,
    "404": faults.MODEL_NOT_FOUND,
    "disconnect": faults.DISCONNECT,
}


def compile_report(lm, **options):
    with dspy.context(lm=lm):
        optimizer = fakes.make_adain(**{"budget": Budget(calls=150)} | options)
        return optimizer.compile(fakes.make_program(), trainset=EXAMPLES)


@pytest.mark.parametrize(("name", "index"), [*((name, 5) for name in FAULTS), *((name, 0) for name in [*FAULTS][:6])])
def test_input_that_always_fails_is_listed_and_the_run_finishes(server, name, index):
    server.fault = lambda number, prompt: FAULTS[name] if SEARCH_TEXTS[index] in prompt else None
    report = compile_report(server.make_lm(timeout=0.5 if name == "timeout" else 30)).l2i_report
    spend = report.spend["openai/gpt-4o-mini"]
    assert report.improved
    assert [failure["input"] for failure in report.failures] == [SEARCH_TEXTS[index]]
    assert spend.calls == len(server.answered)
    assert (spend.timed_out_attempts > 0) == ("timed out, and may be billed" in str(report)) == (name == "timeout")


@pytest.mark.parametrize("thread_count", [1, 8])
def test_outage_that_ends_fails_no_example(server, thread_count):
    expected = get_deterministic_result(compile_report(server.make_lm()))
    start = len(server.requests) + 20
    server.fault = lambda number, prompt: faults.OVERLOADED if start < number < start + 40 else None
    report = compile_report(server.make_lm(), num_threads=thread_count).l2i_report
    assert not report.failures
    assert repr(report.score) in expected[0]


def test_frequent_random_errors_fail_no_example(server):
    server.fault = lambda number, prompt: faults.RATE_LIMIT if fakes.is_sampled(f"{number} request", 0.5) else None
    assert not compile_report(server.make_lm()).l2i_report.failures


def test_blocked_reply_is_charged_once_and_replayed(tmp_path):
    def reply(prompt):
        if SEARCH_TEXTS[3] in prompt:
            raise dspy.lm15.InvalidRequestError("Candidate blocked", provider_code="RECITATION")
        return fakes.solve_task(prompt)

    first = compile_report(lm := fakes.make_lm(reply), run_dir=tmp_path).l2i_report
    assert first.spend["fake/task"].calls == len(lm.engine.prompts)
    second = compile_report(fakes.make_lm(reply), run_dir=tmp_path).l2i_report
    assert (second.calls, second.cached_calls, len(second.failures)) == (0, first.calls, 1)


@pytest.mark.parametrize("engine", ["lm15", "litellm"])
def test_second_server_with_the_same_model_name_gets_no_cached_reply(server, engine):
    assert compile_report(server.make_lm(engine, cache=True)).l2i_report.improved
    with MockServer(lambda prompt: "<answer>no</answer>") as other:
        assert not compile_report(other.make_lm(engine, cache=True)).l2i_report.improved


def test_estimate_allows_for_reasoning_tokens(server):
    def estimate_tokens(**settings):
        with dspy.context(lm=server.make_lm(**settings)):
            return fakes.make_adain().estimate(fakes.make_program(), trainset=EXAMPLES).tokens

    plain, default = estimate_tokens(), estimate_tokens(model="openai/gpt-5-mini")
    assert 3 * plain < default < estimate_tokens(model="openai/gpt-5-mini", reasoning_effort="high")
    assert not server.requests


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET value = '{' WHERE key = 'run'",
        "UPDATE entries SET value = '[]' WHERE key = 'run'",
        "UPDATE entries SET value = json_remove(value, '$.LM') WHERE key = 'run'",
        "DELETE FROM entries WHERE key = 'run'",
        "UPDATE entries SET value = 'text' WHERE key LIKE '%.1'",
        "UPDATE entries SET value = json_remove(value, '$.bill') WHERE key LIKE '%.1'",
        "UPDATE entries SET value = json_set(value, '$.bill.sent', 'many') WHERE key LIKE '%.1'",
        "UPDATE entries SET value = json_set(value, '$.responses', json('[]')) WHERE key LIKE '%.1'",
        "UPDATE entries SET value = '\"text\"' WHERE key != 'run' AND key NOT LIKE '%.%'",
    ],
)
def test_damaged_run_directory_raises_our_error(tmp_path, statement):
    compile_report(fakes.make_lm(fakes.solve_task), run_dir=tmp_path)
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as connection, connection:
        assert connection.execute(statement).rowcount
    with pytest.raises(RunFolderError, match="is damaged"):
        compile_report(lm := fakes.make_lm(fakes.solve_task), run_dir=tmp_path)
    assert not lm.engine.prompts
