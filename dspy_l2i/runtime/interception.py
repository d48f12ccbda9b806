"""Attribution of each LM call to the scope, such as a rollout, that caused it. Other calls pass through.

Context variables do not reach the threads that a program or metric uses, and a call from such a thread would escape
the cap. So the standard library's ways to hand work to a thread are patched to hand over the scope too.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import PriorityQueue, Queue
from threading import Thread, current_thread
from typing import Any, NamedTuple

import dspy

from dspy_l2i.dspy_compat import CallResult, LMCall, Patch, create_lm_patches, get_caller_modules
from dspy_l2i.program.tracing import NAME_ATTRIBUTE, Tracer
from dspy_l2i.runtime.event_loop import SharedEventLoop
from dspy_l2i.runtime.patching import PatchSet
from dspy_l2i.runtime.placeholder import create_placeholder_reply

# Limits on a scope's aborted calls, in all and of one request, past which an endless loop is assumed.
MAX_ABORTED_CALLS, MAX_ABORTED_REPEATS = 10_000, 200
PENDING_TASK_TIMEOUT_SECONDS = 30
_SCOPE_ATTRIBUTE = "_l2i_get_scope"


class CallAborted(BaseException):
    """Ends a rollout at an LM call. It is not an `Exception`, so the program's own handlers do not catch it."""


class _CatchableAbort(CallAborted, Exception):
    """For a pool task, which may deliver its result or error through a queue and not through its future."""


class Scope(ABC):
    """Handles the LM calls of one task. After the task ends, calls that its threads still make go to `parent`."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.tracer: Tracer | None = None
        self.is_open = True
        self.is_aborted = False  # if set, the task's result must be discarded
        self.aborted_calls: Counter[str] = Counter()  # by request
        self.max_aborted_repeats = MAX_ABORTED_REPEATS
        self.pool_futures: list[Future[Any]] = []
        self.awaited_tasks: set[asyncio.Task[Any]] = set()  # as of its calls: a failed `gather` awaits no task

    @abstractmethod
    def handle_call(self, call: LMCall) -> CallResult:
        """Return the reply to `call`, or raise `CallAborted`."""

    def run_task[T](self, task: Callable[[], T]) -> T:
        """Run `task` in this scope, and close the scope."""
        try:
            return _run_bound(self, CallAborted, task)
        finally:
            if self.is_aborted:  # the task may have ended before its parallel branches reached their calls
                wait(self.pool_futures, PENDING_TASK_TIMEOUT_SECONDS)
            self.is_open = False


class _Binding(NamedTuple):
    scope: Scope | None  # None while a handler runs, so that the engine's calls and threads are not intercepted
    abort_target: object = None  # the thread or asyncio task from which `CallAborted` reaches whoever waits for it
    abort_class: type[CallAborted] = CallAborted


_binding: ContextVar[_Binding | None] = ContextVar("l2i_binding", default=None)
_dequeued_scope: ContextVar[Scope | None] = ContextVar("l2i_dequeued_scope", default=None)
_queueing_scopes: dict[tuple[int, int], Scope] = {}  # by (id of the queue, id of the item)
_root_scopes: list[Scope] = []
_student_module_ids: list[set[int]] = []
_program_loop = SharedEventLoop()


@contextmanager
def intercept_calls(root_scope: Scope, student: dspy.Module | None = None) -> Iterator[None]:
    """Intercept calls in this block. `root_scope` gets those of user code that belong to no open scope.

    Those include calls that start at a sub-module of `student`, as the calls of a worker from its `__init__` do.
    """
    module_ids = {id(each) for _, each in student.named_sub_modules() if each is not student} if student else set()
    _root_scopes.append(root_scope)
    _student_module_ids.append(module_ids)
    try:
        with _patches.activate():
            yield
    finally:
        root_scope.is_open = False
        _root_scopes.remove(root_scope)
        _student_module_ids.remove(module_ids)
        if not _root_scopes:
            _queueing_scopes.clear()


def bind_predictors(program: dspy.Module, scope: Scope) -> None:
    """Attribute the calls of a private copy `program` to `scope`, however they reach another thread."""
    for _, predictor in program.named_sub_modules(dspy.Predict):
        setattr(predictor, _SCOPE_ATTRIBUTE, lambda: scope)  # a function survives deepcopy


def find_scope(module: object = None) -> Scope | None:
    """Return the scope of the code that runs now or is calling `module`, or None if no compile caused it."""
    binding, dequeued = _binding.get(), _dequeued_scope.get()
    if binding and (binding.scope is None or (binding.abort_target and binding.scope.is_open)):
        return binding.scope
    modules = [*get_caller_modules(), module]
    module_scopes = [getattr(each, _SCOPE_ATTRIBUTE)() for each in modules if hasattr(each, _SCOPE_ATTRIBUTE)]
    scope = next((each for each in (dequeued, *module_scopes) if each and each.is_open), binding and binding.scope)
    while scope and not scope.is_open:
        scope = scope.parent
    is_student_call = any(id(modules[0]) in module_ids for module_ids in _student_module_ids)
    if not scope and (binding or is_student_call or any(hasattr(each, NAME_ATTRIBUTE) for each in modules)):
        return next(reversed(_root_scopes), None)
    return scope


def await_in_scope[T](awaitable: Awaitable[T]) -> T:
    """Return the result of user code's `awaitable`. Every rollout uses the same event loop."""

    async def run_task() -> T:
        _binding.set(binding := _Binding(scope, asyncio.current_task()))
        try:
            return await awaitable
        except BaseException:
            # `gather` leaves the siblings of a failed task running, and their calls would outlive the scope.
            siblings = _find_tasks(binding) & (scope.awaited_tasks if scope else set()) - {asyncio.current_task()}
            for sibling in siblings:
                sibling.cancel()
            await asyncio.gather(*siblings, return_exceptions=True)
            raise

    scope = find_scope()
    return _program_loop.run(run_task())


