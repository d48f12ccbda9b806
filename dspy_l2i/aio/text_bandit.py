"""Linear Thompson sampling on features of the decoded texts: a bag of words, and the likelihood of the labels.

A few dozen rewards cannot estimate a direction among 49,152 logits, but the score depends on an arm only through its
text. So more arms are decoded than evaluated, and Eq. 8 runs on these features.
"""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from dspy_l2i.aio.thompson import compute_posterior_mean, sample_posterior

HASH_BUCKETS = 512
LIKELIHOOD_PRIOR = 0.7  # the prior slope of the standardized score on the standardized likelihood
WORD_SCALE = 1.5


def compute_features(texts: Sequence[str], likelihoods: np.ndarray) -> np.ndarray:
    """Return [texts, 2 + HASH_BUCKETS]: standardized likelihood, a constant, and a unit bag of words."""
    words = np.zeros((len(texts), HASH_BUCKETS))
    for row, text in enumerate(texts):
        words[row, [zlib.crc32(word.encode()) % HASH_BUCKETS for word in re.findall(r"\w+", text.casefold())]] = 1
    words *= WORD_SCALE / np.linalg.norm(words, axis=1, keepdims=True).clip(1)
    return np.column_stack([standardize(likelihoods), np.ones(len(texts)), words])


def standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0) if len(values) else values


def predict_scores(
    features: np.ndarray, scores: np.ndarray, nu: float = 0.0, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Return each text's standardized score given the known `scores`: a posterior sample if `rng`, else the mean."""
    is_known = ~np.isnan(scores)
    prior = LIKELIHOOD_PRIOR * features[:, 0]
    residuals = standardize(scores[is_known]) - prior[is_known]
    theta = (
        compute_posterior_mean(features[is_known], residuals)
        if rng is None
        else sample_posterior(features[is_known], residuals, nu, rng)
    )
    return np.asarray(prior + features @ theta)
