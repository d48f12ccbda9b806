"""Provider faults, errors in user code and interrupts."""

import itertools
import os
import signal
import threading
import time
from unittest import mock

import dspy
import pytest

from dspy_l2i import Budget, InstructionEngineer
from dspy_l2i.errors import ProgramError, ProposalError
from tests.support import fakes
from tests.support import server as faults
from tests.support.programs import MultiCallProgram
from tests.support.runs import each_engine, get_deterministic_result, single_optimizer

pytestmark = pytest.mark.usefixtures("short_retry_delays")
OUTAGE_ERRORS = (dspy.LMServerError, dspy.LMTransportError)  # the engines raise different errors on a disconnect


class HookedProgram(dspy.Module):
    """Calls `hook(text, answer)` after each prediction."""

    def __init__(self, hook):
        self.solve, self.hook = fakes.make_program(), hook

    def forward(self, text):
        prediction = self.solve(text=text)
        self.hook(text, prediction.answer)
        return prediction


def get_first_input(server):
    """Return the input of the first request, which depends on the data split and the evaluation order."""
    _, body = server.requests[0]
    return fakes.parse_field(body["messages"][-1]["content"], "text")


def assert_has_best_program(error):
    assert "reverse" in error.best_program.signature.instructions
    report = error.best_program.l2i_report
    assert (report.stop_reason, report.improved) == ("interrupted", False)


@each_engine
def test_transient_faults_do_not_change_the_result(compile_program, server, engine):
    server.script = fakes.reply_unreliably
    expected = compile_program(server.make_lm())
    server.requests.clear()
    transient_faults = [faults.RATE_LIMIT, faults.SERVER_ERROR, faults.OVERLOADED, faults.DISCONNECT]
    server.fault = lambda request_number, prompt: (
        faults.TIMEOUT
        if request_number == 30
        else transient_faults[request_number // 4 % 4]
        if request_number % 4 == 1
        else None
    )
    compiled = compile_program(server.make_lm(engine, timeout=1))
    assert get_deterministic_result(compiled) == get_deterministic_result(expected)
    assert compiled.l2i_report.calls == expected.l2i_report.calls < 0.8 * len(server.requests)


@each_engine
def test_rate_limit_reduces_concurrency(compile_program, server, engine):
    server.script, server.delay = fakes.reply_unreliably, 0.02
    server.fault = lambda request_number, prompt: faults.RATE_LIMIT if server.in_flight > 4 else None
    report = compile_program(server.make_lm(engine), num_threads=32).l2i_report
    assert report.improved
    assert len(server.requests) - report.calls < report.calls / 2  # at 32 threads, most would be rejected


@each_engine
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (faults.INVALID_KEY, dspy.LMAuthError),
        (faults.QUOTA_EXCEEDED, dspy.LMBillingError),
        (faults.PAYMENT_REQUIRED, dspy.LMBillingError),
        (faults.MODEL_NOT_FOUND, (dspy.LMInvalidRequestError, dspy.LMUnsupportedModelError)),
        (faults.REFUSED, dspy.LMInvalidRequestError),
        (faults.SERVER_ERROR, dspy.LMServerError),
        (faults.RATE_LIMIT, dspy.LMRateLimitError),
        (faults.DISCONNECT, OUTAGE_ERRORS),
    ],
    ids=["key", "quota", "unpaid", "model", "refused", "500", "429", "disconnect"],
)
def test_persistent_fault_raises_its_error_type_with_the_best_program(
    compile_program, server, engine, fault, error, short_retry_delays
):
    short_retry_delays(timeout=0.1)
    server.fault = lambda request_number, prompt: fault if request_number > 45 else None
    with pytest.raises(error) as caught:
        compile_program(server.make_lm(engine))
    assert_has_best_program(caught.value)
    assert caught.value.best_program.l2i_report.calls == len(server.answered) == 45


@single_optimizer
def test_persistent_refusals_raise_even_if_a_later_request_succeeded(compile_program, server):
    calls = compile_program(server.make_lm()).l2i_report.calls
    server.requests.clear()
    server.fault = lambda request_number, prompt: (
        faults.REFUSED if request_number > calls - 4 and request_number != calls else None
    )
    with pytest.raises(dspy.LMInvalidRequestError) as caught:
        compile_program(server.make_lm(cache=True))
    assert_has_best_program(caught.value)