def _run_bound[T](
    scope: Scope | None, abort_class: type[CallAborted] | None, task: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    token = _binding.set(_Binding(scope, abort_class and current_thread(), abort_class or CallAborted))
    try:
        return task(*args, **kwargs)
    finally:
        _binding.reset(token)


def _find_handler() -> Callable[[LMCall], CallResult] | None:
    if not (scope := find_scope()):
        return None
    binding = _binding.get() or _Binding(None)
    if asyncio._get_running_loop() and (task := asyncio.current_task()):
        scope.awaited_tasks.update(filter(_is_awaited, _find_tasks(binding) - scope.awaited_tasks))
        can_abort = binding.abort_target is task or _is_awaited(task)
    else:
        can_abort = binding.abort_target is current_thread()

    def handle_call(call: LMCall) -> CallResult:
        try:
            return _run_bound(None, None, scope.handle_call, call)
        except CallAborted as abort:
            scope.is_aborted = True
            scope.aborted_calls[request := repr(call.request)] += 1
            if (
                scope.aborted_calls[request] > scope.max_aborted_repeats
                or scope.aborted_calls.total() > MAX_ABORTED_CALLS
            ):
                raise
            if can_abort:
                raise binding.abort_class("The optimizer aborted this LM call.") from abort.__cause__
        # An exception would end a worker, and whoever waits for its result would hang.
        return call.create_result(create_placeholder_reply())

    return handle_call


def _find_tasks(binding: _Binding) -> set[asyncio.Task[Any]]:
    return {task for task in asyncio.all_tasks() if task.get_context().get(_binding) is binding}


def _is_awaited(task: asyncio.Task[Any]) -> bool:
    """Return whether another task waits for `task`, as for the children of `gather`. A worker task has no waiter."""
    graph = asyncio.capture_call_graph(task) if hasattr(asyncio, "capture_call_graph") else None  # from Python 3.14
    return bool(graph and graph.awaited_by)


def _await_tool(original: Any, tool: dspy.Tool, coroutine: Awaitable[Any]) -> Any:
    """Run an async tool of a synchronous agent on the shared loop. DSPy would create a loop for each call."""
    return await_in_scope(coroutine) if find_scope() and not asyncio._get_running_loop() else original(tool, coroutine)


def _submit_to_executor(original: Any, pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A pool may be shared with the host process, so the scope is bound to the task and not to the worker thread."""
    if not (scope := find_scope()):
        return original(pool, task, *args, **kwargs)
    # dspy.Parallel logs each `Exception`.
    is_from_dspy = str(getattr(task, "__module__", "")).startswith("dspy.")
    bound_task = partial(_run_bound, scope, CallAborted if is_from_dspy else _CatchableAbort, task)
    future = _run_bound(None, None, original, pool, bound_task, *args, **kwargs)
    scope.pool_futures.append(future)
    return future


def _submit_to_thread_pool(original: Any, pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    scope = find_scope()
    return original(pool, partial(_run_bound, scope, None, func) if scope else func, *args, **kwargs)


def _start_thread(original: Any, thread: Thread) -> Any:
    def run_thread(scope: Scope, run: Callable[[], None]) -> None:
        with suppress(CallAborted):
            _run_bound(scope, None, run)

    if scope := find_scope():
        thread.run = partial(run_thread, scope, thread.run)  # type: ignore[method-assign]
    return original(thread)


def _put_item(original: Any, queue: Queue[Any], item: Any) -> None:
    if scope := find_scope():
        _queueing_scopes[id(queue), id(item)] = scope
    original(queue, item)


def _get_item(original: Any, queue: Queue[Any]) -> Any:
    """A worker belongs to the scope that queued its current item, while that scope is open."""
    item = original(queue)
    _dequeued_scope.set(_queueing_scopes.pop((id(queue), id(item)), None))
    return item


_THREAD_PATCHES: list[Patch] = [
    (Thread, "start", _start_thread),
    (ThreadPoolExecutor, "submit", _submit_to_executor),
    *((ThreadPool, name, _submit_to_thread_pool) for name in ("apply_async", "_map_async", "imap", "imap_unordered")),
    # These hooks also reach a worker that is already waiting. LifoQueue holds connection pools, not work.
    *((queue_class, "_put", _put_item) for queue_class in (Queue, PriorityQueue)),
    *((queue_class, "_get", _get_item) for queue_class in (Queue, PriorityQueue)),
]
_patches = PatchSet(lambda: [*create_lm_patches(_find_handler, _await_tool), *_THREAD_PATCHES])
