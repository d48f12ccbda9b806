"""Concurrent execution of tasks whose LM calls are metered."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from threading import Lock

import dspy

from dspy_l2i.dspy_compat import CallResult, LMCall
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.runtime.gateway import OversizedPromptError
from dspy_l2i.runtime.interception import CallAborted, Scope, intercept_calls
from dspy_l2i.runtime.pricing import CallUsage

PROGRESS_INTERVAL_SECONDS = 0.2


@dataclass
class CallLog:
    """The answered calls of a `CallScope.measure_calls` block."""

    namespace: str
    usages: list[CallUsage] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    has_replay: bool = False  # the task ran before, so this run did not wait for every reply


class CallScope(Scope):
    """Sends the calls of one task through the gateway. `owner`, such as an example's key, is in each reply's key."""

    def __init__(self, allowance: Allowance, owner: str, parent: Scope | None = None) -> None:
        super().__init__(parent)
        self.has_new_request = False
        self.oversized_error: OversizedPromptError | None = None  # recorded even if the program catches it
        self._allowance, self._owner = allowance, owner
        self._costs: dict[str, Cost] = {}  # by key
        self._request_counts: Counter[str] = Counter()
        self._call_log: CallLog | None = None
        self._lock = Lock()

    @property
    def cost(self) -> Cost:
        return sum(list(self._costs.values()), Cost())

    def handle_call(self, call: LMCall) -> CallResult:
        gateway, owner = self._allowance.gateway, self._owner
        if call_log := self._call_log:
            call, owner = call.disable_cache(), f"{owner} {call_log.namespace}"
        key = gateway.compute_key(owner, call)
        with self._lock:  # a task that repeats a request expects a new sample
            self._request_counts[key] += 1
            key = f"{key}.{self._request_counts[key]}"
        is_replay = key in gateway.counted_keys
        self.has_new_request |= not is_replay
        result, self._costs[key] = gateway.execute_call(key, owner, call, self._allowance.reserved)
        if call_log and key in gateway.counted_keys:
            call_log.usages.append(gateway.get_usage(key))
            call_log.models.add(call.lm.model)
            call_log.has_replay |= is_replay
        if isinstance(result, OversizedPromptError):
            self.oversized_error = result
        if isinstance(result, Exception):
            raise result
        return result

    @contextmanager
    def measure_calls(self, namespace: str) -> Iterator[CallLog]:
        """Log the calls of this block. They bypass DSPy's cache, and share no reply with another `namespace`."""
        self._call_log = CallLog(namespace)
        try:
            yield self._call_log
        finally:
            self._call_log = None

    def rewind_requests(self) -> None:
        """Make the next repeat of each request replay its first reply."""
        self._request_counts.clear()


type Task[T] = tuple[str, Callable[[CallScope], T]]  # (owner, function)


class BatchExecutor:
    def __init__(self, thread_count: int, on_progress: Callable[[], object]) -> None:
        self._thread_count, self._on_progress = thread_count, on_progress
        self._max_task_cost = Cost()
        self.has_unattributed_calls = False  # a task's call reached a thread without its scope

    def run_tasks[T](self, tasks: Sequence[Task[T]], allowance: Allowance) -> list[T]:
        """Return the results of as many of the leading `tasks` as `allowance` covers."""
        results: list[T] = []
        while batch := self.run_batch(
            tasks[len(results) :][: allowance.compute_batch_size(self._max_task_cost)], allowance
        ):
            self._max_task_cost = self._max_task_cost.combine(max, *(cost for _, cost in batch))
            results += [result for result, _ in batch]
        return results

    def run_batch[T](self, tasks: Sequence[Task[T]], allowance: Allowance) -> list[tuple[T, Cost]]:
        """Run `tasks` concurrently, and return the result and cost of each.

        If `allowance` runs out, the set of finished tasks depends on thread timing, so none is returned. A cap on
        seconds depends on timing anyway, so under one the leading tasks that finished are returned.
        """
        gateway, root_scope = allowance.gateway, CallScope(allowance, "own threads")
        scopes = [CallScope(allowance, owner, root_scope) for owner, _ in tasks]
        root_scope.max_aborted_repeats *= len(tasks)  # it is shared by all of them
        results: dict[int, T] = {}

        def run_task(index: int) -> None:
            try:
                with suppress(CallAborted), dspy.context(trace=[]):
                    if gateway.failure is None:
                        results[index] = scopes[index].run_task(partial(tasks[index][1], scopes[index]))
            except BaseException as error:
                has_placeholders = scopes[index].is_aborted or root_scope.is_aborted  # they can cause any error
                if not (has_placeholders and isinstance(error, Exception)):
                    gateway.close(error)

        with intercept_calls(root_scope):
            functions = [partial(run_task, index) for index in range(len(tasks))]
            run_in_threads(functions, self._thread_count, self._on_progress, gateway.close)
        if gateway.failure is not None:
            gateway.wait_until_idle()  # the pool does not join a thread that it was starting when interrupted
            raise gateway.failure
        self.has_unattributed_calls |= any(root_scope.cost)
        is_finished = [index in results and not scope.is_aborted for index, scope in enumerate(scopes)]
        if root_scope.is_aborted or (not all(is_finished) and math.isinf(gateway.limits.seconds)):
            return []
        return [(results[index], scopes[index].cost) for index in range([*is_finished, False].index(False))]


def run_in_threads(
    functions: Sequence[Callable[[], None]],
    thread_count: int,
    on_progress: Callable[[], object] = lambda: None,
    on_interrupt: Callable[[BaseException], None] | None = None,
) -> None:
    """Run `functions` in the caller's context. One thread means the calling thread, to which a resource may be bound.

    `on_interrupt` handles Ctrl-C before the running functions are awaited, so that it can make them stop.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            if thread_count == 1:
                for function in functions:
                    function()
                    on_progress()
                return
            futures = [pool.submit(copy_context().run, function) for function in functions]
            while wait(futures, PROGRESS_INTERVAL_SECONDS).not_done:
                on_progress()
            for future in futures:
                future.result()
            on_progress()
        except BaseException as error:
            if on_interrupt is None:
                raise
            on_interrupt(error)
