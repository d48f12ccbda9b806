"""Detection of failures that concern the whole run and not one example."""

from collections.abc import Callable

import dspy

from dspy_l2i.errors import ProgramError
from dspy_l2i.evaluation.rollout import KeyedExample, Rollout
from dspy_l2i.program.credentials import CredentialRedactor
from dspy_l2i.program.rendering import truncate

MAX_CONSECUTIVE_FAILURES = 6

type Job = tuple[dspy.Module, KeyedExample]


class FailureMonitor:
    """Records failed rollouts, and raises if the program, or the provider from the start, fails on every example."""

    def __init__(self, redactor: CredentialRedactor) -> None:
        self.messages: dict[str, tuple[KeyedExample, str]] = {}  # by example key
        self.unparsed_count = 0
        self._redactor = redactor
        self._last_success: Job | None = None
        self._recent_errors: dict[str, Exception] = {}  # by example key, since the last success

    def record(self, job: Job, rollout: Rollout) -> None:
        key, error = rollout.example.key, rollout.error
        if error is not None:
            self.messages.setdefault(key, (rollout.example, self.describe_error(error)))
            if not (self._last_success and isinstance(error, dspy.LMError)):
                self._recent_errors[key] = error
        elif rollout.score is None:
            self.unparsed_count += not rollout.is_replay
        else:
            self._last_success, self._recent_errors = job, {}

    def check_program(self, replay: Callable[[Job], list[Rollout]], max_failures: int) -> None:
        """Raise after `max_failures` consecutive errors, unless a free replay of a job that succeeded still does."""
        if len(self._recent_errors) < max(max_failures, 1):
            return
        error = next(iter(self._recent_errors.values()))
        if isinstance(error, dspy.LMError):
            raise error
        if not self._last_success or any(rollout.error for rollout in replay(self._last_success)):
            count, cause = len(self._recent_errors), self.describe_error(error)
            raise ProgramError(f"The program or its metric failed on all {count} examples tried: {cause}") from error
        self._recent_errors = {}  # one candidate caused the errors

    def describe_error(self, error: BaseException, max_chars: int | None = 400) -> str:
        return truncate(self._redactor.redact(f"{type(error).__name__}: {error}"), max_chars)
