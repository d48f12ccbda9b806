"""The events of a compile, from which the report is built. `on_event` receives those in `PublicEvent`."""

from dataclasses import dataclass, field
from typing import Any

from dspy_l2i.evaluation.holdout_test import HoldoutResult
from dspy_l2i.evaluation.rollout import KeyedExample
from dspy_l2i.report.report import Report
from dspy_l2i.report.schema import CandidateRecord, Confusion, FailureSample, Routing, RuleRecord, StopReason
from dspy_l2i.report.schema import ProgressPoint as ProgressPoint
from dspy_l2i.runtime.budget import Spend


@dataclass(frozen=True)
class CompileStarted:
    optimizer: str
    predictors: list[str]  # the names of those to tune
    settings: dict[str, Any]  # without data or keys


@dataclass(frozen=True)
class PhaseStarted:
    phase: str


@dataclass(frozen=True)
class TuningStarted:
    predictor: str
    instruction: str
    router_instructions: list[str]
    inherited: list[str] = field(default_factory=list)  # the rules of an earlier compile; `instruction` excludes them


@dataclass(frozen=True)
class WriterAnswered:
    predictor: str
    step: str
    prompt: str
    reply: str


@dataclass(frozen=True)
class NoteAdded:
    predictor: str
    text: str


@dataclass(frozen=True)
class EngineerUpdated:
    predictor: str
    statistics: dict[str, float]


@dataclass(frozen=True)
class CompileFinished:
    """The last event, also of an interrupted compile."""

    report: Report


@dataclass(frozen=True)
class SearchFinished:
    predictor: str
    candidates: list[CandidateRecord]
    dropped: dict[str, int]
    instruction: str  # of the selected policy's best single candidate
    routing: Routing | None
    added_demos: int
    removed_text: list[str]  # by the leak filter
    rules: list[RuleRecord]
    shortlists_labels: bool
    failures: FailureSample


@dataclass(frozen=True)
class PolicyRejected:
    """The policy of a finished search was discarded before the holdout test."""

    predictor: str


@dataclass(frozen=True)
class HoldoutAnalyzed:
    confusions: list[Confusion]
    failures: FailureSample


@dataclass(frozen=True)
class SessionClosed:
    stop_reason: StopReason
    spend: dict[str, Spend]
    seconds: float
    failures: list[tuple[KeyedExample, str]]
    unparsed_replies: int


PublicEvent = (
    CompileStarted
    | PhaseStarted
    | TuningStarted
    | WriterAnswered
    | ProgressPoint
    | EngineerUpdated
    | NoteAdded
    | CompileFinished
)
type Event = PublicEvent | SearchFinished | PolicyRejected | HoldoutResult | HoldoutAnalyzed | SessionClosed
