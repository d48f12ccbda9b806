"""The sets of experiments that docs/benchmarks.md reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.quality.experiment import Setup
from benchmarks.quality.models import LOCAL_PREFIX

APPLIED_MODEL = "HuggingFaceTB/SmolLM3-3B"


@dataclass(frozen=True)
class Suite:
    setup: Setup
    tasks: Sequence[str]
    budgets_by_method: Mapping[str, Sequence[int]]
    baseline: str
    tasks_by_method: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for those that run only some

    def includes(self, task: str, method: str) -> bool:
        """A task that the suite does not list is run with every method."""
        return task not in self.tasks or task in self.tasks_by_method.get(method, self.tasks)

    def get_budgets(self, method: str) -> Sequence[int]:
        """A method that the suite does not list gets the budgets of AdaIn."""
        return self.budgets_by_method.get(method, self.budgets_by_method["adain"])


def _name_applied_tasks(*names: str) -> list[str]:
    return [f"{name}@applied" for name in names]


def _create_applied_setup(test_size: int, *, dev: bool) -> Setup:
    lm = LOCAL_PREFIX + APPLIED_MODEL
    return Setup(lm=lm, writer=lm, engineer=APPLIED_MODEL, train=200, test=test_size, dev=dev)


SUITES = {
    # Nothing may be tuned on these tasks.
    "report": Suite(
        _create_applied_setup(150, dev=False),
        _name_applied_tasks("clinc_banking", "hint3_powerplay11", "restaurants8k_slots", "dates_timex", "disfl_qa"),
        {
            "logistic-regression": [0],
            "start": [0],
            "adain": [150, 600],
            "aio": [150, 600],
            "gepa": [600],
            "nearest-shots": [0],
            "adain:demos=auto": [150],
            "mipro:demos=4": [600],
        },
        "gepa",
        {
            "logistic-regression": _name_applied_tasks("clinc_banking", "hint3_powerplay11"),
            "mipro:demos=4": _name_applied_tasks("clinc_banking", "dates_timex"),
        },
    ),
    "tuning": Suite(
        _create_applied_setup(100, dev=True),
        _name_applied_tasks("banking77_transfers", "hint3_sofmattress", "clinc_home", "snips_weather_slots"),
        {"start": [0], "adain": [150], "aio": [150], "nearest-shots": [0], "adain:demos=auto": [150]},
        "start",
    ),
}
