"""Retries of provider errors, and the distinction between an outage and an input that always fails."""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Event

import dspy
from tenacity import RetryCallState, Retrying, retry_if_exception

from dspy_l2i.dspy_compat import LMCall
from dspy_l2i.runtime.interception import CallAborted

MAX_INITIAL_INPUTS = 3  # that may fail before a model has replied to any
MIN_ATTEMPTS = 4  # before an input is suspected of causing a transient error
MAX_STREAK_PROBABILITY = 1e-5  # of that many consecutive transient errors, below which the input is suspected
_OVERFLOW = re.compile(r"context (length|size|window)|too long", re.IGNORECASE)  # wordings of self-hosted servers
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)


@dataclass(frozen=True)
class Timing:
    """The clock and retry delays of a compile, in seconds."""

    clock: Callable[[], float] = time.monotonic
    initial_delay: float = 0.5  # doubles with each failure
    max_delay: float = 20.0
    retry_timeout: float = 120.0


class InputError(Exception):
    """The provider error in `args[0]` is caused by one input, so it fails one example and not the run."""


class OutageError(Exception):
    """The provider error in `args[0]` makes the model unusable."""


class RetryPolicy:
    """Classifies the errors of one model as transient, caused by the input, or an outage."""

    def __init__(self, timing: Timing, closed: Event, get_deadline: Callable[[], float]) -> None:
        self.probe: LMCall | None = None  # a call that succeeded
        self._timing, self._closed, self._get_deadline = timing, closed, get_deadline
        self._success_count = self._transient_count = 0
        self._input_errors: set[tuple[str, type]] = set()  # (owner, error class)

    def run[T](self, call: LMCall, owner: str, send: Callable[[], T], send_probe: Callable[[LMCall], object]) -> T:
        """Return the result of `send`, which makes one attempt at `call`. `owner` identifies the input.

        If an error persists for longer than the model's rate of transient errors explains, `send_probe` resends a call
        that succeeded. If that succeeds and `call` fails again, the input is the cause.

        Raises:
            InputError: The input causes the error.
            OutageError: The model is unavailable.
        """
        failure_times: list[float] = []

        def attempt() -> T:
            try:
                return send()
            except dspy.LMError as error:
                failure_times.append(self._timing.clock())
                if _is_overflow(error) or (owner, type(error)) in self._input_errors:
                    raise InputError(error) from None
                # DSPy retries each of several samples alone. A retry here would pay again for the earlier ones.
                is_transient = dspy.is_retryable_lm_error(error) and call.sample_count == 1
                if not self.probe:
                    self._check_first_error(error, call, failure_times, is_transient)
                elif is_transient and not self._is_persistent(error, failure_times):
                    raise
                else:
                    send_probe(self.probe)
                    if is_transient:
                        with suppress(type(error)):
                            return send()
                self._input_errors.add((owner, type(error)))
                raise InputError(error) from None

        wait = partial(self._compute_delay, failure_times)
        try:
            result = Retrying(self._sleep, wait=wait, retry=retry_if_exception(dspy.is_retryable_lm_error))(attempt)
        except dspy.LMError as error:
            raise OutageError(error) from None
        self._success_count += 1
        self._transient_count += len(failure_times)
        return result

    def _is_persistent(self, error: dspy.LMError, failure_times: list[float]) -> bool:
        error_rate = (self._transient_count + 0.2) / (self._transient_count + self._success_count + 2)
        is_unlikely = len(failure_times) >= MIN_ATTEMPTS and error_rate ** len(failure_times) < MAX_STREAK_PROBABILITY
        elapsed = failure_times[-1] - failure_times[0]
        is_past_timeout = elapsed + (error.retry_after or 0) > self._timing.retry_timeout
        return is_unlikely or is_past_timeout or elapsed > self._timing.retry_timeout / 2

    def _check_first_error(
        self, error: dspy.LMError, call: LMCall, failure_times: list[float], is_transient: bool
    ) -> None:
        """Handle an error of a model that has never replied. Return if the next input should decide its cause."""
        is_last_input = len(self._input_errors) + 1 >= MAX_INITIAL_INPUTS
        if isinstance(error, dspy.LMRateLimitError) and is_transient:
            if is_last_input or not self._is_persistent(error, failure_times):
                raise error
        elif is_transient and len(failure_times) <= call.lm.num_retries:
            raise error
        elif not isinstance(error, dspy.LMInvalidRequestError) or error.status == 404:
            may_be_input = isinstance(error, dspy.LMServerError) or is_timeout(error)
            may_be_input |= error.status not in (None, 401, 402, 404) and not isinstance(error, dspy.LMBillingError)
            if is_last_input or not may_be_input:
                raise OutageError(error)
        elif isinstance(error, dspy.LMUnsupportedModelError):
            raise OutageError(error)

    def _compute_delay(self, failure_times: list[float], state: RetryCallState) -> float:
        error: dspy.LMError = state.outcome and state.outcome.exception()
        timing, attempt = self._timing, state.attempt_number - 1
        backoff = min(timing.initial_delay * 2 ** min(attempt, 20), timing.max_delay)
        delay: float = max(error.retry_after or 0, backoff * random.SystemRandom().uniform(0.5, 1))
        retry_time = timing.clock() + delay
        if retry_time - failure_times[0] > timing.retry_timeout:
            raise OutageError(error)
        if retry_time > self._get_deadline():  # a single error at the deadline is not an outage
            raise OutageError(error) if attempt else CallAborted
        return delay

    def _sleep(self, seconds: float) -> None:
        self._closed.wait(seconds)


def is_timeout(error: BaseException) -> bool:
    """Return whether the request may have been processed, and billed, although no reply arrived in time."""
    is_read_timeout = isinstance(error, dspy.LMTransportError) and bool(_TIMEOUT.search(repr(error.__cause__)))
    return is_read_timeout or isinstance(error, dspy.LMTimeoutError)


def _is_overflow(error: dspy.LMError) -> bool:
    has_overflow_message = isinstance(error, dspy.LMInvalidRequestError) and bool(_OVERFLOW.search(str(error)))
    return has_overflow_message or isinstance(error, dspy.ContextWindowExceededError)
