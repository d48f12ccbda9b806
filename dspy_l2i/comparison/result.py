"""`Comparison`: the result of `compare`, and its table."""

import textwrap
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from dspy_l2i.evaluation.significance import compute_t_interval
from dspy_l2i.runtime.budget import Spend, format_usd

ALPHA = 0.025  # on each side of an interval
_HEADERS = ("Program", "LM", "Score [95%]", "Difference [95%]", "Tokens in + out", "$ per 1,000", "Latency")
_TEXT_COLUMN_COUNT = 2
_NOTE_WIDTH = 110


@dataclass(frozen=True)
class ComparisonRow:
    """The results of one program under one LM. Tokens, dollars and latency exclude the metric.

    Attributes:
        program: The program's name.
        lm: The LM's name.
        score: The mean of `scores`.
        interval: The 95% interval of `score`.
        input_tokens: The mean for one input.
        output_tokens: The mean for one input.
        tokens_estimated: Whether the provider omitted the usage of a call.
        usd_per_1000: The dollars for 1,000 inputs, or None if a price is unknown.
        latency: The median seconds for one input, or None if every run raised.
        failed_count: The number of examples on which the program or metric raised, or a reply was unparsable.
        scores: The score on each example of `Comparison.indices`.
        difference: `score` minus that of the baseline row, or None in that row.
        difference_interval: The paired 95% interval of `difference`.
    """

    program: str
    lm: str
    score: float
    interval: tuple[float, float]
    input_tokens: float
    output_tokens: float
    tokens_estimated: bool
    usd_per_1000: float | None
    latency: float | None
    failed_count: int
    scores: list[float] = field(repr=False)
    difference: float | None = None
    difference_interval: tuple[float, float] | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, and `comparison[program, lm]` is a row.

    Attributes:
        rows: One for each program under each LM.
        indices: The positions in `devset` of the examples on which every row was run.
        devset_size: The number of examples that were given.
        score_bounds: The lowest and highest score that the intervals assume.
        spend: What the comparison cost, by model, with the metric's calls.
        notes: Failures, and anything else that qualifies the figures.
    """

    rows: list[ComparisonRow]
    indices: list[int]
    devset_size: int
    score_bounds: tuple[float, float]
    spend: dict[str, Spend]
    notes: list[str]

    def __getitem__(self, names: tuple[str, str]) -> ComparisonRow:
        rows = {(row.program, row.lm): row for row in self.rows}
        if names not in rows:
            raise KeyError(f"No row has the names {names!r}. The (program, LM) names are {list(rows)}.")
        return rows[names]

    def with_baseline(self, program: str, lm: str) -> "Comparison":
        """Take the differences from another row, without any LM call.

        Args:
            program: The name of the baseline row's program.
            lm: The name of its LM.

        Returns:
            A new `Comparison`.

        Raises:
            KeyError: No row has these names.
        """
        baseline, scale = self[program, lm], self.score_bounds[1] - self.score_bounds[0]

        def update_row(row: ComparisonRow) -> ComparisonRow:
            if row is baseline:
                return replace(row, difference=None, difference_interval=None)
            differences = np.subtract(row.scores, baseline.scores)
            interval = compute_t_interval(differences, ALPHA, scale)
            return replace(row, difference=float(differences.mean()), difference_interval=interval)

        return replace(self, rows=[update_row(row) for row in self.rows])

    def to_dicts(self) -> list[dict[str, Any]]:
        """Export the rows.

        Returns:
            A dict for each row, as `json.dumps` and `pandas.DataFrame` take them.
        """
        return [asdict(row) for row in self.rows]

    def __repr__(self) -> str:
        digits = max(2 - int(np.floor(np.log10(max(map(abs, self.score_bounds))))), 0)
        table = [_HEADERS, *(_format_row(row, digits) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        specs = [f"{'<' if index < _TEXT_COLUMN_COUNT else '>'}{width}" for index, width in enumerate(widths)]
        lines = ["  ".join(map(format, cells, specs)) for cells in table]
        prices = [spend.usd for spend in self.spend.values()]
        summary = (
            f"Every row ran on the same {len(self.indices):,} of {self.devset_size:,} examples. Tokens and latency are "
            f"for one input. Spent: {sum(spend.calls for spend in self.spend.values()):,} calls, "
            f"{format_usd(None if None in prices else sum(filter(None, prices)))}."
        )
        notes = [summary, *(f"Note: {note}" for note in self.notes)]
        return "\n".join([*lines, "", *(textwrap.fill(note, _NOTE_WIDTH, subsequent_indent="  ") for note in notes)])


def _format_row(row: ComparisonRow, digits: int) -> tuple[str, ...]:
    def format_estimate(mean: float | None, interval: tuple[float, float] | None, sign: str) -> str:
        if mean is None or interval is None:
            return "baseline"
        return "{} [{}, {}]".format(*(f"{value:{sign}z.{digits}f}" for value in (mean, *interval)))

    prefix = "~" * row.tokens_estimated
    return (
        row.program,
        row.lm,
        format_estimate(row.score, row.interval, ""),
        format_estimate(row.difference, row.difference_interval, "+"),
        f"{prefix}{row.input_tokens:,.0f} + {row.output_tokens:,.0f}",
        "unknown" if row.usd_per_1000 is None else prefix + format_usd(row.usd_per_1000),
        "none" if row.latency is None else f"{row.latency * 1000:,.0f} ms",
    )
