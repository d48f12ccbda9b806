"""What a router does with one input, as `explain` and each routed prediction show it."""

from dataclasses import dataclass, field
from typing import Any

from dspy_l2i.program.rendering import render_value, truncate
from dspy_l2i.routing.schema import Mode
from dspy_l2i.routing.shortlist import render_shortlist

PRINTED_NEIGHBOUR_COUNT = 5
MAX_PRINTED_LABEL_CHARS = 60


@dataclass(frozen=True)
class Neighbour:
    example: int  # a column of the table
    similarity: float
    scores: list[float | None]  # under each instruction
    labels: dict[str, Any] = field(default_factory=dict)  # by output field, if the router stores a shortlist or demos

    def __str__(self) -> str:
        labels = [
            f", {name} {truncate(render_value(label), MAX_PRINTED_LABEL_CHARS)!r}"
            for name, label in self.labels.items()
        ]
        return f"example {self.example}, similarity {self.similarity:.2f}, scores {self.scores}{''.join(labels)}"


@dataclass(frozen=True)
class Choice:
    """The route of one input."""

    mode: Mode
    rows: list[int]  # of the instructions used: one, or the voters in the order they are asked
    instructions: list[str]
    local_scores: list[float]  # of all the router's instructions; NaN for those of other clusters
    neighbours: list[Neighbour]
    demos: list[dict[str, Any]]
    labels: dict[str, list[str]] = field(default_factory=dict)  # the shortlist of each output field, likeliest first
    winner: int | None = field(default=None, compare=False)  # the row that gave the answer; None before any call

    def __str__(self) -> str:
        used = [
            f"  [{row}] local score {self.local_scores[row]:.2f}: {text or '(as written)'}"
            for row, text in zip(self.rows, self.instructions, strict=True)
        ]
        used += filter(None, [render_shortlist(self.labels)])
        if self.winner is not None and len(self.rows) > 1:
            used.append(f"The answer is that of [{self.winner}].")
        near = [f"  {neighbour}" for neighbour in self.neighbours[:PRINTED_NEIGHBOUR_COUNT]]
        return "\n".join([f"{self.mode.capitalize()}:", *used, "Nearest examples:", *near])
