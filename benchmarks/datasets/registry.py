"""The downloadable tasks of every suite, and their lookup by name."""

import re
from collections.abc import Sequence

from benchmarks.datasets import applied, bigbench, instruction_induction, sni, word_problems
from benchmarks.datasets.conversion import TaskSpec

TASKS = [*instruction_induction.TASKS, *bigbench.TASKS, *word_problems.TASKS, *sni.TASKS, *applied.TASKS]
SUITES = list(dict.fromkeys(task.suite for task in TASKS))


def select_tasks(names: Sequence[str]) -> list[TaskSpec]:
    """Return the tasks that `names` match by suite, name or qualified name. Empty `names` selects every suite."""
    selected: dict[str, TaskSpec] = {}
    for name in names or SUITES:
        matches = [task for task in TASKS if name in (task.suite, task.name, task.qualified_name)]
        if not matches and (sni_name := re.fullmatch(r"(?:sni/)?(task\d+_[\w.-]+)", name)):
            matches = [sni.create_task_spec(sni_name[1])]
        if not matches:
            raise ValueError(f"Unknown suite or task {name!r}. The suites are {', '.join(SUITES)}.")
        selected |= {task.qualified_name: task for task in matches}
    return list(selected.values())
