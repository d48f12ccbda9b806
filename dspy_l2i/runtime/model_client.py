"""Single attempts at calls to one model on one server, with adaptive concurrency."""

import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from threading import Condition

import dspy

from dspy_l2i.dspy_compat import CallResult, LMCall
from dspy_l2i.program.credentials import strip_credentials
from dspy_l2i.program.rendering import compute_hash
from dspy_l2i.runtime.event_loop import SharedEventLoop

_ENDPOINT_SETTINGS = ("api_base", "base_url", "api_version", "custom_llm_provider")
_engine_loop = SharedEventLoop()  # separate from the programs' loop, which a synchronous call can block


def compute_endpoint_hash(call: LMCall) -> str:
    """Return a hash of the server that `call` goes to, or "" for the provider's default."""
    provider = call.lm.model.partition("/")[0].removesuffix("_chat").upper()
    settings = {name: call.settings.get(name) for name in _ENDPOINT_SETTINGS}
    if not isinstance(call.lm.engine, str):
        settings = {name: getattr(call.lm.engine, "client_options", {}).get(name) for name in _ENDPOINT_SETTINGS}
    elif not any(settings.values()):
        settings = {name: os.environ.get(f"{provider}_{name.upper()}") for name in _ENDPOINT_SETTINGS}
    return compute_hash(strip_credentials(settings)) if any(settings.values()) else ""


class ModelClient:
    """Each transient error halves the concurrency limit, and each reply raises it."""

    def __init__(self, endpoint_hash: str, clock: Callable[[], float], check_open: Callable[[], None]) -> None:
        self.latency = 0.0  # exponential moving average
        self._endpoint_hash, self._clock, self._check_open = endpoint_hash, clock, check_open
        self._concurrency_limit = math.inf
        self._in_flight_count = self._reduction_count = 0
        self._condition = Condition()

    def send(self, call: LMCall) -> CallResult:
        with self._acquire_slot():
            self._check_open()
            start_time = self._clock()
            result = call.send(call.lm.num_retries if call.sample_count > 1 else 0, self._endpoint_hash)
            result = _engine_loop.run(result) if isinstance(result, Awaitable) else result
            if not result.cache_hit:
                with self._condition:
                    self.latency += (self._clock() - start_time - self.latency) * (0.2 if self.latency else 1)
                    self._concurrency_limit += self._concurrency_limit**-0.5
            return result

    @contextmanager
    def _acquire_slot(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._in_flight_count + 1 <= self._concurrency_limit)
            self._in_flight_count += 1
            reduction_count = self._reduction_count
        try:
            yield
        except dspy.LMError as error:
            with self._condition:  # errors of calls that were in flight together reduce the limit once
                if dspy.is_retryable_lm_error(error) and reduction_count == self._reduction_count:
                    self._reduction_count += 1
                    self._concurrency_limit = max(1.0, min(self._concurrency_limit, self._in_flight_count) / 2)
            raise
        finally:
            with self._condition:
                self._in_flight_count -= 1
                self._condition.notify_all()
