"""Budget limits, estimates and reported spend, compared with the provider's counts."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import dspy
import pytest
from dspy.clients import costs, execution
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_l2i import Budget
from dspy_l2i.errors import BudgetError
from dspy_l2i.runtime.retry import Timing
from dspy_l2i.search.optimizer import Optimizer
from tests.support import fakes
from tests.support.programs import MultiCallProgram
from tests.support.runs import each_engine, single_optimizer
from tests.support.server import MockServer

USD_PER_TOKEN = (0.15e-6, 0.6e-6)  # input and output prices of gpt-4o-mini


def compute_billed_usd(server):
    return server.tokens[0] * USD_PER_TOKEN[0] + server.tokens[1] * USD_PER_TOKEN[1]


@each_engine
def test_call_limit_holds_across_threads_predictors_adapter_fallbacks_and_the_writer(compile_program, server, engine):
    server.script = fakes.reply_with_format_errors
    report = compile_program(
        server.make_lm(engine), MultiCallProgram(), calls=170, num_threads=16, predictors=["solve"]
    ).l2i_report
    assert 120 < len(server.requests) == report.calls <= 170
    assert any(map(fakes.is_json_fallback, server.answered))
    assert report.held_out_examples


@settings(max_examples=8)
@given(st.integers(100, 260), st.integers(1, 32), st.sampled_from([fakes.make_program, MultiCallProgram]))
def test_call_limit_holds_for_any_limit_and_thread_count(calls, thread_count, program):
    lm = fakes.make_lm(fakes.reply_with_format_errors)
    optimizer = fakes.make_adain(budget=Budget(calls=calls), num_threads=thread_count, prompt_model=None)
    with dspy.context(lm=lm):
        try:
            optimizer.compile(program(), trainset=fakes.make_word_examples(40))
        except BudgetError:
            assert program is MultiCallProgram and calls < 200
    assert len(lm.engine.prompts) <= calls


@single_optimizer
@pytest.mark.parametrize("strategy", ["loop", "samples", "threads"])
def test_program_with_unbounded_calls_stops_at_the_call_limit(compile_program, strategy):
    class UnboundedProgram(MultiCallProgram):
        def forward(self, text):
            first = self.solve(text=text)
            if first.answer == text[::-1]:  # only for a correct candidate, so baseline rollouts have the normal cost
                extra_calls[strategy](self, text)
            return first

    def call_in_loop(program, text):
        while True:
            try:
                program.solve(text=text)
            except Exception:
                continue

    def call_in_threads(program, text):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: program.solve(text=text), range(500)))

    extra_calls = {
        "loop": call_in_loop,
        "threads": call_in_threads,
        "samples": lambda _, text: [lm(f"<text>\n{text}\n</text>", n=40)],
    }
    program, lm = UnboundedProgram(), fakes.make_lm(fakes.solve_or_write)
    program.set_lm(lm)
    report = compile_program(lm, program, calls=150, predictors=["solve"]).l2i_report
    assert 70 < len(lm.engine.prompts) == report.calls <= 150


@each_engine
@pytest.mark.parametrize(("unit", "limit"), [("usd", 0.005), pytest.param("tokens", 24_000, marks=pytest.mark.long)])
def test_token_and_usd_limits_hold_and_spend_matches_the_server_count(compile_program, server, engine, unit, limit):
    server.script = fakes.reply_unreliably
    report = compile_program(server.make_lm(engine), budget=Budget(**{unit: limit}), num_threads=16).l2i_report
    assert (report.tokens, report.usd) == (sum(server.tokens), pytest.approx(compute_billed_usd(server)))
    assert limit / 2 < getattr(report, unit) <= limit
    assert report.improved


@single_optimizer
def test_growing_replies_exceed_the_token_limit_only_by_in_flight_calls(compile_program):
    extra_tokens = 3000

    def script(prompt):
        return fakes.reply_unreliably(prompt) + " " * 4 * extra_tokens * (
            len(lm.engine.prompts) > 60 and "<text>" in prompt
        )

    lm = fakes.make_lm(script)
    report = compile_program(lm, budget=Budget(tokens=20_000), num_threads=4).l2i_report
    assert report.calls > 60
    assert report.tokens <= 20_000 + 4 * extra_tokens


def test_call_that_would_end_after_the_time_limit_is_not_started(compile_program, monkeypatch):
    """The fake clock advances by one second per LM call."""
    lm = fakes.make_lm(fakes.reply_unreliably)
    monkeypatch.setattr(Optimizer, "timing", Timing(clock=lambda: 1.0 + len(lm.engine.prompts)))
    report = compile_program(lm, budget=Budget(seconds=120), num_threads=1).l2i_report
    assert 80 < report.seconds == len(lm.engine.prompts) <= 120
    assert report.improved


@each_engine
def test_estimate_makes_no_call_and_bounds_the_spend(make_optimizer, server, engine):
    server.script = fakes.reply_unreliably
    optimizer = make_optimizer(budget=Budget(calls=100), trainset=fakes.make_word_examples(40))
    with dspy.context(lm=server.make_lm(engine)):
        estimate = optimizer.estimate(fakes.make_program())
        assert not server.requests
        report = optimizer.compile(fakes.make_program()).l2i_report
    assert report.calls <= estimate.calls == 100
    assert report.tokens <= estimate.tokens < 6 * report.tokens
    assert (estimate.usd is None) == (report.usd is None)  # AdaIn's fake writer has no price
    assert estimate.usd is None or compute_billed_usd(server) <= estimate.usd


@each_engine
def test_spend_with_a_judge_lm_is_reported_per_model_with_cache_hits_separate(compile_program, server, engine):
    def compare_fields(prompt):
        return f"<fair>{fakes.parse_field(prompt, 'given') == fakes.parse_field(prompt, 'expected')}</fair>"

    def score_with_judge(example, prediction):
        with dspy.context(lm=judge_server.make_lm(engine, model="openai/unpriced-judge", cache=True)):
            return dspy.Predict("given, expected -> fair: bool")(given=prediction.answer, expected="x").fair or (
                prediction.answer == example.answer
            )

    with MockServer(compare_fields) as judge_server:
        report = compile_program(server.make_lm(engine), metric=score_with_judge, calls=160, num_threads=1).l2i_report
    task_spend, judge_spend = report.spend["openai/gpt-4o-mini"], report.spend["openai/unpriced-judge"]
    for spend, model_server in ((task_spend, server), (judge_spend, judge_server)):
        assert (spend.calls, [spend.input_tokens, spend.output_tokens]) == (
            len(model_server.requests),
            model_server.tokens,
        )
    assert task_spend.cached_calls == 0 < judge_spend.cached_calls  # "unsure" is judged once
    assert report.calls + report.cached_calls <= 160
    assert (task_spend.usd, judge_spend.usd, report.usd) == (pytest.approx(compute_billed_usd(server)), None, None)
    assert "price unknown" in str(report)


@each_engine
@pytest.mark.parametrize("role", ["task", "judge"])
def test_usd_limit_with_an_unknown_price_raises_before_any_call(compile_program, server, engine, role):
    unpriced_lm = server.make_lm(engine, model="openai/unpriced-model")
    metric = (lambda example, prediction: bool(unpriced_lm("Is it right?"))) if role == "judge" else None
    with pytest.raises(BudgetError, match="no price is known for model 'openai/unpriced-model'"):
        compile_program(unpriced_lm if role == "task" else server.make_lm(engine), metric=metric, budget=Budget(usd=1))
    assert not server.requests


@single_optimizer
@pytest.mark.parametrize(("unit", "limit"), [("calls", 10), ("tokens", 500), ("usd", 1e-5)])
def test_insufficient_budget_raises_before_any_call_and_names_a_sufficient_minimum(
    compile_program, server, unit, limit
):
    with pytest.raises(BudgetError, match="too small") as caught:
        compile_program(server.make_lm(), budget=Budget(**{unit: limit}))
    assert not server.requests
    minimum = float(re.search(rf"at least {unit}=([\d.]+)", str(caught.value))[1])
    assert compile_program(server.make_lm(), budget=Budget(**{unit: minimum})).l2i_report.improved


@single_optimizer
def test_program_costlier_than_estimated_raises_after_eight_rollouts(compile_program):
    class TenCallProgram(MultiCallProgram):
        def forward(self, text):
            return [self.solve(text=text) for _ in range(10)][-1]

    lm = fakes.make_lm(fakes.solve_or_write)
    with pytest.raises(BudgetError, match="at least calls=480"):
        compile_program(lm, TenCallProgram(), calls=300, predictors=["solve"])
    assert len(lm.engine.prompts) == 80


@pytest.mark.parametrize("calls", [100, pytest.param(1000, marks=pytest.mark.long)])
def test_search_scales_with_the_budget_and_reserves_calls_for_the_holdout_test(compile_program, calls):
    report = compile_program(
        fakes.make_lm(fakes.reply_unreliably), data=fakes.make_word_examples(600), calls=calls
    ).l2i_report
    assert report.improved
    assert calls / 3 < report.calls <= calls
    assert report.held_out_examples >= 12


@single_optimizer
def test_large_budget_is_not_spent_when_no_candidate_improves(compile_program):
    lm = fakes.make_lm(lambda prompt: fakes.solve_or_write(prompt.replace("reverse", "")))
    report = compile_program(lm, calls=100_000).l2i_report
    assert report.stop_reason in ("converged", "rounds")
    assert report.calls < 2500


@single_optimizer
def test_large_budget_is_not_spent_when_the_first_round_solves_the_task(compile_program):
    report = compile_program(
        fakes.make_lm(fakes.solve_or_write), data=fakes.make_word_examples(1500), calls=100_000
    ).l2i_report
    assert (report.improved, report.stop_reason) == (True, "perfect")
    assert report.calls < 1500


@pytest.mark.long
def test_search_with_a_limit_of_100_000_calls_improves_within_it(compile_program):
    report = compile_program(
        fakes.make_lm(fakes.reply_unreliably), data=fakes.make_word_examples(6000), calls=100_000
    ).l2i_report
    assert report.improved
    assert 1500 < report.calls <= 100_000


def test_failed_compile_restores_the_patched_dspy_functions():
    before = execution.execute, execution.aexecute, costs.model_info
    with dspy.context(lm=fakes.make_lm(lambda prompt: 1 / 0)), pytest.raises(dspy.LMUnexpectedError):
        fakes.make_adain().compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert (execution.execute, execution.aexecute, costs.model_info) == before


@single_optimizer
def test_calls_from_unrelated_threads_are_neither_counted_nor_rejected(compile_program):
    other_lm = fakes.make_lm(lambda prompt: "hello", "fake/other")

    def script(prompt):
        (unrelated_thread := threading.Thread(target=other_lm, args=["Hi"])).start()
        unrelated_thread.join()
        return fakes.reply_unreliably(prompt)

    report = compile_program(fakes.make_lm(script)).l2i_report
    assert list(report.spend) == ["fake/task"]
    assert len(other_lm.engine.prompts) == report.calls


def call_in_pool(judge, replies):
    with ThreadPoolExecutor(2) as pool:
        replies += pool.map(judge, "ab")


def call_in_thread(judge, replies):
    thread = Thread(target=lambda: replies.append(judge("a")))
    thread.start()
    thread.join()


@pytest.mark.parametrize("call_judge", [call_in_pool, call_in_thread])
def test_calls_from_threads_started_by_the_metric_are_limited_and_counted(lm, call_judge):
    judge, start = fakes.make_lm(lambda prompt: "fine", "fake/judge"), Thread.start

    def metric(example, prediction):
        call_judge(judge, replies := [])
        return bool(replies[0]) and prediction.answer == example.answer

    optimizer = fakes.make_adain(metric, budget=Budget(calls=200))
    optimizer.estimate(fakes.make_program(), trainset=fakes.make_word_examples())
    assert not judge.engine.prompts
    report = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples()).l2i_report
    assert report.improved
    assert report.spend["fake/judge"].calls == len(judge.engine.prompts) > 0
    assert report.calls <= 200
    assert Thread.start is start


def test_long_replies_either_fit_the_holdout_test_or_raise_budget_error():
    with dspy.context(lm=fakes.make_lm(lambda prompt: "hmm " * 1000 + fakes.solve_task(prompt))):
        with pytest.raises(BudgetError, match="too small"):
            fakes.make_adain(budget=Budget(tokens=30_000)).compile(
                fakes.make_program(), trainset=fakes.make_word_examples()
            )
        assert (
            fakes.make_adain(budget=Budget(tokens=55_000))
            .compile(fakes.make_program(), trainset=fakes.make_word_examples())
            .l2i_report.improved
        )
