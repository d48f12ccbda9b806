"""The part of the budget that one phase of a compile may spend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dspy_l2i.runtime.cost import Cost
from dspy_l2i.runtime.gateway import LMGateway

SAFETY_FACTOR = 2  # a new instruction can lengthen every prompt and reply, or cause a second request in JSON


@dataclass(frozen=True)
class Allowance:
    """Permission to spend whatever remains of the budget, except for `reserved`."""

    gateway: LMGateway
    reserved: Cost = Cost()
    releasable: Cost = Cost()  # the part of `reserved` that the holdout test does not need to show a large gain

    @property
    def available(self) -> Cost:
        return self.gateway.limits - self.reserved - self.gateway.spent

    def reserve(self, cost: Cost) -> "Allowance":
        """Return an allowance that also leaves `cost` unspent."""
        return replace(self, reserved=self.reserved + cost)

    def release(self) -> "Allowance":
        """Return an allowance that may also spend `releasable`."""
        return Allowance(self.gateway, self.reserved - self.releasable)

    def split(self, weights: Sequence[float]) -> Iterator["Allowance"]:
        """Yield one allowance per weight: its share of what is available when it is yielded."""
        for index, weight in enumerate(weights):
            finite = self.available.combine(lambda amount: max(amount, 0) if math.isfinite(amount) else 0)
            yield self.reserve(finite * (1 - weight / sum(weights[index:])))

    def count_affordable(self, task_cost: Cost) -> int:
        """Return how many tasks of `task_cost` fit. Each counts as at least one call."""
        task_cost = replace(task_cost, calls=max(task_cost.calls, 1))
        return int(max(0, (self.available - self.gateway.margin).compute_min_ratio(task_cost)))

    def compute_batch_size(self, max_cost: Cost) -> int:
        """Return how many tasks fit at `SAFETY_FACTOR * max_cost` each.

        The first batch has size 1, so an invalid API key costs one call.
        """
        return max(self.count_affordable(max_cost * SAFETY_FACTOR), 1) if max_cost.calls else 1
