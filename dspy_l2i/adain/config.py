"""AdaIn's own settings."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from dspy_l2i.validation import validate_fields

Grouping = Literal["both", "embedding", "solvers", "random"]


@dataclass(frozen=True)
class AdaInConfig:
    """The settings of `AdaInOptimizer`. `paper()` gives the method as printed.

    Args:
        rounds: The number of rounds, T. None derives it from the budget.
        keep: The maximum number of instructions in the result, B.
        groups: The number of groups per round, N.
        group_size: The examples in a group: an anchor and its neighbours.
        analysis: Whether the writer first describes the task.
        grouping: What makes examples neighbours: their embedding, the instructions that solve them, or both.
        guidance: Whether the writer sees earlier instructions, their scores and their failures.
        hint_all_groups: Whether every group gets the analysis and guidance, or only every other one.
        self_correction: Which instructions are rewritten: those that were kept, all new ones, or none.
        by_kind: Whether each well-separated cluster of inputs gets its own search.
        anchors: Whether anchors are preferably unsolved examples, or uniformly random.
        selection: Whether the kept instructions maximize coverage, or have the top means.
        mode: How the result uses its instructions. "auto" decides by leave-one-out scores.
        top_k: The number of nearest examples whose instructions vote.
        early_stop: Whether a vote ends once the remaining voters cannot change the winner.
        validation: Evaluate every candidate on this many examples, instead of by successive halving.
        demos: The number of nearest labelled examples attached to each input, or "auto" to let the search choose.
            They are saved with the program.

    Raises:
        SetupError: A setting has the wrong type or is out of range.
    """

    rounds: PositiveInt | None = None
    keep: PositiveInt = 7
    groups: PositiveInt | None = None
    group_size: PositiveInt = 6
    analysis: bool = True
    grouping: Grouping = "both"
    guidance: bool = True
    hint_all_groups: bool = False
    self_correction: Literal["kept", "all", "off"] = "kept"
    by_kind: bool = True
    anchors: Literal["failures", "random"] = "failures"
    selection: Literal["coverage", "top"] = "coverage"
    mode: Literal["auto", "single", "routed", "voted"] = "auto"
    top_k: PositiveInt = 1
    early_stop: bool = True
    validation: PositiveInt | None = None
    demos: NonNegativeInt | Literal["auto"] = 0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def learns_rules(self) -> bool:
        """Whether the search edits one list of rules. A forced router and fixed validation need whole instructions."""
        return self.mode in ("auto", "single") and self.validation is None

    @classmethod
    def paper(cls, **changes: Any) -> "AdaInConfig":
        """Create the paper's settings, which take about 4,400 calls.

        Args:
            **changes: Settings to override, for example for an ablation.

        Returns:
            The config.

        Raises:
            SetupError: A setting has the wrong type or is out of range.
        """
        config = cls(
            rounds=3,
            groups=7,
            hint_all_groups=True,
            self_correction="all",
            by_kind=False,
            anchors="random",
            selection="top",
            mode="voted",
            early_stop=False,
            validation=100,
        )
        return replace(config, **changes)
