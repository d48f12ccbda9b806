"""Sequential, paired tests of whether one program has a higher mean score than another, at a level of 10%.

Binary scores get an exact sign test: its interim tests share 2%, and the final one has 8%. A sign test is invalid for
skewed differences, so other scores get a betting test, which is valid for any bounded scores at any stopping time.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import stats

INTERIM_ALPHA = 0.02
FINAL_ALPHA = 0.08
FIRST_SAMPLE_SIZE = 12
MIN_PAIRS = 5
# The mixture of betting strategies. A large fraction detects a consistent gain soonest, and a small one a noisy gain.
BET_FRACTIONS, MIXTURE_WEIGHTS = np.array([0.15, 0.4, 0.7, 0.98]), np.array([0.1, 0.15, 0.25, 0.5])
INTERVAL_GRID_SIZE = 401


@dataclass(frozen=True)
class Decision:
    is_improved: bool
    is_final: bool  # no more examples are needed
    interval: tuple[float, float]  # 80%, for the mean difference


def compute_sample_sizes(max_pairs: int) -> list[int]:
    """Return the sample sizes at which to test."""
    sizes = [FIRST_SAMPLE_SIZE]
    while sizes[-1] < max_pairs:
        sizes.append(sizes[-1] * 2)
    return [*sizes[:-1], max_pairs]


def evaluate_differences(
    differences: np.ndarray, max_pairs: int, scale: float, worst_cases: Iterable[float] = (), *, is_binary: bool
) -> Decision:
    """Test at one of `compute_sample_sizes(max_pairs)`. `scale` is the width of the metric's range.

    `worst_cases` are lower bounds of differences that could not be measured. A gain must outweigh the negative ones.
    """
    is_last = len(differences) == max_pairs
    alpha = FINAL_ALPHA if is_last else INTERIM_ALPHA / (len(compute_sample_sizes(max_pairs)) - 1)
    penalized = np.append(differences, [loss for loss in worst_cases if loss < 0])
    interval = compute_t_interval(differences, alpha, scale)
    is_futile = interval[1] < 0.02 * scale or _compute_sign_p_value(-differences * is_binary) <= INTERIM_ALPHA
    if is_binary:
        is_improved = _compute_sign_p_value(penalized) <= alpha
    else:
        is_improved = _is_rejected(penalized / scale, 0.0)
        interval = (scale * _find_lower_bound(differences / scale), -scale * _find_lower_bound(-differences / scale))
    return Decision(is_improved, is_improved or is_futile or is_last, interval)


def compute_mean_interval(
    scores: np.ndarray, alpha: float, bounds: tuple[float, float], *, is_binary: bool
) -> tuple[float, float]:
    """Return an interval for the mean of `scores` within `bounds`, with an error rate of `alpha` on each side.

    Scores that are all 0 or the upper bound get Wilson's interval, and others a t interval.
    """
    if is_binary:
        low, high = stats.binomtest(np.count_nonzero(scores), len(scores)).proportion_ci(1 - 2 * alpha, "wilson")
        return float(low * bounds[1]), float(high * bounds[1])
    center = sum(bounds) / 2
    low, high = compute_t_interval(scores - center, alpha, bounds[1] - center)
    return low + center, high + center


def _compute_sign_p_value(differences: np.ndarray) -> float:
    """Return the probability of this many wins under random signs.

    With ties it is the mid-p, because a few discordant pairs would leave half the level unused. That holds the level on
    average over the number of ties.
    """
    if not differences.any():
        return 1.0
    at_least, above = stats.binom.sf((differences > 0).sum() - np.array([1, 0]), np.count_nonzero(differences), 0.5)
    return float(at_least if differences.all() else (at_least + above) / 2)


def _is_rejected(differences: np.ndarray, mean: float) -> bool:
    """Test the hypothesis that the mean of `differences` in [-1, 1] is at most `mean`.

    Under it, the mixture's wealth is a nonnegative supermartingale, so by Ville's inequality it ever grows tenfold with
    a probability of at most 10%.
    """
    returns = (differences.clip(-1, 1) - mean) / (1 + mean)  # at least -1
    log_wealth = np.log1p(np.outer(BET_FRACTIONS, returns)).sum(axis=1) + np.log(MIXTURE_WEIGHTS)
    return bool(np.logaddexp.reduce(log_wealth) >= -np.log(INTERIM_ALPHA + FINAL_ALPHA))


def _find_lower_bound(differences: np.ndarray) -> float:
    means = np.linspace(-1, 1, INTERVAL_GRID_SIZE).round(12)
    return float(means[bisect_left(means, True, lo=1, key=lambda mean: not _is_rejected(differences, mean)) - 1])


def compute_t_interval(differences: np.ndarray, alpha: float, scale: float) -> tuple[float, float]:
    """Return a t interval at level `alpha`. A pseudo-win and a pseudo-loss of weight 1/2 keep its width above 0."""
    count = len(differences) + 1
    mean = differences.sum() / count
    variance = ((differences**2).sum() + scale**2) / count - mean**2
    margin = stats.t.isf(alpha, count - 1) * np.sqrt(variance / count)
    observed = differences.mean()
    return float(max(min(mean - margin, observed), -scale)), float(min(max(mean + margin, observed), scale))
