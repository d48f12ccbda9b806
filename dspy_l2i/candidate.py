"""Candidates, and the policies that assign them to inputs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import dspy


@dataclass(frozen=True)
class Rule:
    """One line of a candidate's instruction. Rules are equal if their text is.

    Attributes:
        text: The line.
        origin: The step that wrote it, such as "labels" or "errors".
        source: The label, field or group of failures from which it was written.
        fixed_columns: The indices of the search examples whose score rose in the test of its edit.
        broken_columns: The indices of those whose score fell.
    """

    text: str
    origin: str = field(default="", compare=False)
    source: str = field(default="", compare=False)
    fixed_columns: tuple[int, ...] = field(default=(), compare=False)
    broken_columns: tuple[int, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Candidate:
    """One way to prompt a predictor. `Candidate()` leaves the prompt as the user wrote it.

    Attributes:
        instruction: Text that is appended to the user's instruction, or that replaces it under `rewrite=True`.
        demos: Examples that are sent after the predictor's own demos.
        nearest_demo_count: The number of nearest examples sent with each input. None is the algorithm's default.
        shortlists_labels: Whether each prompt names the labels of the input's neighbours.
        rules: The lines of `instruction` with their provenance, if it was built by `with_rules`.
    """

    instruction: str = ""
    demos: tuple[dspy.Example, ...] = ()
    nearest_demo_count: int | None = None
    shortlists_labels: bool = False
    rules: tuple[Rule, ...] = field(default=(), compare=False)

    def with_rules(self, rules: Iterable[Rule]) -> "Candidate":
        rules = tuple(rules)
        return replace(self, instruction="\n".join(rule.text for rule in rules), rules=rules)


@dataclass(frozen=True)
class Proposal:
    """A candidate, with the step that produced it (such as "induced" or "user") and the round in which it did."""

    candidate: Candidate
    origin: str
    round: int


class Policy(Protocol):
    """Decides which candidates prompt a predictor for each input. The implementations are in `routing.policies`."""

    @property
    def candidates(self) -> list[Candidate]:
        """Every candidate that the policy can select, the best single one first."""

    @property
    def demo_count(self) -> int:
        """The number of demos that the policy adds to each call."""

    def build_predictor(self, base: dspy.Predict) -> dspy.Predict:
        """Return a copy of the plain predictor `base` that follows this policy."""
