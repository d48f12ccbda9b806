"""Thompson sampling over logit directions and over texts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.aio import text_bandit, thompson


def compute_dense_posterior(arms, rewards):
    """Return the mean and the inverse precision matrix of Eq. 8, computed with a dense inverse."""
    inverse = np.linalg.inv(np.eye(arms.shape[1]) + arms.T @ arms)
    return inverse @ arms.T @ rewards, inverse


@given(st.integers(0, 8), st.integers(1, 12), st.integers(0, 1000))
def test_posterior_mean_equals_equation_8(count, dimension, seed):
    rng = np.random.default_rng(seed)
    arms, rewards = rng.standard_normal((count, dimension)), rng.standard_normal(count)
    np.testing.assert_allclose(
        thompson.compute_posterior_mean(arms, rewards), compute_dense_posterior(arms, rewards)[0], atol=1e-9
    )


def test_posterior_samples_have_the_mean_and_covariance_of_equation_8():
    rng = np.random.default_rng(0)
    arms, rewards = rng.standard_normal((3, 5)), rng.standard_normal(3)
    samples = np.array([thompson.sample_posterior(arms, rewards, 0.1, rng) for _ in range(8000)])
    mean, inverse = compute_dense_posterior(arms, rewards)
    np.testing.assert_allclose(samples.mean(axis=0), mean, atol=0.012)
    np.testing.assert_allclose(np.cov(samples.T), 0.1 * inverse, atol=0.005)


def test_top_arms_are_distributed_as_if_all_arms_were_drawn():
    rng, theta = np.random.default_rng(0), np.array([3.0, -1, 0, 2])
    actual = np.array([thompson.sample_top_arms(theta, 2, 50, rng) for _ in range(3000)])
    drawn = rng.standard_normal((3000, 50, 4))
    expected = np.take_along_axis(drawn, np.argsort(-drawn @ theta)[:, :2, None], axis=1)
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.08)
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), atol=0.08)


@pytest.mark.parametrize(("arm_count", "min_cosine"), [(4, 0.7), (1000, 0.85)])
def test_gradient_estimate_aligns_with_a_known_gradient(arm_count, min_cosine):
    rng = np.random.default_rng(0)
    target, sampler = rng.standard_normal(30), thompson.DirectionSampler(30, 0.1, rng)
    for _ in range(20):
        arms = sampler.select_arms(4, arm_count)
        plus, minus = (-((sign * 0.01 * arms - target) ** 2).sum(axis=1) for sign in (1, -1))
        sampler.add_rewards(arms, thompson.compute_finite_differences(plus, minus, 0.01))
    estimate = thompson.estimate_gradient(sampler.arms, sampler.rewards)
    assert estimate @ target > min_cosine * np.linalg.norm(estimate) * np.linalg.norm(target)


def test_observed_scores_override_the_likelihood_prior():
    texts = [f"{verb} the {noun}" for verb in ("reverse", "copy") for noun in ("word", "text", "line", "item")]
    features = text_bandit.compute_features(texts, np.array([-9.0] * 4 + [-1.0] * 4))
    before = text_bandit.predict_scores(features, np.full(8, np.nan))
    after = text_bandit.predict_scores(features, np.array([1, 1, 1, np.nan, 0, 0, 0, np.nan]))
    assert before[3] < before[7]
    assert after[3] > after[7]
