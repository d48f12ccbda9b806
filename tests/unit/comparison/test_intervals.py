"""Coverage of the 95% intervals that `compare` reports. Run with `-s` to print the rates."""

import numpy as np
import pytest

from dspy_l2i.comparison.result import ALPHA
from dspy_l2i.evaluation.significance import compute_mean_interval, compute_t_interval

RUN_COUNT = 400
MIN_COVERAGE = 0.91
DISTRIBUTIONS = {  # values and their probabilities
    "binary, 0.5": ([0, 1], [0.5, 0.5]),
    "binary, 0.9": ([0, 1], [0.1, 0.9]),
    "graded": ([0.2, 0.5, 0.7, 1], [0.1, 0.3, 0.4, 0.2]),
    "graded, with rare zeros": ([0, 0.9], [0.05, 0.95]),
}


@pytest.mark.parametrize("size", [20, 100])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_intervals_cover_the_true_score_and_difference(name, size):
    (values, probabilities), rng = DISTRIBUTIONS[name], np.random.default_rng(0)
    mean, samples = np.dot(values, probabilities), rng.choice(values, (RUN_COUNT, size), p=probabilities)
    baselines = np.where(rng.random(samples.shape) < 0.1, 0, samples)  # the true difference is a tenth of the mean
    scores = [compute_mean_interval(each, ALPHA, (0, 1), is_binary=values == [0, 1]) for each in samples]
    differences = [compute_t_interval(each, ALPHA, 1) for each in samples - baselines]
    rates = [
        np.mean([low <= expected <= high for low, high in intervals])
        for intervals, expected in ((scores, mean), (differences, mean / 10))
    ]
    print(f"{name}, {size} examples: score {rates[0]:.3f}, difference {rates[1]:.3f}")
    assert min(rates) >= MIN_COVERAGE
    assert np.median(np.diff(scores)) < 2.2 / np.sqrt(size)
