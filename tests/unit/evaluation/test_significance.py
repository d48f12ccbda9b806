"""Error rates and stopping rule of the sequential holdout test. `pytest -s` prints the simulated rates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.evaluation import significance

RUN_COUNT = 400


def run_sequential_test(differences, scale=1.0, *, is_binary=True):
    for sample_size in significance.compute_sample_sizes(len(differences)):
        result = significance.evaluate_differences(
            differences[:sample_size], len(differences), scale, is_binary=is_binary
        )
        if result.is_final:
            return result, sample_size
    raise AssertionError("The test must be final at the last sample size.")


def measure_gain_rate(sample_scores, pair_count, max_score=None):
    """Return the share of gains. An unknown `max_score` is the maximum of the holdout and 50 search examples."""
    gain_count = 0
    for seed in range(RUN_COUNT):
        baseline, challenger = sample_scores(np.random.default_rng(seed), pair_count + 50)
        scale = (max_score or max(baseline.max(), challenger.max())) - min(baseline.min(), challenger.min(), 0)
        gain_count += run_sequential_test((challenger - baseline)[:pair_count], scale, is_binary=False)[0].is_improved
    return gain_count / RUN_COUNT


def simulate_tests(pair_count, win_rate, loss_rate):
    draws = (
        np.random.default_rng(seed).choice([1.0, -1, 0], pair_count, p=[win_rate, loss_rate, 1 - win_rate - loss_rate])
        for seed in range(500)
    )
    return [run_sequential_test(differences)[0] for differences in draws]


@pytest.mark.parametrize(("pair_count", "discordant"), [(20, 0.5), (100, 0.2), (400, 0.5)])
def test_false_positive_rate_under_noise_is_at_most_ten_percent(pair_count, discordant):
    assert np.mean([result.is_improved for result in simulate_tests(pair_count, discordant / 2, discordant / 2)]) <= 0.1


@pytest.mark.parametrize("pair_count", [*range(5, 20), 25, 30, 50])
def test_exact_false_positive_rate_is_at_most_ten_percent(pair_count):
    """`probabilities[wins, losses]` is the probability of that state without an earlier false positive."""
    discordant = np.linspace(0.05, 1, 20)
    probabilities, false_positive_rate = np.zeros((pair_count + 1, pair_count + 1, len(discordant))), 0
    probabilities[0, 0] = 1
    for sample_size in range(1, pair_count + 1):
        probabilities = (
            probabilities * (1 - discordant)
            + (np.roll(probabilities, 1, 0) + np.roll(probabilities, 1, 1)) * discordant / 2
        )
        for losses in (
            range(sample_size // 2 + 1) if sample_size in significance.compute_sample_sizes(pair_count) else ()
        ):
            for wins in range(losses + 1, sample_size - losses + 1):
                differences = np.repeat([1.0, -1, 0], [wins, losses, sample_size - wins - losses])
                if significance.evaluate_differences(differences, pair_count, 1.0, is_binary=True).is_improved:
                    false_positive_rate, probabilities[wins, losses] = (
                        false_positive_rate + probabilities[wins, losses],
                        0,
                    )
    assert 0.02 < false_positive_rate.max() <= 0.1


NULLS = {  # (sampler of the baseline's and the challenger's scores, which have equal means; the known maximum)
    "rare zero": (lambda rng, n: (np.full(n, 0.8), (rng.random(n) > 0.05) * 0.8 / 0.95), 1),
    "frequent zero": (lambda rng, n: (np.full(n, 0.5), (rng.random(n) > 0.3) * 0.5 / 0.7), 1),
    "rare maximum": (lambda rng, n: (1.0 * (rng.random(n) < 0.1), np.full(n, 0.1)), 1),
    "lognormal": (lambda rng, n: (rng.lognormal(-1.125, 1.5, n), np.ones(n)), None),
    "pareto": (lambda rng, n: (rng.pareto(2, n), np.ones(n)), None),
    "negative error": (lambda rng, n: (-np.ones(n), -rng.lognormal(-1.125, 1.5, n)), 1e-9),
}


@pytest.mark.parametrize("pair_count", [30, 100])
@pytest.mark.parametrize("name", NULLS)
def test_false_positive_rate_under_a_skewed_null_is_at_most_ten_percent(name, pair_count):
    rate = measure_gain_rate(NULLS[name][0], pair_count, NULLS[name][1])
    print(f"{name}, {pair_count} pairs: {rate:.1%} false gains")
    assert rate <= 0.1


@pytest.mark.parametrize(
    ("gain", "pair_count", "min_power"), [(0.2, 30, 0.8), (0.1, 30, 0.1), (0.1, 100, 0.8), (0.05, 100, 0.1)]
)
def test_gain_in_graded_scores_is_detected_with_the_stated_power(gain, pair_count, min_power):
    def sample_scores(rng, count):  # each has a standard deviation of about 0.2
        return rng.beta(2.5, 2.5, count), rng.beta(5 * (0.5 + gain), 5 * (0.5 - gain), count)

    power = measure_gain_rate(sample_scores, pair_count, 1)
    print(f"graded gain of {gain}, {pair_count} pairs: {power:.1%} power")
    assert power >= min_power


@pytest.mark.parametrize(("gain", "pair_count", "min_power"), [(0.15, 30, 0.5), (0.15, 50, 0.7), (0.05, 300, 0.6)])
def test_gain_in_binary_scores_is_detected_with_the_stated_power(gain, pair_count, min_power):
    power = np.mean([result.is_improved for result in simulate_tests(pair_count, gain + 0.05, 0.05)])
    print(f"binary gain of {gain}, {pair_count} pairs: {power:.1%} power")
    assert power >= min_power


@given(st.lists(st.floats(-1, 1), min_size=5, max_size=60))
def test_betting_interval_contains_the_mean_and_agrees_with_the_decision(differences):
    result = significance.evaluate_differences(np.array(differences), len(differences), 1.0, is_binary=False)
    assert result.interval[0] <= np.mean(differences) <= result.interval[1]
    assert result.is_improved == (result.interval[0] >= 0)


def test_ten_point_gain_is_usually_detected_and_covered_by_the_interval():
    results = simulate_tests(100, 0.15, 0.05)
    power = np.mean([result.is_improved for result in results])
    print(f"binary gain of 0.1, 100 pairs: {power:.1%} power")
    assert power >= 0.7
    assert np.mean([result.interval[0] <= 0.1 <= result.interval[1] for result in results]) >= 0.8


@pytest.mark.parametrize("sign", [1, -1])
def test_clear_difference_stops_at_the_first_interim_sample_size(sign):
    result, sample_size = run_sequential_test(np.full(200, float(sign)))
    assert (result.is_improved, sample_size) == (sign > 0, significance.FIRST_SAMPLE_SIZE)
    assert result.interval[0] < result.interval[1]


@given(st.lists(st.sampled_from([-1, -0.5, 0, 0.25, 1.0]), min_size=5, max_size=40), st.sampled_from([2**-20, 128]))
def test_decision_is_invariant_to_the_metric_scale(differences, scale):
    unscaled, scaled = (
        run_sequential_test(np.array(differences), is_binary=False),
        run_sequential_test(np.array(differences) * scale, scale, is_binary=False),
    )
    assert (unscaled[0].is_improved, unscaled[1]) == (scaled[0].is_improved, scaled[1])
