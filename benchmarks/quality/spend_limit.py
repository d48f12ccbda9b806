"""One dollar cap on every hosted call of a benchmark command, whichever method makes it."""

from collections.abc import Callable
from threading import Condition

from dspy import lm15

from benchmarks import internals

type Price = tuple[float, float]  # dollars per input token and per output token


class SpendLimitReached(SystemExit):
    """Not an `Exception`, which an optimizer would score as a wrong answer."""


class SpendLimit:
    """A call starts only if its maximum cost fits beside those of the calls in flight."""

    def __init__(self, max_usd: float) -> None:
        self.max_usd, self.spent_usd, self._is_reached = max_usd, 0.0, False
        self._reservations: list[float] = []
        self._condition = Condition()

    def complete(
        self, send: Callable[[lm15.Request], lm15.Response], request: lm15.Request, price: Price
    ) -> lm15.Response:
        """A call without reported usage, such as one that timed out, is charged its maximum."""
        max_input_tokens = len(repr(request).encode())  # a token has at least one byte
        usd = max_usd = internals.compute_usd(price, max_input_tokens, request.config.max_tokens)
        self._reserve(max_usd)
        try:
            response = send(request)
            if response.usage.input_tokens:
                usd = internals.compute_usd(price, response.usage.input_tokens, response.usage.output_tokens or 0)
            return response
        except (lm15.RateLimitError, lm15.AuthError, lm15.InvalidRequestError):  # rejected, and not billed
            usd = 0
            raise
        finally:
            with self._condition:
                self._reservations.remove(max_usd)
                self.spent_usd += usd
                self._condition.notify_all()

    def raise_if_reached(self) -> None:
        if self._is_reached:
            raise SpendLimitReached(
                f"Stopped at ${self.spent_usd:.2f}, as the next call could exceed --usd {self.max_usd:g}. "
                "The finished experiments are saved, and a rerun restarts the interrupted one under a new cap."
            )

    def _reserve(self, usd: float) -> None:
        def is_affordable() -> bool:
            return self.spent_usd + sum(self._reservations) + usd <= self.max_usd

        with self._condition:
            self._condition.wait_for(lambda: is_affordable() or not self._reservations)
            self._is_reached |= not is_affordable()
            self.raise_if_reached()
            self._reservations.append(usd)
