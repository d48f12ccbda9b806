"""The record of a search: its candidates and their rollouts."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from dspy_l2i.candidate import Candidate, Proposal, Rule
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.program.rendering import normalize

_FAILED = -np.inf


class ScoreMatrix:
    """Rows are proposals and columns are examples. Row 0 is `Candidate()`, the user's own instruction."""

    def __init__(self, example_count: int, score_range: ScoreRange) -> None:
        self.proposals: list[Proposal] = []
        self.rollouts: list[dict[int, Rollout]] = []  # by column; successive halving fills a prefix of each row
        self._example_count, self._score_range = example_count, score_range
        self._rows: list[np.ndarray] = []
        self._row_by_key: dict[Hashable, int] = {}
        self.add_proposal(Proposal(Candidate(), "baseline", 0))

    @property
    def values(self) -> np.ndarray:
        """The scores, with NaN for a pair that has not been evaluated."""
        values = np.array(self._rows)
        return np.where(values == _FAILED, self._score_range.failure_score, values)

    @property
    def best_row(self) -> int:
        return successive_halving.rank_candidates(self.values)[0]

    def add_proposal(self, proposal: Proposal) -> int:
        self._row_by_key[_compute_key(proposal.candidate)] = len(self.proposals)
        self.proposals.append(proposal)
        self.rollouts.append({})
        self._rows.append(np.full(self._example_count, np.nan))
        return len(self.proposals) - 1

    def set_rules(self, row: int, rules: tuple[Rule, ...]) -> None:
        """Replace the provenance of a row's rules, which is known only after their test."""
        proposal = self.proposals[row]
        self.proposals[row] = replace(proposal, candidate=replace(proposal.candidate, rules=rules))

    def add_rollout(self, row: int, column: int, rollout: Rollout) -> None:
        self.rollouts[row][column] = rollout
        if column < self._example_count:  # later columns are the dataset's untraced examples
            self._rows[row][column] = _FAILED if rollout.score is None else rollout.score

    def find_row(self, candidate: Candidate | str) -> int | None:
        return self._row_by_key.get(_compute_key(Candidate(candidate) if isinstance(candidate, str) else candidate))

    def get_instruction(self, row: int) -> str:
        return self.proposals[row].candidate.instruction

    def compute_mean(self, row: int) -> float | None:
        scores = [self._score_range.get_score(rollout) for rollout in self.rollouts[row].values()]
        return float(np.mean(scores)) if scores else None


def _compute_key(candidate: Candidate) -> Hashable:
    return normalize(candidate.instruction), candidate.nearest_demo_count, candidate.shortlists_labels
