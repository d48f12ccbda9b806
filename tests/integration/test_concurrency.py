"""Programs and metrics that use threads, queues and event loops neither hang nor escape the cap."""

import asyncio
import faulthandler
import queue
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.pool import ThreadPool
from typing import Literal

import dspy
import pydantic
import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import SetupError
from tests.support import fakes
from tests.support.programs import WorkerProgram, WrapperProgram, solve_agent_step


@pytest.fixture(autouse=True)
def exit_on_hang():
    faulthandler.dump_traceback_later(300, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


class QueueWorker:
    """A worker without error handling, so an exception in a job would hang every later caller."""

    def __init__(self, queue_class, *, is_lazy):
        self.jobs, self.lock = queue_class(), threading.Lock()
        self.thread = threading.Thread(target=self.process_jobs, daemon=True)
        if not is_lazy:
            self.thread.start()

    def process_jobs(self):
        for function, replies in iter(self.jobs.get, None):
            replies.put(function())

    def __call__(self, function):
        with self.lock:
            if self.thread.ident is None:
                self.thread.start()
        self.jobs.put((function, replies := queue.Queue()))
        return replies.get()

    def close(self):
        self.jobs.put(None)


def run_in_new_thread(function):
    replies = queue.SimpleQueue()
    threading.Thread(target=lambda: replies.put(function())).start()
    return replies.get()


@pytest.fixture(params=["thread", "executor", "thread pool", "queue", "lazy queue", "lazy simple queue"])
def run_elsewhere(request):
    """Yield a function that runs its argument in another thread. Pools and workers outlive the compile."""
    if request.param == "thread":
        yield run_in_new_thread
    elif request.param == "executor":
        with ThreadPoolExecutor(2) as executor:
            yield lambda function: executor.submit(function).result()
    elif request.param == "thread pool":
        with ThreadPool(2) as pool:
            yield lambda function: pool.map(lambda _: function(), [0])[0]
    else:
        queue_class = queue.SimpleQueue if "simple" in request.param else queue.Queue
        with closing(QueueWorker(queue_class, is_lazy="lazy" in request.param)) as worker:
            yield worker


class DelegatingProgram(dspy.Module):
    def __init__(self, run):
        self.step, self.run = fakes.make_program(), run

    def forward(self, text):
        return self.run(lambda: self.step(text=text))


def estimate_and_compile(program, lms, metric=None, calls=150, **options):
    """Assert that `estimate` makes no call and that `compile` counts every call, and return the report."""
    optimizer = fakes.make_adain(metric, budget=Budget(calls=calls), trainset=fakes.make_word_examples(), **options)
    optimizer.estimate(program)
    assert not any(lm.engine.prompts for lm in lms)
    report = optimizer.compile(program).l2i_report
    assert [report.spend[lm.model].calls for lm in lms] == [len(lm.engine.prompts) for lm in lms]
    assert report.calls <= calls
    assert not report.failures
    return report


def test_predictor_in_another_thread_is_capped_and_tuned(lm, run_elsewhere):
    (program := DelegatingProgram(run_elsewhere)).set_lm(lm)
    assert estimate_and_compile(program, [lm]).improved


def test_judge_in_another_thread_is_capped_and_its_worker_serves_the_host_afterwards(lm, run_elsewhere):
    class Rating(pydantic.BaseModel):
        grade: Literal["good", "bad"]

    judge = dspy.Predict(dspy.Signature("answer -> rating: Rating", custom_types={"Rating": Rating}))
    judge.set_lm(judge_lm := fakes.make_lm(lambda prompt: '<rating>{"grade": "good"}</rating>', "fake/judge"))

    def metric(example, prediction):
        grade = run_elsewhere(lambda: judge(answer=prediction.answer).rating.grade)
        return grade == "good" and prediction.answer == example.answer

    assert estimate_and_compile(fakes.make_program(), [lm, judge_lm], metric, calls=200).improved
    call_count = len(judge_lm.engine.prompts)
    run_elsewhere(lambda: judge(answer="after the compile"))
    assert len(judge_lm.engine.prompts) == call_count + 1


def test_endless_calls_in_another_thread_stop_at_the_cap(lm, run_elsewhere):
    def metric(example, prediction):
        for _ in range(150 if prediction.answer == example.answer else 0):
            run_elsewhere(lambda: lm(f"<text>\n{example.text}\n</text>"))
        return prediction.answer == example.answer

    assert not estimate_and_compile(fakes.make_program(), [lm], metric, calls=200).improved


def test_host_calls_on_the_task_lm_through_a_shared_pool_are_not_counted(lm):
    stop, host_count = threading.Event(), 0

    def serve_host():
        nonlocal host_count
        while not stop.wait(0.005):
            executor.submit(lm, "<text>\nhost\n</text>").result()
            host_count += 1

    with ThreadPoolExecutor(2) as executor:
        (program := DelegatingProgram(lambda function: executor.submit(function).result())).set_lm(lm)
        (host := threading.Thread(target=serve_host)).start()
        report = fakes.make_adain().compile(program, trainset=fakes.make_word_examples()).l2i_report
        stop.set()
        host.join()
    assert host_count > 0
    assert report.spend[lm.model].calls == len(lm.engine.prompts) - host_count


def test_estimate_waits_for_a_delayed_parallel_branch(lm):
    class ParallelProgram(DelegatingProgram):
        def forward(self, text):
            def run_branch(delay):
                time.sleep(delay)
                return self.step(text=text)

            return dspy.Parallel(2, disable_progress_bar=True)([(run_branch, {"delay": each}) for each in (0, 0.1)])[0]

    fakes.make_adain().estimate(ParallelProgram(None), trainset=fakes.make_word_examples())
    time.sleep(0.3)
    assert not lm.engine.prompts


@pytest.mark.parametrize("thread_count", [1, 8])
def test_async_program_shares_a_semaphore_across_rollouts(lm, thread_count):
    semaphore = asyncio.Semaphore(1)

    class GatheringProgram(dspy.Module):
        def __init__(self):
            self.step = fakes.make_program()

        async def solve(self, text):
            async with semaphore:
                return await self.step.acall(text=text)

        async def aforward(self, text):
            return (await asyncio.gather(self.solve(text), self.solve(text)))[0]

    assert estimate_and_compile(GatheringProgram(), [lm], calls=300, num_threads=thread_count).improved


def test_async_metric_with_an_async_only_judge_runs_inside_an_event_loop(lm):
    engine = fakes.FakeEngine(lambda prompt: "yes")
    judge = dspy.LM(
        "fake/judge", engine=fakes.FakeEngine(None), async_engine=fakes.AsyncFakeEngine(engine), cache=False
    )

    async def metric(example, prediction):
        return await judge.acall(prediction.answer) == ["yes"] and prediction.answer == example.answer

    async def compile_in_loop():
        return estimate_and_compile(fakes.make_program(), [lm], metric, calls=200, num_threads=1)

    report = asyncio.run(compile_in_loop())
    assert report.improved
    assert report.spend["fake/judge"].calls == len(engine.prompts)


def test_one_thread_runs_program_and_metric_in_the_calling_thread(lm):
    with closing(sqlite3.connect(":memory:")) as connection:

        def query(function):
            return connection.execute("SELECT 1").fetchone() and function()

        def metric(example, prediction):
            return query(lambda: prediction.answer == example.answer)

        assert estimate_and_compile(DelegatingProgram(query), [lm], metric, num_threads=1).improved


def test_predictor_called_through_forward_is_tuned(lm):
    class DirectProgram(DelegatingProgram):
        def forward(self, text):
            return self.step.forward(text=text)

    assert estimate_and_compile(DirectProgram(None), [lm]).improved


def test_compile_leaves_no_thread_and_no_patch(lm):
    def get_state():
        return [dict(vars(each)) for each in (threading.Thread, ThreadPoolExecutor, ThreadPool, queue.Queue)]

    fakes.make_adain().compile(fakes.make_program(), trainset=fakes.make_word_examples())  # starts tqdm's monitor
    state, threads = get_state(), set(threading.enumerate())
    fakes.make_adain().compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert get_state() == state
    assert not hasattr(threading.Thread.start, "__wrapped__")
    assert set(threading.enumerate()) <= threads


def test_worker_started_before_the_compile_is_capped_and_its_predictor_diagnosed(lm):
    (program := WorkerProgram(queue.SimpleQueue())).set_lm(lm)
    program.start_worker()
    assert "a thread made in __init__" in estimate_and_compile(program, [lm]).predictors[0].note
    program.jobs.put(None)


def test_queue_that_copies_of_the_program_would_share_is_refused(lm):
    (program := WorkerProgram(queue.Queue())).set_lm(lm)
    with pytest.raises(SetupError, match="'step' for another copy"):
        estimate_and_compile(program, [lm])
    assert not lm.engine.prompts
    for _ in range(2):
        program.jobs.put(None)


def test_executor_task_that_replies_through_a_queue_does_not_hang(lm):
    def run_with_reply_queue(function):
        def run_job():
            try:
                replies.put(function())
            except Exception:
                replies.put(None)

        replies = queue.SimpleQueue()
        executor.submit(run_job)
        return replies.get()

    with ThreadPoolExecutor(2) as executor:
        (program := DelegatingProgram(run_with_reply_queue)).set_lm(lm)
        assert estimate_and_compile(program, [lm]).improved


@pytest.mark.skipif(sys.version_info < (3, 14), reason="asyncio has no call graph")
def test_estimate_passes_no_placeholder_to_a_gathered_task(lm):
    answers = []

    class RecordingProgram(dspy.Module):
        def __init__(self):
            self.step = fakes.make_program()

        async def record_answer(self, text):
            answers.append(await self.step.acall(text=text))

        async def aforward(self, text):
            await asyncio.gather(self.record_answer(text))

    fakes.make_adain().estimate(RecordingProgram(), trainset=fakes.make_word_examples())
    assert (answers, lm.engine.prompts) == ([], [])


def test_async_tool_of_a_synchronous_module_shares_a_semaphore():
    semaphore, words = asyncio.Semaphore(1), []

    async def look_up(word: str) -> str:
        async with semaphore:
            await asyncio.sleep(0.002)
            words.append(word)
        return "listed"

    with dspy.context(lm=(lm := fakes.make_lm(solve_agent_step))):
        program = WrapperProgram(dspy.ReAct("text -> answer", tools=[look_up]))
        assert estimate_and_compile(program, [lm], calls=300).improved
    assert words
