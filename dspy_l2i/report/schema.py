"""The data of a report. Field names are part of the JSON format."""

import math
from dataclasses import dataclass, field
from typing import Literal

from dspy_l2i.runtime.budget import Spend

StopReason = Literal["budget", "rounds", "converged", "perfect", "perfect_baseline", "unreached", "interrupted"]
Chat = list[dict[str, str]]


@dataclass
class CandidateRecord:
    """`score` is a mean over the `examples` it was evaluated on. It is biased upwards by selection."""

    predictor: str
    instruction: str  # the added guidance; "" is the user's own instruction
    origin: str
    round: int
    score: float | None
    examples: int
    chosen: bool
    scores: list[float | None] = field(default_factory=list)  # by example of its cluster; None if it was not run
    kind: int | None = None  # the cluster of inputs, if each had its own search


@dataclass
class RuleRecord:
    """One rule of the search's best. `fixed` and `broken` are inputs whose score changed in the test of its edit."""

    text: str
    origin: str
    source: str  # the label, field or group of failures from which it was written
    fixed: list[str]
    broken: list[str]


@dataclass
class ProgressPoint:
    """The best candidate of a search after a round. Round 0 evaluates the user's own instruction."""

    predictor: str
    round: int
    calls: int
    tokens: int
    instruction: str
    score: float
    kind: int | None = None
    examples: int = 0  # behind `score`; 0 in format 1


@dataclass
class Routing:
    """`scores` is instructions x examples, with None where a pair wasn't run. `routes` is each example's choice."""

    mode: str
    expected: dict[str, float | None]  # each mode's leave-one-out score; empty if each cluster had its own search
    instructions: list[str]
    inputs: list[str]
    scores: list[list[float | None]]
    routes: list[int]

    def __post_init__(self) -> None:
        self.scores = [[None if score is None or math.isnan(score) else score for score in row] for row in self.scores]


@dataclass
class WriterRequest:
    """A prompt to the writer and its reply. Both are redacted, and cut in the middle if they are long."""

    step: str
    prompt: str
    reply: str
    number: int  # among the requests for its predictor, from 1


@dataclass
class PredictorRecord:
    """`after` is the search's best. It is in the returned program only if the report says `improved`."""

    name: str
    before: str
    after: str
    note: str = ""
    messages_before: Chat = field(default_factory=list)
    messages_after: Chat = field(default_factory=list)
    learning: list[dict[str, float]] = field(default_factory=list)  # AIO: one entry a round
    routing: Routing | None = None  # AdaIn
    router_before: list[str] = field(default_factory=list)  # the guidance of the baseline, if it is a router
    removed_text: list[str] = field(default_factory=list)  # from proposals, by the leak filter
    added_demos: int = 0  # that the search's best sends with each call, beyond the predictor's own
    rules: list[RuleRecord] = field(default_factory=list)
    shortlists_labels: bool = False  # the search's best names each input's likeliest labels
    inherited_rules: list[str] = field(default_factory=list)  # the lines of `before` that an earlier compile learned
    writer_requests: list[WriterRequest] = field(default_factory=list)  # as many as the size limit allows
    writer_request_count: int = 0

    @property
    def is_routed(self) -> bool:
        return self.routing is not None and self.routing.mode != "single"


@dataclass
class ExampleComparison:
    """One held-out example under both programs."""

    input: str
    label: str
    output_before: str
    output_after: str
    score_before: float
    score_after: float


@dataclass
class Confusion:
    """How often each program gave `predicted` in place of `expected`, on the same held-out examples."""

    field: str
    expected: str  # of a list, the missed labels; "" if there is none
    predicted: str  # of a list, the extra labels; "" if there is none
    count_before: int
    count_after: int


@dataclass
class FailedExample:
    input: str
    label: str
    output: str
    score: float
    feedback: str  # of the metric, or the error that the rollout raised


@dataclass
class FailureSample:
    """The examples on which the search's best scored below the maximum. `examples` holds the lowest scores."""

    evaluated_count: int = 0
    failure_count: int = 0
    examples: list[FailedExample] = field(default_factory=list)


@dataclass(repr=False)
class ReportData:
    """Scores are on the metric's own scale, and come from held-out examples that the search never saw."""

    optimizer: str
    stop_reason: StopReason = "interrupted"
    improved: bool = False
    baseline_score: float | None = None
    score: float | None = None  # of the returned program
    challenger_score: float | None = None  # of the search's best, returned or not
    interval: tuple[float, float] | None = None  # 80%, for challenger_score - baseline_score
    held_out_examples: int = 0
    seconds: float = 0.0
    spend: dict[str, Spend] = field(default_factory=dict)
    candidates: list[CandidateRecord] = field(default_factory=list)  # best first, for each predictor and kind
    milestones: list[ProgressPoint] = field(default_factory=list)
    predictors: list[PredictorRecord] = field(default_factory=list)
    comparisons: list[ExampleComparison] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # proposals never paid for, by reason
    failures: list[dict[str, str]] = field(default_factory=list)  # examples on which something raised
    unparsed_replies: int = 0
    refused_examples: int = 0  # held-out ones with a prompt that was too large for the cap
    confusions: list[Confusion] = field(default_factory=list)
    holdout_failures: FailureSample = field(default_factory=FailureSample)
    search_failures: FailureSample = field(default_factory=FailureSample)

    @property
    def calls(self) -> int:
        """Calls paid for by this `compile`."""
        return sum(spend.calls for spend in self.spend.values())

    @property
    def cached_calls(self) -> int:
        return sum(spend.cached_calls for spend in self.spend.values())

    @property
    def tokens(self) -> int:
        return sum(spend.input_tokens + spend.output_tokens for spend in self.spend.values())

    @property
    def usd(self) -> float | None:
        """None if any model's price is unknown."""
        known = [spend.usd for spend in self.spend.values() if spend.usd is not None]
        return sum(known) if len(known) == len(self.spend) else None
