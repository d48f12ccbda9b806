"""`compare`: its figures, its cap, and its checks before any call."""

import asyncio
import json
import queue
import re
import time
from concurrent.futures import ThreadPoolExecutor

import dspy
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_l2i import Budget, PlainAdapter, compare
from dspy_l2i.errors import BudgetError, L2IError, ProgramError
from dspy_l2i.runtime.retry import Timing
from tests.support import fakes
from tests.support.programs import MultiCallProgram, Pipeline, WorkerProgram, WrapperProgram
from tests.support.routers import make_two_route_router
from tests.support.server import API_KEY, INVALID_KEY, PAYMENT_REQUIRED, RATE_LIMIT

EXAMPLES = fakes.make_word_examples(30)


def make_tuned():
    return dspy.Predict(dspy.Signature("text -> answer", "Just reverse it."))


def make_programs():
    return {"written": fakes.make_program(), "tuned": make_tuned()}


def make_priced_lm(script=fakes.solve_task, price=1e-6, **options):
    lm = fakes.make_lm(script, **options)
    lm.engine.usd_per_token = (price, 2 * price)
    return lm


def solve_without_instruction(prompt):
    text = fakes.parse_field(prompt, "text")
    return fakes.format_xml(answer=text[::-1] if fakes.is_sampled(text, 0.8) else "no")


