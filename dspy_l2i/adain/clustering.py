"""Detection of well-separated clusters of inputs. `vectors` is [examples, dimensions], of unit length."""

from itertools import combinations

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from dspy_l2i.routing.table import assign_to_centroids

SAMPLE_SIZE = 300
MIN_CLUSTER_SIZE, MIN_CLUSTER_SHARE = 8, 0.1  # smaller clusters join the nearest one
MIN_SIMILARITY_MARGIN = 0.1  # cosine similarity within two clusters, minus that between them
MIN_GAP = 4.5  # standard deviations; the two halves of one Gaussian are 2.7 apart
MAX_OUTLIER_CLUSTERS = 3  # small clusters that do not count towards `max_count`


def find_clusters(vectors: np.ndarray, sample_indices: list[int], max_count: int) -> list[int]:
    """Return each example's cluster, 0 being the largest. Those at `sample_indices` define up to `max_count`."""
    sample = vectors[sample_indices[:SAMPLE_SIZE]].astype(float)
    min_size = max(MIN_CLUSTER_SIZE, MIN_CLUSTER_SHARE * len(sample))
    best = np.zeros(len(vectors), dtype=int)
    if max_count < 2 or len(sample) < 2 * min_size:
        return best.tolist()
    tree, best_rank = linkage(sample, "ward"), (1, 0, 0.0)
    for count in range(2, max_count + MAX_OUTLIER_CLUSTERS + 1):
        labels = fcluster(tree, count, "maxclust")
        large = [sample[labels == label] for label in np.flatnonzero(np.bincount(labels) >= min_size)]
        # A coarse cut can attach part of one task to another, so finer cuts compete after their parts are merged.
        while len(large) > best_rank[0] > 1:
            gap, one, other = _find_closest_pair(large)
            if gap >= MIN_GAP:
                break
            large[one] = np.vstack([large[one], large.pop(other)])
        if not 2 <= len(large) <= max_count:
            continue
        gap = _find_closest_pair(large)[0]
        rank = (len(large), sum(map(len, large)), gap)  # more clusters, then fewer outliers, then a wider gap
        if gap >= MIN_GAP and rank > best_rank:
            clusters = assign_to_centroids(vectors, np.array([each.mean(axis=0) for each in large]))
            sizes = np.bincount(clusters[sample_indices], minlength=len(large))
            if sizes.min() >= min_size:
                best, best_rank = np.argsort(np.argsort(-sizes, kind="stable"))[clusters], rank
    return best.tolist()


def _find_closest_pair(clusters: list[np.ndarray]) -> tuple[float, int, int]:
    """Return the smallest gap between two of `clusters`, and their indices in ascending order."""
    pairs = combinations(range(len(clusters)), 2)
    return min((_compute_gap(clusters[one], clusters[other]), one, other) for one, other in pairs)


def _compute_gap(one: np.ndarray, other: np.ndarray) -> float:
    """Return the distance between two clusters in standard deviations, or 0 if their inputs are too similar."""
    margins = [_compute_margins(one, other), _compute_margins(other, one)]
    gap, deviation = margins[0].mean() + margins[1].mean(), np.sqrt((margins[0].var() + margins[1].var()) / 2)
    return float(gap / max(deviation, 1e-9)) if gap / 2 >= MIN_SIMILARITY_MARGIN else 0.0


def _compute_margins(cluster: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return each example's mean similarity to its own cluster, minus that to the `other`."""
    return np.asarray((cluster @ cluster.sum(axis=0) - 1) / (len(cluster) - 1) - cluster @ other.mean(axis=0))
