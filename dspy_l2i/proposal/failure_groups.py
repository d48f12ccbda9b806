"""Groups of failures that one edit may correct: by confusion, by wrong field, or by similar inputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.program.rendering import normalize
from dspy_l2i.proposal.topics import Topic, flatten_outputs

MIN_CLUSTER_SIZE = 3


@dataclass(frozen=True)
class FailureGroup:
    description: str  # holds no text of an example other than its label
    columns: list[int]  # in descending similarity to the first


def group_failures(
    failures: Mapping[int, Rollout], topics: Collection[Topic], vectors: np.ndarray, max_count: int
) -> list[FailureGroup]:
    """Return up to `max_count` groups, the largest first. Failures without a common cause are split by embedding."""
    causes = {column: _find_cause(rollout, topics) for column, rollout in failures.items()}
    columns_by_cause: dict[str, list[int]] = defaultdict(list)
    for column, (cause, _) in causes.items():
        columns_by_cause[cause].append(column)
    groups = []
    for cause, columns in columns_by_cause.items():
        count = min(max_count * len(columns) // len(failures), len(columns) // MIN_CLUSTER_SIZE)
        for cluster in _split_by_similarity(columns, vectors, max(count, 1)):
            wrong_labels = ", ".join(dict.fromkeys(label for column in cluster for label in causes[column][1]))
            groups.append(FailureGroup(f"{cause} mistaken for {wrong_labels}" if wrong_labels else cause, cluster))
    return sorted(groups, key=lambda group: -len(group.columns))[:max_count]


def _find_cause(rollout: Rollout, topics: Collection[Topic]) -> tuple[str, list[str]]:
    """Return the expected label or the wrong field, and the labels that were given instead.

    The confusions of one expected label form one group, because most pairs of labels have a single failure.
    """
    if rollout.score is None:
        return "invalid output", []
    expected, actual = flatten_outputs(get_labels(rollout.example.example)), flatten_outputs(rollout.prediction)
    paths = list(dict.fromkeys(topic.field for topic in topics))
    for path in paths:
        expected_values, actual_values = expected.get(path, []), actual.get(path, [])
        if sorted(normalize(expected_values)) == sorted(normalize(actual_values)):
            continue
        names = {topic.label: topic.name for topic in topics if topic.field == path}
        if missed := [name for label, name in names.items() if label in set(expected_values) - set(actual_values)]:
            return missed[0], [
                name for label, name in names.items() if label in set(actual_values) - set(expected_values)
            ]
        if len(paths) > 1:
            return f"wrong {path}", []
    return "similar inputs", []


def _split_by_similarity(columns: list[int], vectors: np.ndarray, count: int) -> list[list[int]]:
    """Assign `columns` to `count` anchors, each the farthest from those before it."""
    similarity = vectors[columns] @ vectors[columns].T
    anchors = [0]
    while len(anchors) < count:
        anchors.append(int(similarity[anchors].max(axis=0).argmin()))
    assignments = similarity[anchors].argmax(axis=0)
    clusters = (
        [columns[index] for index in np.argsort(-similarity[anchor], kind="stable") if assignments[index] == number]
        for number, anchor in enumerate(anchors)
    )
    return list(filter(None, clusters))
