"""Successive halving on `scores`: [candidates, examples], with NaN for a pair that has not been evaluated.

Every candidate is evaluated on a prefix of one order of the examples, so comparisons are paired. Row 0 adds nothing.
"""

from collections.abc import Sequence

import numpy as np

PRIOR_WEIGHT = 2.0  # in examples: the shrinkage of a candidate's mean towards the mean of all candidates
ELIMINATION_Z_SCORE = 2.0
PAIRED_ELIMINATION_Z_SCORE = 2.3  # six losses without a win
MIN_EVALUATED_SHARE = 0.5  # of the largest evaluated count; a candidate below it is too uncertain to return


def estimate_means(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's mean and its standard error, adjusted for the difficulty of its examples."""
    is_known = ~np.isnan(scores)
    if not is_known.any():
        return np.zeros(len(scores)), np.ones(len(scores))
    columns = is_known.any(axis=0)
    is_known, values = is_known[:, columns], np.nan_to_num(scores[:, columns])
    counts = is_known.sum(axis=1)
    prior_mean = (values.sum(axis=1)[counts > 0] / counts[counts > 0]).mean()
    example_effects = np.zeros(is_known.shape[1])
    for _ in range(8):
        sums = ((values - example_effects) * is_known).sum(axis=1)
        means = (sums + PRIOR_WEIGHT * prior_mean) / (counts + PRIOR_WEIGHT)
        example_effects = ((values - means[:, None]) * is_known).sum(axis=0) / (is_known.sum(axis=0) + 1)
    noise = max((values - means[:, None] - example_effects)[is_known].std(), compute_range(scores) / 4)
    return means, noise / np.sqrt(counts + PRIOR_WEIGHT)


def compute_range(scores: np.ndarray) -> float:
    """Return the width of the observed scores, or 1 if it is 0."""
    observed = scores[~np.isnan(scores)]
    return float(np.ptp(observed)) or 1.0 if observed.size else 1.0


def count_evaluated(scores: np.ndarray) -> np.ndarray:
    return np.asarray((~np.isnan(scores)).sum(axis=1))


def rank_candidates(scores: np.ndarray) -> list[int]:
    """Return the evaluated rows by lower confidence bound. Row 0 is first unless the best row beats it when paired."""
    means, errors = estimate_means(scores)
    counts = count_evaluated(scores)
    order = [int(row) for row in np.argsort(errors / 2 - means, kind="stable") if counts[row]]
    if order and np.nansum(scores[order[0]] - scores[0]) <= 0 < counts[0]:
        order = [0, *(row for row in order if row)]
    return order or [0]


def select_survivors(scores: np.ndarray, max_count: int) -> list[int]:
    """Return the best row, and up to `max_count - 1` rows that are not significantly worse.

    The estimated means alone would eliminate a row after two losses, so its paired differences must agree.
    """
    means, errors = estimate_means(scores)
    best, *others = rank_candidates(scores)
    is_close = means[best] - means < ELIMINATION_Z_SCORE * np.hypot(errors[best], errors)
    deficits = np.nan_to_num(scores[best] - scores)
    is_close |= deficits.sum(axis=1) < PAIRED_ELIMINATION_Z_SCORE * np.linalg.norm(deficits, axis=1)
    rows = sorted((row for row in others if is_close[row]), key=lambda row: -(means[row] + errors[row] / 2))
    return [best, *rows][:max_count]


def compute_rung_sizes(candidate_count: int) -> list[int]:
    """Return the number of candidates in each rung: all of them, then half as many each time, down to two."""
    sizes = [candidate_count]
    while sizes[-1] > 2:
        sizes.append((sizes[-1] + 1) // 2)
    return sizes


def compute_affordable_prefix(evaluated_counts: Sequence[int], rollout_count: int, limit: int) -> int:
    """Return the longest prefix of the examples, up to `limit`, that `rollout_count` rollouts complete for all rows."""
    required = np.maximum(np.arange(limit + 1)[:, None] - np.asarray(evaluated_counts), 0).sum(axis=1)
    return int(np.searchsorted(required, rollout_count, side="right")) - 1
