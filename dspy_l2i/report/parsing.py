"""Validation of a report's JSON data."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter

from dspy_l2i.report.schema import PredictorRecord, ReportData, Routing

FORMAT = 4
# The fields with defaults that every format 1 file has. Later formats have all fields of their time.
_FORMAT_1_FIELDS = {
    "ReportData": "stop_reason improved baseline_score score challenger_score interval held_out_examples seconds spend "
    "candidates milestones predictors comparisons dropped failures unparsed_replies",
    "CandidateRecord": "scores",
    "PredictorRecord": "note messages_before messages_after learning routing",
    "Spend": "calls cached_calls input_tokens output_tokens usd tokens_estimated",
}
_LATER_FIELDS = {
    3: "rules shortlists_labels",
    4: "inherited_rules writer_requests writer_request_count confusions holdout_failures search_failures",
}


def parse_report(data: Any) -> ReportData:
    """Return the report in `data`, or raise ValueError with the key that is missing or invalid."""
    if not isinstance(data, dict) or not {"format", "optimizer"} <= data.keys():
        raise ValueError("it wasn't written by Report.save_json.")
    if type(data["format"]) is not int or not 1 <= data["format"] <= FORMAT:
        raise ValueError(f"it has format {data['format']!r}, and this release reads 1 to {FORMAT}. Upgrade dspy_l2i.")
    report = TypeAdapter(ReportData).validate_python(data)
    _check_value(report, data, "report", data["format"])
    for name in ("calls", "cached_calls", "tokens"):
        if data.get(name, getattr(report, name)) != getattr(report, name):
            raise ValueError(f"{name}={data[name]!r} is not the total of spend.")
    _check_keys("failures", report.failures, {"input", "error"})
    for name, rows in (("candidates", report.candidates), ("milestones", report.milestones)):
        clustered = {each.predictor for each in report.candidates if each.kind is not None}
        if any(row.kind is None and row.predictor in clustered for row in rows):
            raise ValueError(f"an entry of {name} lacks the kind that its clustered search requires.")
    for name, sample in (("holdout_failures", report.holdout_failures), ("search_failures", report.search_failures)):
        if not len(sample.examples) <= sample.failure_count <= sample.evaluated_count:
            raise ValueError(f"the examples, failure_count and evaluated_count of {name} do not match.")
    for record in report.predictors:
        _check_predictor(record)
    return report


def _check_value(value: Any, saved: Any, location: str, version: int) -> None:
    """Reject what pydantic accepts in its lax mode, which dataclasses need: defaults and coerced types."""
    if is_dataclass(value):
        for field in fields(value):
            if field.name in saved:
                _check_value(getattr(value, field.name), saved[field.name], f"{location}.{field.name}", version)
            elif version >= _get_first_format(type(value).__name__, field.name):
                raise ValueError(f"{location}.{field.name} is missing.")
    elif isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            _check_value(value[key], saved[key], f"{location}[{key!r}]", version)
    elif value != saved or isinstance(value, bool) != isinstance(saved, bool):
        raise ValueError(f"{location}={saved!r} must be of type {type(value).__name__}.")
    elif (isinstance(value, int) and not 0 <= value < 2**63) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{location}={saved!r} is out of range.")


def _get_first_format(class_name: str, field_name: str) -> int:
    if field_name in _FORMAT_1_FIELDS.get(class_name, "").split():
        return 1
    return next((version for version, names in _LATER_FIELDS.items() if field_name in names.split()), 2)


def _check_keys(name: str, entries: list[Any], keys: set[str]) -> None:
    if missing := {key for entry in entries for key in keys - entry.keys()}:
        raise ValueError(f"an entry of {name} lacks {sorted(missing)}.")


def _check_predictor(record: PredictorRecord) -> None:
    _check_keys(
        "messages_before or messages_after", record.messages_before + record.messages_after, {"role", "content"}
    )
    _check_keys("learning", record.learning, {"round", "best_score", "mean_score", "epsilon"})
    if record.routing and record.routing.routes and not _is_consistent(record.routing):
        raise ValueError(f"the instructions, inputs, scores and routes in the routing of {record.name!r} do not match.")


def _is_consistent(routing: Routing) -> bool:
    return max(routing.routes) < len(routing.instructions) == len(routing.scores) and {
        len(routing.inputs),
        *map(len, routing.scores),
    } == {len(routing.routes)}
