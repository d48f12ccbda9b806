"""Linear Thompson sampling, from "Learning to Instruct: Fine-Tuning a Task-Aware Instruction Optimizer for Black-Box
LLMs". With n rewards in d dimensions, everything here takes O(n d) memory, so no projection is needed.
"""

import numpy as np


def compute_posterior_mean(arms: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Return Eq. 8's mean, (I + Z'Z)^-1 Z'r, through the n x n system Z'(ZZ' + I)^-1 r. `arms` is Z: [n, d]."""
    weights = np.linalg.solve(arms @ arms.T + np.eye(len(arms)), rewards)
    return np.asarray(weights.astype(arms.dtype) @ arms)


def sample_posterior(arms: np.ndarray, rewards: np.ndarray, nu: float, rng: np.random.Generator) -> np.ndarray:
    """Sample exactly from Eq. 8, N(mean, nu (I + Z'Z)^-1): draw from the prior, then correct it by the data."""
    prior = np.sqrt(nu) * rng.standard_normal(arms.shape[1], dtype=np.float32)
    noise = np.sqrt(nu) * rng.standard_normal(len(arms))
    return prior + compute_posterior_mean(arms, rewards - arms @ prior.astype(arms.dtype) - noise)


def sample_top_arms(theta: np.ndarray, count: int, arm_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the `count` of `arm_count` Gaussian arms that maximise z'theta (Algorithm 1, lines 4-5): [count, d].

    The other arms are never sampled. Only an arm's component along theta decides its rank, so the selected arms are
    the largest of `arm_count` scalars, with independent noise in the orthogonal directions.
    """
    unit = (theta / np.linalg.norm(theta)).astype(np.float32)
    projections = np.sort(rng.standard_normal(max(arm_count, count), dtype=np.float32))[: -count - 1 : -1]
    arms = rng.standard_normal((count, len(theta)), dtype=np.float32)
    return np.asarray(arms + np.outer(projections - arms @ unit, unit))


class DirectionSampler:
    """Chooses directions in logit space, from the rewards gathered since the last reset."""

    def __init__(self, dimension: int, nu: float, rng: np.random.Generator) -> None:
        self._dimension, self._nu, self._rng = dimension, nu, rng
        self.reset()

    def reset(self) -> None:
        self.arms = np.zeros((0, self._dimension), dtype=np.float32)
        self.rewards = np.zeros(0)

    def select_arms(self, count: int, arm_count: int) -> np.ndarray:
        return sample_top_arms(
            sample_posterior(self.arms, self.rewards, self._nu, self._rng), count, arm_count, self._rng
        )

    def add_rewards(self, arms: np.ndarray, rewards: np.ndarray) -> None:
        self.arms, self.rewards = np.vstack([self.arms, arms]), np.append(self.rewards, rewards)


def compute_finite_differences(plus: np.ndarray, minus: np.ndarray, epsilon: float) -> np.ndarray:
    """Return each arm's reward: the slope of the score along it (Eq. 4), or 0 if a side has no score."""
    return np.asarray(np.nan_to_num((plus - minus) / (2 * epsilon)))


def estimate_gradient(arms: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Eq. 4, averaged over the arms: [d]."""
    return np.asarray(rewards @ arms / len(arms))