def test_each_row_has_its_own_scores_tokens_and_dollars():
    """The two LMs have the same model name."""
    lms = {"large": make_priced_lm(solve_without_instruction, 1e-5), "small": make_priced_lm()}
    result = compare(make_programs(), lms, devset=pd.DataFrame(example.toDict() for example in EXAMPLES))
    large_scores = [float(fakes.is_sampled(example.text, 0.8)) for example in EXAMPLES]
    assert [row.scores for row in result.rows] == [large_scores, large_scores, [0] * 30, [1] * 30]
    assert result.indices == list(range(30))
    assert result["written", "large"].difference is None
    assert result["tuned", "small"].difference == pytest.approx(1 - np.mean(large_scores))
    assert result["tuned", "small"].interval == pytest.approx((0.886, 1), abs=1e-3)
    for row in result.rows:
        engine = lms[row.lm].engine
        prompts = [prompt for prompt in engine.prompts if ("reverse" in prompt) == (row.program == "tuned")]
        assert row.input_tokens == pytest.approx(np.mean([len(prompt) // 4 for prompt in prompts]))
        assert row.usd_per_1000 == pytest.approx(
            1000 * np.dot(engine.usd_per_token, (row.input_tokens, row.output_tokens))
        )
    assert result.spend["fake/task"].calls == 120
    assert not result.notes


def test_table_prints_each_row_and_can_change_its_baseline():
    result = compare(make_programs(), fakes.make_lm(fakes.solve_task), devset=EXAMPLES)
    assert re.search(r"written +fake/task +0.00 \[0.00, 0.11\] +baseline +\d+ \+ \d+ +unknown +\d+ ms\n", str(result))
    assert re.search(r"tuned .* \+1.00 \[\+0.\d\d, \+1.00\]", str(result))
    assert "same 30 of 30 examples" in str(result)
    rows = json.loads(json.dumps(result.with_baseline("tuned", "fake/task").to_dicts()))
    assert [row["difference"] for row in rows] == [-1, None]
    with pytest.raises(KeyError, match=r"\('tuned', 'fake/task'\)"):
        result.with_baseline("tuned", "other")


def test_provider_bill_equals_the_rows_despite_rate_limits(server, monkeypatch):
    monkeypatch.setattr("dspy_l2i.comparison.runner.TIMING", Timing(initial_delay=0.001))
    server.fault = lambda number, prompt: RATE_LIMIT if number % 7 == 0 else None
    result = compare(make_tuned(), [server.make_lm(), server.make_lm(wire="anthropic")], devset=EXAMPLES[:10])
    totals = 10 * np.sum([(row.input_tokens, row.output_tokens) for row in result.rows], axis=0)
    assert totals == pytest.approx(server.tokens)
    for row in result.rows:
        assert row.score == 1
        assert row.usd_per_1000 == pytest.approx(result.spend[row.lm].usd * 100)
        assert row.usd_per_1000 > 0


def test_provider_without_usage_is_marked_as_estimated(server):
    server.usage = False
    assert re.search(r"~\d+ \+ \d+ +~\$", str(compare(make_tuned(), server.make_lm(), devset=EXAMPLES[:3])))


def test_warm_cache_and_equal_programs_change_no_figure():
    def reply_slowly(prompt):
        time.sleep(0.03)
        return fakes.solve_task(prompt)

    lm, devset = make_priced_lm(reply_slowly, cache=True), EXAMPLES[:5]
    for example in devset:
        make_tuned()(text=example.text, lm=lm)
    first, second = compare([make_tuned(), make_tuned()], lm, devset=devset).rows
    assert (first.program, second.program) == ("Predict #1", "Predict #2")
    assert len(lm.engine.prompts) == 15
    assert first.usd_per_1000 == second.usd_per_1000 > 0
    assert min(first.latency, second.latency) >= 0.03


def test_judge_keeps_its_lm_and_counts_toward_the_cap_but_not_the_rows():
    def judge_slowly(prompt):
        time.sleep(0.2)
        return fakes.format_xml(grade=0.5)

    def metric(example, prediction):
        return dspy.Predict("reply -> grade: float")(reply=prediction.answer).grade

    lms, judge = [make_priced_lm(), make_priced_lm()], make_priced_lm(judge_slowly, 1, name="fake/judge")
    with dspy.context(lm=judge):
        result = compare(make_tuned(), lms, devset=EXAMPLES[:3], metric=metric)
    expected = compare(make_tuned(), make_priced_lm(), devset=EXAMPLES[:3]).rows[0]
    assert len(judge.engine.prompts) == result.spend["fake/judge"].calls == 3  # equal predictions are judged once
    for row in result.rows:
        assert (row.score, row.usd_per_1000) == (0.5, expected.usd_per_1000)
        assert row.latency < 0.2


@settings(max_examples=8)
@given(calls=st.integers(20, 150), thread_count=st.sampled_from([1, 8]))
def test_call_cap_holds_and_every_row_has_the_same_examples(calls, thread_count):
    lms = [fakes.make_lm(solve_without_instruction) for _ in range(2)]
    programs = [make_tuned(), MultiCallProgram()]
    result = compare(programs, lms, devset=EXAMPLES, budget=Budget(calls=calls), num_threads=thread_count)
    assert calls - 8 < sum(len(lm.engine.prompts) for lm in lms) <= calls
    assert calls // 8 <= len(result.indices) < 30
    expected = [fakes.is_sampled(EXAMPLES[index].text, 0.8) for index in result.indices]
    assert all(row.scores == expected for row in result.rows)
    assert f"random sample of {len(expected)} examples" in result.notes[0]


def test_cap_samples_a_sorted_devset_at_random():
    devset = [*fakes.make_word_examples(500), *fakes.make_number_examples(500)]
    result = compare(make_tuned(), fakes.make_lm(fakes.solve_task), devset=devset, budget=Budget(calls=60))
    assert len(result.indices) == 60
    assert result.rows[0].interval[0] < 0.5 < result.rows[0].interval[1]


@pytest.mark.parametrize("budget", [Budget(tokens=6000), Budget(usd=0.006)])
def test_token_and_dollar_caps_hold(budget):
    result = compare(make_programs(), make_priced_lm(), devset=EXAMPLES, budget=budget)
    spend = result.spend["fake/task"]
    share = spend.usd / budget.usd if budget.usd else (spend.input_tokens + spend.output_tokens) / budget.tokens
    assert 0.85 < share <= 1
    assert spend.calls == 2 * len(result.indices)


def test_time_cap_leaves_paired_rows():
    now = [0.0]

    def reply_in_a_second(prompt):
        now[0] += 1
        return fakes.solve_task(prompt)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dspy_l2i.comparison.runner.TIMING", Timing(clock=lambda: now[0]))
        lm = fakes.make_lm(reply_in_a_second)
        result = compare(make_programs(), lm, devset=EXAMPLES, budget=Budget(seconds=25), num_threads=1)
    assert now[0] <= 25
    assert [len(row.scores) for row in result.rows] == [12, 12]


class RepeatingProgram(WrapperProgram):
    def forward(self, text):
        return [self.inner(text=text) for _ in range(20)][-1]


def test_budget_that_finishes_no_example_raises():
    lm = fakes.make_lm(fakes.solve_task)
    with pytest.raises(BudgetError, match="no example was finished"):
        compare(RepeatingProgram(), lm, devset=EXAMPLES, budget=Budget(calls=10))
    assert len(lm.engine.prompts) == 10


def test_oversized_prompt_is_left_out_of_every_row():
    devset = [*EXAMPLES[:9], dspy.Example(text="a" * 50_000, answer="a").with_inputs("text")]
    result = compare(make_programs(), fakes.make_lm(fakes.solve_task), devset=devset, budget=Budget(tokens=20_000))
    assert (result.indices, result.rows[1].score) == (list(range(9)), 1)
    assert result.notes == ["Examples left out of every row, as a prompt was too large for the cap: 1."]


class ThreadedProgram(WrapperProgram):
    def forward(self, text):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.inner, text=text).result()


class AsyncProgram(dspy.Module):
    def __init__(self, inner):
        self.inner = inner

    async def aforward(self, text):
        return (await asyncio.gather(self.inner.acall(text=text)))[0]


def test_lm_replaces_that_of_every_predictor_in_copies():
    pinned, lm = fakes.make_lm(fakes.solve_task, "fake/pinned"), fakes.make_lm(fakes.solve_task)
    frozen = WrapperProgram(make_tuned())
    programs = [frozen, ThreadedProgram(make_tuned()), AsyncProgram(make_tuned()), make_two_route_router()]
    programs.append(dspy.BestOfN(make_tuned(), 1, lambda inputs, prediction: 1, 1))
    for program in programs:
        program.set_lm(pinned)
    frozen._compiled = True
    result = compare([WrapperProgram(frozen), *programs[1:]], lm, devset=[each.toDict() for each in EXAMPLES[:6]])
    assert [(row.score, row.output_tokens) for row in result.rows] == [(1, 7)] * 5
    assert not pinned.engine.prompts
    assert all(program.get_lm() is pinned for program in programs)


def test_lm_that_the_program_selects_is_counted_and_noted():
    other = fakes.make_lm(fakes.solve_task, "fake/other")

    class SelectingProgram(WrapperProgram):
        def forward(self, text):
            return self.inner(text=text, lm=other)

    result = compare(SelectingProgram(), fakes.make_lm(fakes.solve_task), devset=EXAMPLES[:3])
    assert result.rows[0].input_tokens > 0
    assert "called fake/other" in result.notes[0]


@pytest.mark.parametrize(("queue_class", "note"), [(queue.Queue, "called fake/own"), (queue.SimpleQueue, "own worker")])
def test_worker_of_the_original_program_is_capped_and_noted(queue_class, note):
    (program := WorkerProgram(queue_class())).set_lm(own := fakes.make_lm(fakes.solve_task, "fake/own"))
    program.start_worker()
    result = compare(program, fakes.make_lm(fakes.solve_task), devset=EXAMPLES, budget=Budget(calls=10))
    program.jobs.put(None)
    assert result.spend["fake/own"].calls == len(own.engine.prompts) <= 10
    assert note in " ".join(result.notes)


def test_each_lm_gets_its_own_adapter():
    plain = fakes.make_lm(lambda prompt: re.search(r"Input: (\w+)", prompt)[1][::-1])
    lms = {"plain": {"lm": plain, "adapter": PlainAdapter()}, "xml": fakes.make_lm(fakes.solve_task)}
    result = compare([make_tuned(), AsyncProgram(make_tuned())], lms, devset=EXAMPLES[:3])
    assert [row.score for row in result.rows] == [1] * 4


@pytest.mark.parametrize("bad_index", range(4))
def test_one_failing_example_scores_zero_wherever_it_is(bad_index):
    class FailingProgram(WrapperProgram):
        def forward(self, text):
            return self.inner(text=text) if text != EXAMPLES[bad_index].text else {}[text]

    result = compare(FailingProgram(make_tuned()), fakes.make_lm(fakes.solve_task), devset=EXAMPLES[:4])
    assert result.rows[0].scores == [index != bad_index for index in range(4)]
    assert "raised on 1 of 4 examples, first KeyError" in result.notes[0]


def test_unparsable_replies_and_repeated_inputs_are_noted():
    result = compare(make_tuned(), fakes.make_lm(lambda prompt: "No tags."), devset=EXAMPLES[:3] * 2)
    assert (result.rows[0].failed_count, result.spend["fake/task"].calls) == (6, 12)
    assert re.search(r"repeat an input.*: 3\..*unparsable reply on 6 of 6", " ".join(result.notes))


def test_program_that_always_raises_stops_the_run_and_is_named():
    class BrokenProgram(WrapperProgram):
        def forward(self, text):
            return self.inner(text=text).anwser

    lm = fakes.make_lm(fakes.solve_task)
    with pytest.raises(ProgramError, match=r"(?s)anwser.*'BrokenProgram' on 'fake/task'"):
        compare([make_tuned(), BrokenProgram()], lm, devset=EXAMPLES)
    assert len(lm.engine.prompts) == 16


def test_invalid_key_of_a_later_lm_costs_one_call_of_each_earlier_row(server):
    server.fault, lm = lambda number, prompt: INVALID_KEY, fakes.make_lm(fakes.solve_task)
    with pytest.raises(dspy.LMAuthError) as caught:
        compare(make_programs(), [lm, server.make_lm()], devset=EXAMPLES)
    assert (len(lm.engine.prompts), len(server.requests), caught.value.comparison) == (2, 1, None)


def test_outage_keeps_the_finished_examples(server):
    server.fault = lambda number, prompt: PAYMENT_REQUIRED if number > 20 else None
    with pytest.raises(dspy.LMBillingError) as caught:
        compare(make_programs(), server.make_lm(), devset=EXAMPLES)
    assert [row.scores for row in caught.value.comparison.rows] == [[0] * 8, [1] * 8]
    assert API_KEY not in str(caught.value.comparison)


INVALID_ARGUMENTS = [
    ({"programs": []}, "programs is empty"),
    ({"programs": [make_tuned(), Pipeline]}, "instance of dspy.Module"),
    ({"programs": [make_tuned(), dspy.Predict("question -> answer")]}, r"takes \['question'\]"),
    ({"programs": [make_tuned(), Pipeline()]}, "failed on all 6 examples"),
    ({"programs": [make_tuned(), dspy.Predict("text -> reply")]}, r"no label for \['reply'\]"),
    ({"lms": {}}, "lms is empty"),
    ({"lms": "openai/gpt-4o-mini"}, r"Use dspy.LM\('openai/gpt-4o-mini'\)"),
    ({"lms": [{"model": "x"}]}, "keys 'lm' and optionally 'adapter'"),
    ({"lms": [{"lm": fakes.make_lm(None), "adapter": PlainAdapter}]}, "instance of dspy.Adapter"),
    ({"devset": []}, "devset is empty"),
    ({"devset": None}, "devset must be a list"),
    ({"devset": [{"input": "a", "answer": "b"}]}, r"devset has no column for the program's inputs \['text'\]"),
    ({"metric": lambda example, prediction: None}, "returned None"),
    ({"programs": MultiCallProgram(), "metric": lambda example, prediction: example.gold}, "no attribute 'gold'"),
    ({"metric": lambda example, prediction: dspy.Predict("a -> b")(a="").b}, "predictor that has no LM"),
    ({"budget": 100}, "must be a Budget"),
    ({"budget": Budget(calls=9)}, "at least calls=10"),
    ({"budget": Budget(tokens=100)}, "at least tokens="),
    ({"budget": Budget(usd=1)}, "no price is known for model 'fake/task'"),
    ({"num_threads": 0}, "num_threads=0"),
]


@pytest.mark.parametrize(("change", "message"), INVALID_ARGUMENTS, ids=[message for _, message in INVALID_ARGUMENTS])
def test_invalid_argument_raises_before_any_call(change, message):
    lm = fakes.make_lm(fakes.solve_task)
    with pytest.raises(L2IError, match=message):
        compare(**{"programs": make_programs(), "lms": lm, "devset": EXAMPLES} | change)
    assert not lm.engine.prompts
