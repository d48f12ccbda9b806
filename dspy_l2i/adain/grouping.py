"""Groups of similar examples (section 3.2 of the AdaIn paper). `vectors` is [examples, dimensions], of unit length."""

import numpy as np

SOLVER_WEIGHT = 0.5  # relative to the embedding, so that solver profiles reorder only near examples


def compute_solver_profiles(scores: np.ndarray) -> np.ndarray:
    """Return a unit vector per example of each instruction's score minus its mean. An unknown score gives 0."""
    counts = (~np.isnan(scores)).sum(axis=1, keepdims=True).clip(1)
    profiles = np.nan_to_num(scores - np.nansum(scores, axis=1, keepdims=True) / counts).T
    return np.asarray(profiles / np.linalg.norm(profiles, axis=1, keepdims=True).clip(1e-9))


def compute_features(vectors: np.ndarray, scores: np.ndarray, grouping: str, rng: np.random.Generator) -> np.ndarray:
    """Return points whose dot product is the similarity of two examples."""
    if grouping == "random":
        return np.asarray(rng.standard_normal(vectors.shape) / np.sqrt(vectors.shape[1]))
    if grouping == "embedding":
        return vectors
    # Until instructions have been scored, and among equal profiles, only the embedding distinguishes examples.
    text, solvers = (1.0, SOLVER_WEIGHT) if grouping == "both" else (0.05, 1.0)
    return np.hstack([text * vectors, solvers * compute_solver_profiles(scores)])


def compute_error_weights(scores: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return each example's error from 0 to 1: the mean over its three nearest evaluated examples."""
    is_evaluated = ~np.isnan(scores).all(axis=0)
    if not is_evaluated.any():
        return np.ones(len(vectors))
    best = np.nanmax(scores[:, is_evaluated], axis=0)
    errors = (best.max() - best) / np.ptp(best) if np.ptp(best) else np.ones(len(best))
    similarity = vectors @ vectors[is_evaluated].T
    nearest = np.argsort(-similarity, axis=1, kind="stable")[:, :3]
    return np.asarray(errors[nearest].mean(axis=1))


def sample_anchors(points: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """Draw anchors by weight, each preferably far from those before it."""
    chosen: list[int] = []
    distance = np.ones(len(points))
    for _ in range(min(count, len(points))):
        sampling_weights = (weights + 0.02) * distance**2 + 1e-12
        sampling_weights[chosen] = 0
        chosen.append(int(rng.choice(len(points), p=sampling_weights / sampling_weights.sum())))
        squared_distance = ((points - points[chosen[-1]]) ** 2).sum(axis=1)
        distance = squared_distance if len(chosen) == 1 else np.minimum(distance, squared_distance)
    return chosen


def sort_by_similarity(points: np.ndarray, anchor: int) -> list[int]:
    """Return all examples: `anchor`, and then the others in descending similarity."""
    similarity = points @ points[anchor]
    similarity[anchor] = np.inf
    return list(np.argsort(-similarity, kind="stable").tolist())
