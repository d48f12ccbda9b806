"""The caps of a compile, and records of its expected and actual spend."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dspy_l2i.errors import BudgetError
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.validation import validate_fields

DEFAULT_CALLS = 600
MAX_CALLS = 1_000_000
Cap = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Budget:
    """Caps on one `compile` or `compare`, over every LM that it calls. With no cap given, the cap is 600 calls.

    `calls` is never exceeded. The other caps refuse a call that is expected to exceed them, so they can be exceeded
    only by what the calls in flight take beyond the largest earlier call.

    Args:
        calls: The maximum number of answered LM calls, up to 1,000,000.
        tokens: The maximum number of input and output tokens.
        usd: The maximum cost in dollars. The price of every LM must be known.
        seconds: The maximum wall time.

    Raises:
        BudgetError: A cap is not a positive, finite number.
    """

    calls: Annotated[Cap, Field(le=MAX_CALLS)] | None = None
    tokens: Cap | None = None
    usd: Cap | None = None
    seconds: Cap | None = None

    def __post_init__(self) -> None:
        validate_fields(self, BudgetError)
        if not any(vars(self).values()):
            object.__setattr__(self, "calls", DEFAULT_CALLS)

    def get_limits(self) -> Cost:
        """Return the caps, with infinity for each unit that has none."""
        return Cost(**{unit: float(cap or math.inf) for unit, cap in vars(self).items()})


@dataclass
class Spend:
    """The cost of one model. Replies from DSPy's cache or the run directory count only in `cached_calls`."""

    calls: int = 0
    cached_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0  # None if the price is unknown
    tokens_estimated: bool = False  # the provider reported no usage
    timed_out_attempts: int = 0  # not counted in `calls`, although the provider may bill them


@dataclass(frozen=True)
class Estimate:
    """`calls` is an upper bound. `tokens` and `usd` are the expected cost of those calls; None is an unknown price."""

    calls: int
    tokens: int
    usd: float | None

    def __str__(self) -> str:
        return f"At most {self.calls:,} calls: about {self.tokens:,} tokens, {format_usd(self.usd)}."


def format_usd(usd: float | None) -> str:
    if usd is None:
        return "price unknown"
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:,.2f}"
