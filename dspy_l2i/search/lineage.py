"""`Lineage`: a candidate that is replaced by each child that wins a paired test."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.context import SearchContext


@dataclass(frozen=True)
class PairedTest:
    row: int  # of the child
    differences: dict[int, float]  # by column, as a share of the metric's range

    @property
    def net_gain(self) -> float:
        return round(sum(self.differences.values()), 9)

    @property
    def loss(self) -> float:
        return -sum(min(difference, 0) for difference in self.differences.values())

    @property
    def fixed_columns(self) -> tuple[int, ...]:
        return tuple(column for column, difference in self.differences.items() if difference > 0)

    @property
    def broken_columns(self) -> tuple[int, ...]:
        return tuple(column for column, difference in self.differences.items() if difference < 0)


class Lineage:
    """`latest` holds the last rollout on each example, by the candidate at `row` or by one of its ancestors.

    `vectors` are the embeddings of `context.examples`.
    """

    def __init__(self, context: SearchContext, vectors: np.ndarray, row: int) -> None:
        self.context, self.vectors, self.row = context, vectors, row
        self.latest: dict[int, Rollout] = dict(context.scores.rollouts[row])
        self.rules = context.get_rules(row)
        self._first_row = row
        self.round_number = context.scores.proposals[-1].round

    @property
    def candidate(self) -> Candidate:
        return self.context.scores.proposals[self.row].candidate

    @property
    def failures(self) -> dict[int, Rollout]:
        is_failure = self.context.evaluator.score_range.is_failure
        return {column: rollout for column, rollout in sorted(self.latest.items()) if is_failure(rollout)}

    def estimate_gain(self) -> float:
        """Return the mean gain since the first candidate, as a share of the range. Selection biases it upwards."""
        first = self.context.scores.rollouts[self._first_row]
        return sum(self._subtract_scores(self.latest[column], each) for column, each in first.items()) / (
            len(first) or 1
        )

    def _subtract_scores(self, child: Rollout, parent: Rollout) -> float:
        score_range = self.context.evaluator.score_range
        scale = max(score_range.upper_bound - score_range.failure_score, 0) or 1.0
        return (score_range.get_score(child) - score_range.get_score(parent)) / scale

    def is_current(self, column: int) -> bool:
        return column in self.context.scores.rollouts[self.row]

    def evaluate_columns(self, columns: Iterable[int], allowance: Allowance) -> None:
        self.context.evaluate_cells([(self.row, column) for column in columns], allowance)
        self.latest |= self.context.scores.rollouts[self.row]

    def add_child(self, candidate: Candidate, origin: str) -> int | None:
        """Return the row of `candidate`, or None if it equals its parent or the user vetoes it."""
        if candidate == self.candidate:
            self.context.screen.rejection_counts["duplicate"] += 1
            return None
        row = self.context.scores.find_row(candidate)
        return self.context.add_candidate(candidate, origin, self.round_number) if row is None else row

    def test_children(self, tests: Sequence[tuple[int, Sequence[int]]], allowance: Allowance) -> list[PairedTest]:
        """Evaluate each (row, columns) in one batch, and compare it with `latest`.

        On a new example, the parent is evaluated only if the child fails, since only then can the child have lost.
        """
        scores, score_range = self.context.scores, self.context.evaluator.score_range
        cells = [(row, column) for row, columns in tests for column in columns]
        self.context.evaluate_cells(cells, allowance)
        cells = [(row, column) for row, column in cells if column in scores.rollouts[row]]
        failed = [column for row, column in cells if score_range.is_failure(scores.rollouts[row][column])]
        self.evaluate_columns([column for column in failed if column not in self.latest], allowance)
        results = []
        for row, columns in tests:
            differences = {}
            for column in filter(scores.rollouts[row].__contains__, columns):
                child = scores.rollouts[row][column]
                if column in self.latest or not score_range.is_failure(child):
                    differences[column] = self._subtract_scores(child, self.latest.get(column, child))
            results.append(PairedTest(row, differences))
        return results

    def advance(self, row: int, evidence_rows: Iterable[int] = ()) -> None:
        """Move to `row`. `evidence_rows` are the children whose edits it combines."""
        self.row, self.rules = row, self.context.get_rules(row)
        for each in (*evidence_rows, row):
            self.latest |= self.context.scores.rollouts[each]

    def sort_by_similarity(self, columns: Iterable[int], anchors: Sequence[int]) -> list[int]:
        columns = list(columns)
        similarity = (self.vectors[columns] @ self.vectors[list(anchors)].T).max(axis=1)
        return [columns[index] for index in np.argsort(-similarity, kind="stable")]

    def report_progress(self, allowance: Allowance, next_phase: str = "") -> None:
        self.context.report_progress(self.row, self.latest.values(), self.round_number, allowance, next_phase)
