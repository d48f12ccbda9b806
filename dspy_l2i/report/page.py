"""A report as HTML. The templates escape every value, and nothing is marked safe."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from dspy_l2i.program.instructions import compose_instruction, split_instruction, split_learned
from dspy_l2i.program.rendering import truncate
from dspy_l2i.report import charts
from dspy_l2i.report.diff import DiffLine, compute_diff
from dspy_l2i.report.schema import (
    CandidateRecord,
    ExampleComparison,
    PredictorRecord,
    ProgressPoint,
    ReportData,
    RuleRecord,
)
from dspy_l2i.report.summary import build_summary_lines, format_score
from dspy_l2i.runtime.budget import format_usd

MAX_ROWS = 100  # of a table; the JSON has them all
MAX_RULE_ROWS = 500
MAX_HEAT_MAP_ROWS = 8

_templates = Environment(
    loader=PackageLoader("dspy_l2i", "report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"score": format_score, "usd": format_usd, "number": "{:,}".format, "cut": truncate}
_templates.globals |= {
    "charts": charts,
    "compute_diff": compute_diff,
    "MAX_ROWS": MAX_ROWS,
    "MAX_RULE_ROWS": MAX_RULE_ROWS,
}


@dataclass
class PredictorSection:
    """One predictor's part of a report."""

    record: PredictorRecord
    candidates: list[CandidateRecord]
    milestones: list[ProgressPoint]

    @property
    def best_candidate_intervals(self) -> list[list[ProgressPoint]]:
        """The progress points, grouped into intervals with one best candidate."""
        return [list(points) for _, points in groupby(self.milestones, lambda point: (point.kind, point.instruction))]

    @property
    def is_clustered(self) -> bool:
        return any(candidate.kind is not None for candidate in self.candidates)

    @property
    def candidates_by_cluster(self) -> list[list[CandidateRecord]]:
        """The candidates of each cluster."""
        return [list(rows) for _, rows in groupby(self.candidates, lambda candidate: candidate.kind)]

    @property
    def keeps_user_instruction(self) -> bool:
        """Whether candidates are added to an instruction that the user wrote."""
        user_text = split_instruction(split_learned(self.record.before)[0])[0]
        return bool(user_text) and user_text in self.record.after

    @property
    def is_changed(self) -> bool:
        record = self.record
        if record.router_before:
            return any(candidate.chosen for candidate in self.candidates)
        is_rewritten = record.after != record.before or record.messages_after != record.messages_before
        return record.is_routed or record.shortlists_labels or bool(record.added_demos) or is_rewritten

    @cached_property
    def diff(self) -> list[DiffLine]:
        """The instruction before and after, each with the guidance of its router, if any."""
        record = self.record
        before = compose_instruction(record.before, _join_guidance(record.router_before))
        after = record.after if self.is_changed else before
        if record.routing and record.is_routed:
            guidance = _join_guidance(record.routing.instructions)
            after = compose_instruction(
                split_learned(record.before)[0], guidance, rewrite=not self.keeps_user_instruction
            )
        return compute_diff(before, after)

    @property
    def diff_blocks(self) -> list[list[DiffLine]]:
        """`diff`, split into runs of lines with one status."""
        return [list(lines) for _, lines in groupby(self.diff, lambda line: line.status)]

    @property
    def dropped_rule_count(self) -> int:
        """The number of inherited rules that were removed or edited."""
        lines = {line.text.strip() for line in self.diff if line.status != "removed"}
        return sum(rule.strip() not in lines for rule in self.record.inherited_rules)

    @property
    def rules_by_evidence(self) -> tuple[list[RuleRecord], list[RuleRecord]]:
        """The rules whose test changed a score, the largest net gain first, and the others."""
        tested = [rule for rule in self.record.rules if rule.fixed or rule.broken]
        tested.sort(key=lambda rule: len(rule.broken) - len(rule.fixed))
        return tested, [rule for rule in self.record.rules if not (rule.fixed or rule.broken)]

    @property
    def matrix(self) -> list[list[float | None]]:
        """The best candidates' scores on each example."""
        rows = [candidate.scores for candidate in self.candidates[:MAX_HEAT_MAP_ROWS]]
        return rows if any(rows) and not self.is_clustered else []

    def get_routed_inputs(self, row: int) -> list[str]:
        routing = self.record.routing
        assert routing is not None
        return [text for text, route in zip(routing.inputs, routing.routes, strict=True) if route == row]


def render_page(report: ReportData, template: str) -> str:
    steps = [
        PredictorSection(
            record,
            [candidate for candidate in report.candidates if candidate.predictor == record.name],
            [point for point in report.milestones if point.predictor == record.name],
        )
        for record in report.predictors
    ]
    page = _templates.get_template(f"{template}.html.jinja").render(
        report=report, summary=build_summary_lines(report), steps=steps, outcomes=_group_by_outcome(report.comparisons)
    )
    return page.encode(errors="backslashreplace").decode()  # a lone surrogate in a reply is not valid UTF-8


def _join_guidance(instructions: list[str]) -> str:
    if len(instructions) == 1:
        return instructions[0]
    return "\n".join(
        f"[{number}] {text or '(your own instruction)'}" for number, text in enumerate(instructions, start=1)
    )


def _group_by_outcome(comparisons: list[ExampleComparison]) -> dict[str, list[ExampleComparison]]:
    """Group `comparisons`, sorted by the size of the change and then by the lowest score."""
    ranked = sorted(comparisons, key=lambda row: (-abs(row.score_after - row.score_before), row.score_after))
    return {
        "Fixed": [row for row in ranked if row.score_after > row.score_before],
        "Broken": [row for row in ranked if row.score_after < row.score_before],
        "Unchanged": [row for row in ranked if row.score_after == row.score_before],
    }
