"""Weighted voting among answers (section 3.4 of the AdaIn paper). An answer is any hashable key."""

from collections.abc import Hashable, Sequence

import numpy as np


class WeightedVote:
    """Voters append to `answers` in the order of `weights`. None is an abstention."""

    def __init__(self, weights: Sequence[float], *, early_stop: bool = True) -> None:
        self.weights, self.early_stop = list(weights), early_stop
        self.answers: list[Hashable | None] = []

    @property
    def is_open(self) -> bool:
        """Whether another voter must be asked. With `early_stop`, not once the rest cannot change the winner."""
        remaining = self.weights[len(self.answers) :]
        first, second, *_ = [*sorted(self._sum_weights().values(), reverse=True), 0.0, 0.0]
        return bool(remaining) and not (self.early_stop and first - second > sum(remaining))

    def get_first_voters(self) -> list[int]:
        """Return the index of the first voter of each distinct answer."""
        return [self.answers.index(answer) for answer in self._sum_weights()]

    def select_by_agreement(self) -> int | None:
        """Return the first voter of the answer with the most weight, or None if all abstained."""
        totals = self._sum_weights()
        return self.answers.index(max(totals, key=totals.__getitem__)) if totals else None

    def select_by_likelihood(self, log_likelihoods: np.ndarray) -> int:
        """Eq. 4. `log_likelihoods` is log P(answer | instruction): [voters asked, distinct answers]."""
        weights = np.array(self.weights[: len(log_likelihoods)])
        return self.get_first_voters()[int((weights @ log_likelihoods).argmax())]

    def _sum_weights(self) -> dict[Hashable, float]:
        totals: dict[Hashable, float] = {}
        for answer, weight in zip(self.answers, self.weights, strict=False):
            if answer is not None:
                totals[answer] = totals.get(answer, 0.0) + weight
        return totals
