"""An experiment: one method on one task, with one budget and seed, and the models and data that it runs with."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import dspy

from benchmarks import defaults
from benchmarks.quality.models import LOCAL_PREFIX, create_hosted_lm, create_local_lm
from benchmarks.quality.spend_limit import SpendLimit
from benchmarks.quality.tasks import Task, load_task
from dspy_l2i import PlainAdapter

LOCAL_THREADS, HOSTED_THREADS = 32, 8  # the optimizers' default num_threads for each type of task LM


@dataclass(frozen=True)
class Setup:
    """The settings that all experiments in one results file share."""

    lm: str = LOCAL_PREFIX + defaults.TASK_MODEL
    writer: str = LOCAL_PREFIX + defaults.WRITER_MODEL
    engineer: str = defaults.WRITER_MODEL
    embedder: str = defaults.EMBEDDER
    train: int = 60
    test: int = 100
    dev: bool = False
    int8: bool = False
    max_tokens: int = 16_000  # of a hosted model's reply; DSPy refuses less for OpenAI's reasoning models

    def is_int8(self, model: str) -> bool:
        """`int8` applies to the writer. One model has one set of weights, so it covers a task LM that is the same."""
        return self.int8 and model == self.writer


@dataclass
class Experiment:
    setup: Setup
    task_name: str
    method: str
    budget: int  # in LM calls
    seed: int
    data_directory: Path | None = None
    api_base: str | None = None
    memo_directory: Path | None = None
    spend_limit: SpendLimit | None = None
    proposal_counts: Counter[str] = field(default_factory=Counter)  # "usable", "unusable", and "distinct" among usable

    @cached_property
    def task(self) -> Task:
        setup = self.setup
        return load_task(
            self.task_name,
            self.data_directory,
            train_size=setup.train,
            test_size=setup.test,
            seed=self.seed,
            dev=setup.dev,
        )

    @cached_property
    def lm(self) -> dspy.LM:
        spec = self.task.program_spec
        return self._create_lm(self.setup.lm, max_tokens=spec.max_tokens, stop=[spec.stop])

    @cached_property
    def writer(self) -> dspy.LM:
        return self._create_lm(self.setup.writer, max_tokens=64)

    def _create_lm(self, model: str, **local_settings: Any) -> dspy.LM:
        if model.startswith(LOCAL_PREFIX):
            return create_local_lm(model, self.memo_directory, int8=self.setup.is_int8(model), **local_settings)
        return create_hosted_lm(model, self.api_base, self.setup.max_tokens, self.spend_limit)

    @property
    def adapter(self) -> dspy.Adapter | None:
        return PlainAdapter() if self.setup.lm.startswith(LOCAL_PREFIX) else None

    @property
    def num_threads(self) -> int:
        return LOCAL_THREADS if self.setup.lm.startswith(LOCAL_PREFIX) else HOSTED_THREADS

    def build_program(self) -> dspy.Module:
        """Return a new instance of the task's unoptimized program."""
        return self.task.program_spec.build()

    def map_in_threads[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function` to `items` in threads that inherit the current DSPy settings."""
        with ThreadPoolExecutor(self.num_threads) as pool:
            futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]

    def score_examples(self, program: dspy.Module, examples: list[dspy.Example]) -> list[float]:
        """An unparseable response scores 0. Any other error propagates, since it is not a wrong answer."""

        def score_example(example: dspy.Example) -> float:
            try:
                return self.task.compute_score(example, program(**example.inputs()))
            except dspy.AdapterParseError:
                return 0.0

        return self.map_in_threads(score_example, examples)