@single_optimizer
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_provider_that_always_refuses_some_inputs_does_not_stop_the_compile(compile_program, server, rate):
    def is_refused(prompt):
        return (
            "<text>" in prompt
            and get_first_input(server) not in prompt
            and fakes.is_sampled(fakes.parse_field(prompt, "text"), rate)
        )

    server.fault = lambda request_number, prompt: faults.REFUSED if is_refused(prompt) else None
    report = compile_program(server.make_lm(), data=fakes.make_word_examples(60), calls=200).l2i_report
    assert report.improved
    assert report.calls == len(server.answered)


@each_engine
@pytest.mark.parametrize(
    ("fault", "error", "request_counts"),
    [
        (faults.INVALID_KEY, dspy.LMAuthError, {"lm15": 1, "litellm": 1}),
        (faults.SERVER_ERROR, dspy.LMServerError, {"lm15": 12, "litellm": 12}),
        (faults.DISCONNECT, OUTAGE_ERRORS, {"lm15": 4, "litellm": 12}),  # LiteLLM reports it as a server error
    ],
    ids=["key", "500", "disconnect"],
)
def test_provider_that_never_answered_fails_after_few_requests(
    compile_program, server, engine, fault, error, request_counts
):
    """One input can cause a server error, so a second input also gets four attempts."""
    server.fault = lambda request_number, prompt: fault
    with pytest.raises(error):
        compile_program(server.make_lm(engine))
    assert len(server.requests) == request_counts[engine]


def test_invalid_writer_api_key_stops_the_compile_after_one_request(server):
    server.fault = lambda request_number, prompt: faults.INVALID_KEY
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)), pytest.raises(dspy.LMAuthError):
        fakes.make_adain(prompt_model=server.make_lm()).compile(
            fakes.make_program(), trainset=fakes.make_word_examples()
        )
    assert len(server.requests) == 1


@single_optimizer
def test_outage_caught_by_the_metric_still_raises(compile_program, server):
    def score_or_default(example, prediction):
        try:
            return bool(judge("Is it right?"))
        except Exception:
            return 0.0

    judge, server.fault = server.make_lm(), lambda request_number, prompt: faults.QUOTA_EXCEEDED
    with pytest.raises(dspy.LMBillingError):
        compile_program(fakes.make_lm(fakes.solve_or_write), metric=score_or_default)


