"""`Cost`: an amount in every budget unit."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """Arithmetic is elementwise. docs/architecture.md lists the steps to add a unit."""

    calls: float = 0.0
    tokens: float = 0.0
    usd: float = 0.0
    seconds: float = 0.0

    def __iter__(self) -> Iterator[float]:
        return iter(vars(self).values())

    def __add__(self, other: "Cost") -> "Cost":
        return self.combine(operator.add, other)

    def __sub__(self, other: "Cost") -> "Cost":
        return self.combine(operator.sub, other)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(amount * factor for amount in self))

    def __truediv__(self, divisor: float) -> "Cost":
        return Cost(*(amount / divisor for amount in self))

    def combine(self, function: Callable[..., float], *others: "Cost") -> "Cost":
        """Apply `function`, such as `max`, to the amounts of each unit."""
        return Cost(*map(function, self, *others))

    def exceeds(self, limit: "Cost") -> bool:
        """Return whether the amount of any unit is above `limit`."""
        return any(map(operator.gt, self, limit))

    def compute_min_ratio(self, cost: "Cost") -> float:
        """Return how many times `cost` fits into this amount, in the unit that is exhausted first."""
        return min((amount / each for amount, each in zip(self, cost, strict=True) if each > 0), default=math.inf)
