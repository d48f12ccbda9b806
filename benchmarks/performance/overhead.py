"""Measure the optimizers' overhead on scripted LMs: `python -m benchmarks.performance.overhead [calls] [busy] [size]`.

Both optimizers share the measured code. AdaIn represents them, because it runs no local model that would add time.
"""

import argparse
import multiprocessing
import tempfile
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import dspy

from benchmarks import internals
from benchmarks.performance.timing import Stopwatch
from dspy_l2i import Budget, Report
from tests.support import fakes
from tests.support.runs import ENGINES
from tests.support.server import MockServer

THREAD_COUNT, SERVER_DELAY_SECONDS = 64, 0.1


def compile_program(lm: dspy.LM, examples: list[dspy.Example], max_calls: int, **options: Any) -> Report:
    with dspy.context(lm=lm):
        optimizer = fakes.make_adain(budget=Budget(calls=max_calls), progress=False, **options)
        return optimizer.compile(fakes.make_program(), trainset=examples).l2i_report


def call_without_optimizer(lm: dspy.LM, examples: list[dspy.Example], thread_count: int) -> int:
    """Call the program once per example, and return the number of calls."""
    program = fakes.make_program()
    with ThreadPoolExecutor(thread_count) as pool:
        return len(list(pool.map(lambda example: program(text=example.text, lm=lm), examples)))


def measure_cpu_per_call() -> None:
    """Print the CPU time per call of a compile, minus that of DSPy alone. Each is the minimum of three runs."""
    examples = fakes.make_word_examples(2000)

    def measure_milliseconds(make_calls: Callable[[dspy.LM], int]) -> float:
        samples = []
        for _ in range(3):
            with Stopwatch().measure_time() as stopwatch:
                call_count = make_calls(fakes.make_lm(fakes.reply_unreliably))
            samples.append(1000 * stopwatch.cpu_seconds / call_count)
        return min(samples)

    def compile_with_run_directory(lm: dspy.LM) -> int:
        with tempfile.TemporaryDirectory() as directory:
            return compile_program(lm, examples, 3000, run_dir=directory).calls

    baseline = measure_milliseconds(lambda lm: call_without_optimizer(lm, examples, 8))
    print(f"DSPy alone:          {baseline:.2f} ms of CPU per call")
    in_memory = measure_milliseconds(lambda lm: compile_program(lm, examples, 3000).calls)
    print(f"ours, on top:        {in_memory - baseline:.2f} ms")
    print(f"ours, with run_dir:  {measure_milliseconds(compile_with_run_directory) - baseline:.2f} ms")


def run_server(connection: Connection) -> None:
    with MockServer(fakes.reply_unreliably, delay=SERVER_DELAY_SECONDS) as server:
        connection.send({engine: server.get_lm_settings(engine) for engine in ENGINES})
        connection.recv()


def measure_server_utilization() -> None:
    """Print the fraction of time that each of `THREAD_COUNT` threads waits on a server in another process.

    The GIL runs one thread at a time, so the client's CPU time per call is an upper bound on that fraction.
    """
    parent_connection, child_connection = multiprocessing.Pipe()
    multiprocessing.Process(target=run_server, args=(child_connection,), daemon=True).start()
    examples, settings_by_engine = fakes.make_word_examples(4000), parent_connection.recv()
    ideal_seconds = SERVER_DELAY_SECONDS / THREAD_COUNT
    for name, settings, max_calls in [
        ("native, self-hosted", settings_by_engine["lm15"] | {"model": "hosted_vllm/fake"}, 12_000),
        ("native, priced", settings_by_engine["lm15"], 12_000),  # DSPy looks up the price of each response
        ("LiteLLM", settings_by_engine["litellm"], 2000),
    ]:
        lm, evaluation = dspy.LM(**settings), Stopwatch()
        call_without_optimizer(lm, examples[:THREAD_COUNT], THREAD_COUNT)  # warm-up
        with Stopwatch().measure_time() as baseline:
            baseline_calls = call_without_optimizer(lm, examples[: max_calls // 4], THREAD_COUNT)
        with internals.wrap_evaluation(evaluation.measure_time()):
            call_count = compile_program(lm, examples, max_calls, num_threads=THREAD_COUNT).spend[lm.model].calls
        wall_seconds, cpu_seconds = evaluation.wall_seconds / call_count, evaluation.cpu_seconds / call_count
        print(
            f"{name + ':':21}{ideal_seconds / wall_seconds:.0%} busy over {call_count:,} calls;",
            f"DSPy alone {ideal_seconds * baseline_calls / baseline.wall_seconds:.0%};",
            f"{1000 * cpu_seconds:.2f} ms of CPU per call, an upper bound of {min(ideal_seconds / cpu_seconds, 1):.0%}",
        )


def measure_trainset_scaling() -> None:
    """Print the CPU time and peak memory of a 1,000-call compile. The memory excludes the examples themselves."""
    compile_program(fakes.make_lm(fakes.reply_unreliably), fakes.make_word_examples(), 100)  # warm-up
    for example_count in (1000, 10_000, 100_000):
        examples = fakes.make_word_examples(example_count)
        with Stopwatch().measure_time() as stopwatch:
            compile_program(fakes.make_lm(fakes.reply_unreliably), examples, 1000)
        tracemalloc.start()
        compile_program(fakes.make_lm(fakes.reply_unreliably), examples, 1000)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{example_count:7,} examples: {stopwatch.cpu_seconds:.1f} s of CPU, {peak_bytes / 1e6:.0f} MB")


BENCHMARKS = {"calls": measure_cpu_per_call, "busy": measure_server_utilization, "size": measure_trainset_scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().benchmarks or list(BENCHMARKS)
    if unknown_names := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"Unknown benchmarks {unknown_names}. Choose from {list(BENCHMARKS)}.")
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