@pytest.fixture
def default_sigint_handler():
    """Install the default SIGINT handler, because a shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@each_engine
@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_keeps_the_best_program_and_every_billed_response(compile_program, server, engine, tmp_path):
    server.fault = lambda request_number, prompt: os.kill(os.getpid(), signal.SIGINT) if request_number == 45 else None
    with pytest.raises(KeyboardInterrupt) as caught:
        compile_program(server.make_lm(engine), run_dir=tmp_path)
    assert_has_best_program(caught.value)
    resumed, billed_count = compile_program(server.make_lm(engine), run_dir=tmp_path), len(server.answered)
    expected = compile_program(server.make_lm())
    assert (get_deterministic_result(resumed), billed_count) == (
        get_deterministic_result(expected),
        expected.l2i_report.calls,
    )


@single_optimizer
def test_interrupt_during_thread_start_keeps_the_response_of_that_thread(compile_program, tmp_path):
    """The thread pool has not registered the starting thread, so its shutdown does not join it."""
    request_received, start = threading.Event(), threading.Thread.start
    lm = fakes.make_lm(lambda prompt: request_received.set() or time.sleep(0.2) or fakes.solve_or_write(prompt))

    def start_and_interrupt(thread):
        start(thread)
        if (tmp_path / "ledger.sqlite").exists() and thread.name.startswith("ThreadPool") and request_received.wait(30):
            raise KeyboardInterrupt

    with mock.patch.object(threading.Thread, "start", start_and_interrupt), pytest.raises(KeyboardInterrupt):
        compile_program(lm, run_dir=tmp_path)
    assert compile_program(fakes.make_lm(fakes.solve_or_write), run_dir=tmp_path).l2i_report.cached_calls == 1


@each_engine
@pytest.mark.parametrize("fault", [faults.CONTEXT_OVERFLOW, faults.UNCODED_CONTEXT_OVERFLOW], ids=["coded", "uncoded"])
def test_context_overflow_on_one_example_is_reported_as_a_failure(compile_program, server, engine, fault):
    server.fault = lambda request_number, prompt: fault if f"<text>\n{get_first_input(server)}" in prompt else None
    report = compile_program(server.make_lm(engine)).l2i_report
    assert report.improved
    assert [failure["input"] for failure in report.failures] == [get_first_input(server)]
    assert "context length" in report.failures[0]["error"]


@each_engine
def test_context_overflow_on_all_examples_raises(compile_program, server, engine):
    server.fault = lambda request_number, prompt: faults.CONTEXT_OVERFLOW
    with pytest.raises(dspy.ContextWindowExceededError):
        compile_program(server.make_lm(engine))
    assert len(server.requests) <= 8


@single_optimizer
@pytest.mark.parametrize("error_source", ["program", "metric"])
def test_user_code_errors_on_some_examples_are_reported_as_failures(compile_program, error_source):
    def hook(text, answer):
        return 1 / (not fakes.is_sampled(text, 0.15))

    def metric(example, prediction):
        return hook(example.text, "") and prediction.answer == example.answer

    options = {"program": HookedProgram(hook)} if error_source == "program" else {"metric": metric}
    report = compile_program(fakes.make_lm(fakes.solve_or_write), **options).l2i_report
    assert report.improved
    assert report.failures
    assert all(fakes.is_sampled(entry["input"], 0.15) and "ZeroDivision" in entry["error"] for entry in report.failures)


def test_user_code_errors_on_all_examples_raise_program_error_with_the_cause(compile_program):
    lm = fakes.make_lm(fakes.solve_or_write)
    with pytest.raises(ProgramError, match=r"all 8 examples.*KeyError") as caught:
        compile_program(lm, HookedProgram(lambda text, answer: {}[answer]))
    assert isinstance(caught.value.__cause__, KeyError)
    assert len(lm.engine.prompts) == 8


@single_optimizer
def test_outage_of_a_service_called_by_the_program_raises_program_error(compile_program):
    def query_index(text, answer):
        if len(lm.engine.prompts) > 60:
            raise ConnectionError("The index is down.")

    lm = fakes.make_lm(fakes.reply_unreliably)
    with pytest.raises(ProgramError, match="The index is down"):
        compile_program(lm, HookedProgram(query_index), calls=600)
    assert len(lm.engine.prompts) < 200


@single_optimizer
def test_candidate_that_makes_user_code_raise_is_only_rejected(compile_program):
    lm = fakes.make_lm(
        lambda p: "<answer>!</answer>" if "<text>" in p and "Given" not in p else fakes.solve_or_write(p)
    )
    report = compile_program(lm, HookedProgram(lambda text, answer: 1 / (answer != "!")), calls=300).l2i_report
    assert not report.improved
    assert len(report.failures) > 6


@pytest.mark.parametrize(
    ("program", "budget"),
    [
        (fakes.make_program, Budget(calls=130)),
        pytest.param(MultiCallProgram, Budget(tokens=70_000), marks=pytest.mark.long),
    ],
    ids=["calls", "tokens"],
)
def test_result_depends_on_the_seed_and_not_on_the_thread_count(compile_program, program, budget):
    results = [
        get_deterministic_result(
            compile_program(
                fakes.make_lm(fakes.reply_with_format_errors),
                program(),
                budget=budget,
                num_threads=thread_count,
                seed=seed,
            )
        )
        for thread_count, seed in [(1, 0), (8, 0), (8, 1)]
    ]
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize("unusable_per_ten", [3, 10])
def test_unusable_engineer_replies_are_counted_and_raise_only_if_all_are_unusable(
    tiny_model, monkeypatch, unusable_per_ten
):
    write, count = InstructionEngineer.generate, itertools.count()
    unusable_replies = itertools.cycle([("<think>Perhaps it is", "stop"), ("Perhaps write the", "length")])

    def write_unusable(self, *args):
        rows = write(self, *args)
        for row in rows:
            if next(count) % 10 < unusable_per_ten:
                row.text, row.finish_reason = next(unusable_replies)
        return rows

    monkeypatch.setattr(InstructionEngineer, "generate", write_unusable)
    optimizer = fakes.make_aio(tiny_model, budget=Budget(calls=200), trainset=fakes.make_word_examples())
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_task))):
        if unusable_per_ten == 10:
            with pytest.raises(ProposalError, match="no usable instruction"):
                optimizer.compile(fakes.make_program())
        else:
            report = optimizer.compile(fakes.make_program()).l2i_report
            assert report.improved
            assert report.dropped.keys() >= {"cut off", "unclosed thought"}
    assert not any("Perhaps" in prompt for prompt in lm.engine.prompts)
