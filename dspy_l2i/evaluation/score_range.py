"""What is known about the range of the metric."""

import math
from dataclasses import dataclass, field

from dspy_l2i.evaluation.rollout import Rollout


@dataclass
class ScoreRange:
    max_score: float | None = None  # the score of a correct prediction, if known
    min_observed: float = 0.0
    max_observed: float = -math.inf
    _nonzero_scores: set[float] = field(default_factory=set)  # the first two

    @property
    def failure_score(self) -> float:
        """The score of a failed rollout: 0, or below every observed score if the metric can be negative."""
        return 2 * self.min_observed

    @property
    def upper_bound(self) -> float:
        """The highest possible score. Without a known one, scores between 0 and 1 are assumed to reach 1."""
        if self.max_score is not None:
            return self.max_score
        return max(self.max_observed, 1.0) if self.max_observed > 0 else self.max_observed

    @property
    def is_binary(self) -> bool:
        """Whether every score so far is either 0 or the maximum."""
        return self._nonzero_scores <= {self.upper_bound}

    def get_score(self, rollout: Rollout) -> float:
        return self.failure_score if rollout.score is None else rollout.score

    def is_max(self, rollout: Rollout) -> bool:
        return rollout.score is not None and rollout.score == self.max_score

    def is_failure(self, rollout: Rollout) -> bool:
        """Return whether a higher score seems possible. Without a known maximum, it does if every score is 0."""
        if rollout.score is None or (self.max_score is None and not self._nonzero_scores):
            return True
        return rollout.score < self.upper_bound

    def update(self, rollout: Rollout) -> None:
        if (score := rollout.score) is None:
            return
        self.min_observed, self.max_observed = min(self.min_observed, score), max(self.max_observed, score)
        if score and len(self._nonzero_scores) < 2:
            self._nonzero_scores.add(score)
        if rollout.is_boolean and score and self.max_score is None:
            self.max_score = 1.0
        if self.max_score is not None and self.max_observed > self.max_score:  # as under class weights
            self.max_score = None
