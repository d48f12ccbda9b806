"""The interface between the shared search loop and an optimizer's algorithm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dspy_l2i.candidate import Policy
from dspy_l2i.report.schema import Routing, StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.context import SearchContext


@dataclass(frozen=True)
class Schedule:
    """How an algorithm divides its allowance into rounds."""

    round_count: int | None  # None: one round per doubling of the affordable rollouts from `base_rollouts`
    validation_size: int | None  # evaluate every candidate on this many examples; None selects successive halving
    base_rollouts: int
    min_rounds: int
    max_rounds: int
    proposal_factor: float  # proposals per round, divided by the square root of its rollouts

    def count_rounds(self, rollout_count: int) -> int:
        doublings = round(math.log2(max(rollout_count, 1) / self.base_rollouts))
        return self.round_count or min(max(doublings, self.min_rounds), self.max_rounds)

    def count_proposals(self, rollout_count: int) -> int:
        return min(max(round(self.proposal_factor * math.sqrt(rollout_count)), 2), 24)


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    count: int  # of all rounds
    proposal_count: int  # how many new candidates the round can evaluate
    first_new_row: int  # this row and all later ones have not competed yet
    allowance: Allowance  # for this round and all later ones


@dataclass(frozen=True)
class Selection:
    """The result of a search."""

    policy: Policy
    rows: Sequence[Sequence[int]]  # for each algorithm of the search, the rows that `policy` uses
    routing: Routing | None = None
    note: str = ""  # for the report


class Algorithm(Protocol):
    """Searches one `SearchContext`."""

    context: SearchContext

    def run(self, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
        """Search. `seeds` are (instruction, origin) pairs that compete with the first proposals."""


class RoundAlgorithm(Algorithm, Protocol):
    """An algorithm whose rounds `loop.run_search` drives."""

    schedule: Schedule

    def run_round(self, current: Round) -> None:
        """Add candidates to the context, call `loop.evaluate_proposals`, and learn from the scores."""

    def select_survivors(self, scores: np.ndarray, max_count: int) -> list[int]:
        """Return the rows that advance to the next rung of successive halving."""


@dataclass(frozen=True)
class Search:
    """How an optimizer tunes one predictor: an algorithm per cluster of inputs, and how to combine their results."""

    algorithms: Sequence[Algorithm]
    build_selection: Callable[[], Selection]  # makes no LM call, and works at any point of the search
    starts_from_baseline: bool = False  # it leaves the result of an earlier compile only for one that scores higher


type SearchFactory = Callable[[SearchContext, Allowance], Search]
