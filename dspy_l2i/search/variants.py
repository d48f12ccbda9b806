"""The paired test of a change that affects every input, such as a shortlist or a number of demos."""

from collections.abc import Iterable, Sequence

from dspy_l2i.candidate import Candidate
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.lineage import Lineage, PairedTest

MIN_GAIN = 0.03  # of the metric's range
FIRST_BATCH_SIZE = 6


def try_variant(
    lineage: Lineage, variant: Candidate, origin: str, columns: Sequence[int], min_gain: float, allowance: Allowance
) -> PairedTest | None:
    """Advance to `variant` if it gains `min_gain` examples on `columns`. Failures go first, to stop early.

    A test that the budget ends early counts each untested example as lost.
    """
    failed = lineage.failures.keys() & set(columns)
    columns = sorted(columns, key=lambda column: column not in failed)
    if len(failed) < min_gain or not columns or (row := lineage.add_child(variant, origin)) is None:
        return None
    size = FIRST_BATCH_SIZE
    while True:
        [test] = lineage.test_children([(row, columns[:size])], allowance)
        expected_fixes = len(test.fixed_columns) / size * max(len(failed) - size, 0)
        if len(test.differences) < len(columns[:size]):  # the allowance is spent
            max_loss = _count_breakable_columns(lineage, set(columns) - test.differences.keys())
            if test.differences and test.net_gain - max_loss >= min_gain:
                lineage.advance(row)
            return test
        if test.net_gain + expected_fixes < min_gain:
            return test
        if size >= len(columns):
            lineage.advance(row)
            return test
        size *= 2


def _count_breakable_columns(lineage: Lineage, columns: Iterable[int]) -> int:
    """Return how many of the evaluated `columns` have a score that can still fall."""
    score_range = lineage.context.evaluator.score_range
    return sum(score_range.get_score(lineage.latest[column]) > score_range.failure_score for column in columns)
