"""Which instructions to keep, and whether routing or voting among them improves the leave-one-out score."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dspy_l2i.evaluation import successive_halving
from dspy_l2i.routing.table import RoutingTable
from dspy_l2i.routing.voting import WeightedVote

COVERAGE_PRIOR_WEIGHT = 4  # in examples: shrinks the coverage gain of a candidate with few scores
MIN_SURVIVOR_GAIN = 0.1  # of the score range: the coverage gain that advances a candidate regardless of its mean
MIN_MEMBER_GAIN = 0.02
MIN_Z_SCORE = 1.5  # of a more expensive mode's gain; the instructions were selected on the same examples
EXTRA_CALL_PENALTY = 0.05  # of the score range, for each additional call per input


def select_by_coverage(scores: np.ndarray, max_count: int, min_gain: float) -> list[int]:
    """Return the best row, followed greedily by the rows that add most to the best score on each example."""
    rows = [successive_halving.rank_candidates(scores)[0]]
    best, threshold = scores[rows[0]], min_gain * successive_halving.compute_range(scores)
    while len(rows) < max_count:
        surplus = (scores - best).clip(0)
        gains = np.nansum(surplus, axis=1) / (successive_halving.count_evaluated(surplus) + COVERAGE_PRIOR_WEIGHT)
        if gains.max() < threshold:
            break
        rows.append(int(gains.argmax()))
        best = np.fmax(best, scores[rows[-1]])
    return rows


def select_survivors(scores: np.ndarray, max_count: int, keep: int) -> list[int]:
    """Return the rows with the best means, and those that solve examples on which the best row fails."""
    rows = select_by_coverage(scores, keep, MIN_SURVIVOR_GAIN)
    return list(dict.fromkeys([*rows, *successive_halving.select_survivors(scores, max(max_count - len(rows) + 1, 1))]))


def select_members(scores: np.ndarray, keep: int, criterion: str) -> list[int]:
    """Return the final set, the best single row first, from the rows with enough scores to route by."""
    best, counts = successive_halving.rank_candidates(scores)[0], successive_halving.count_evaluated(scores)
    is_sparse = counts < (counts.max() if best else counts[best]) * successive_halving.MIN_EVALUATED_SHARE
    dense = np.where(is_sparse[:, None], np.nan, scores)
    ranking = successive_halving.rank_candidates(dense)
    best = (ranking[0] or best) if is_sparse[best] else best
    rows = select_by_coverage(dense, keep, MIN_MEMBER_GAIN) if criterion == "coverage" else ranking
    return list(dict.fromkeys([best, *rows]))[:keep]


def is_noninferior(scores: np.ndarray, row: int, best_row: int) -> bool:
    """Return whether `row` beats row 0, and `best_row` is not significantly better than `row`."""
    gains = scores[best_row] - scores[row]
    return bool(np.nansum(scores[row] - scores[0]) > 0) and not _is_significant(gains[~np.isnan(gains)])


def _is_significant(gains: np.ndarray, penalty: float = 0.0) -> bool:
    return bool(gains.sum() - penalty * len(gains) > MIN_Z_SCORE * np.sqrt((gains**2).sum()))


@dataclass(frozen=True)
class LeaveOneOutResult:
    scores: dict[str, np.ndarray]  # by mode, cheapest first, on each example that all members have a score for
    routes: list[int]
    mean_voter_count: float = 1.0

    def select_mode(self) -> str:
        best, scale = "single", successive_halving.compute_range(np.array(list(self.scores.values())))
        for mode, scores in self.scores.items():
            penalty = EXTRA_CALL_PENALTY * scale * (self.mean_voter_count - 1) * (mode == "voted")
            if _is_significant(scores - self.scores[best], penalty):
                best = mode
        return best


def evaluate_modes(
    table: RoutingTable, answers: Sequence[Sequence[Hashable | None]] | None, top_k: int
) -> LeaveOneOutResult:
    """Score each mode by leave-one-out. `answers` is [members, examples], or None if the predictor cannot vote."""
    columns = np.flatnonzero(~np.isnan(table.scores).any(axis=0)).tolist()
    count = max(table.neighbour_count, top_k)
    neighbourhoods = [table.find_nearest(table.vectors[column], count, excluded=column)[0] for column in columns]
    routes = [table.select_route(neighbours) for neighbours in neighbourhoods]
    scores = {"single": table.scores[0, columns], "routed": table.scores[routes, columns]}
    if answers is None:
        return LeaveOneOutResult(scores, routes)
    winners, voter_count = [], 0
    for column, neighbours in zip(columns, neighbourhoods, strict=True):
        voters = table.select_voters(neighbours, top_k)
        vote = WeightedVote(table.weights[voters].tolist())
        vote.answers = [answers[voter][column] for voter in voters]
        winners.append(voters[vote.select_by_agreement() or 0])
        voter_count += len(voters)
    return LeaveOneOutResult(scores | {"voted": table.scores[winners, columns]}, routes, voter_count / len(columns))
