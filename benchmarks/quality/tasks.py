"""Load a task's examples, program and metric from its name.

`a+b+c` mixes tasks. `a@written` starts from the first reference instruction, and `a@NAME` uses a program from
`programs.py`. Otherwise the program is a bare `input -> output`.
"""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from benchmarks.datasets import synthetic
from benchmarks.quality.metrics import METRICS, normalize_answer
from benchmarks.quality.programs import PROGRAM_FACTORIES, ProgramSpec

MAX_DEV_SIZE = 100


@dataclass
class Task:
    program_spec: ProgramSpec
    train: list[dspy.Example]
    test: list[dspy.Example]
    reference_instruction: str
    rows_by_input: dict[str, dict[str, Any]]  # the accepted outputs and the name of their metric

    def compute_score(self, example: dspy.Example, prediction: dspy.Prediction, *_: Any) -> float:
        row = self.rows_by_input[example.input]
        metric = self.program_spec.metric or (lambda answer, gold: METRICS[row["metric"]](str(answer), gold))
        return max(metric(prediction.output, gold) for gold in row["outputs"])

    def score_with_feedback(
        self,
        example: dspy.Example,
        prediction: dspy.Prediction,
        trace: Any = None,
        pred_name: str | None = None,
        pred_trace: Any = None,
    ) -> dspy.Prediction:
        """The metric in GEPA's five-parameter form, for every optimizer that accepts feedback."""
        score = self.compute_score(example, prediction)
        correction = f'For "{example.input}" the output should be "{example.output}", not "{prediction.output}".'
        return dspy.Prediction(score=score, feedback="Correct." if score == 1 else correction)


def load_task(name: str, data_directory: Path | None, *, train_size: int, test_size: int, seed: int, dev: bool) -> Task:
    """`train_size` is per task of a mix, and `test_size` is the total.

    With `dev`, the test set is the development split: the last training rows, which `train` never samples.
    """
    task_names, _, program_name = name.partition("@")
    task_files = [_read_task_file(task_name, data_directory) for task_name in task_names.split("+")]
    rng, rows_by_input = random.Random(seed), {}
    selected_rows, splits = {"test": [], "train": []}, {"test": [], "train": []}
    for task_file in task_files:
        dev_size = min(MAX_DEV_SIZE, len(task_file["train"]) // 3)
        train_rows = task_file["train"][:-dev_size]
        test_rows = task_file["train"][-dev_size:] if dev else task_file["test"]
        metric = {"metric": task_file["metric"]}
        selected_rows["test"] += [row | metric for row in test_rows[: math.ceil(test_size / len(task_files))]]
        selected_rows["train"] += [row | metric for row in rng.sample(train_rows, min(train_size, len(train_rows)))]
    for split, rows in selected_rows.items():  # the test rows first, so that no seed changes them
        for row in rows:
            if row["input"] not in rows_by_input:  # tasks in a mix may share an input
                rows_by_input[row["input"]] = row
                splits[split].append(row)
    rng.shuffle(splits["train"])
    reference = " ".join(text for task_file in task_files for text in task_file["reference_instructions"][:1])
    if program_name not in PROGRAM_FACTORIES:
        choices = list(filter(None, PROGRAM_FACTORIES))
        raise ValueError(f"Unknown program {program_name!r} in task {name!r}. Choose from {choices}.")
    spec = PROGRAM_FACTORIES[program_name](task_files[0], reference)

    def create_example(row: dict[str, Any]) -> dspy.Example:
        return dspy.Example(input=row["input"], output=spec.parse_label(row["outputs"][0])).with_inputs("input")

    train, test = (list(map(create_example, splits[split])) for split in ("train", "test"))
    return Task(spec, train, test, reference, rows_by_input)


def _read_task_file(name: str, data_directory: Path | None) -> dict[str, Any]:
    if name in synthetic.GENERATORS:
        return synthetic.generate_task(name)
    matches = data_directory.glob(f"*/{name}.json") if data_directory else []
    paths = [path for path in matches if path.parent.name != "matrices"]
    if not paths:
        choices = list(synthetic.GENERATORS)
        raise ValueError(f"Unknown task {name!r}. Pass --data-dir for the papers' tasks, or choose from {choices}.")
    task_file = json.loads(paths[0].read_bytes())
    if name == "rhymes":  # upstream accepts the input itself, so echoing it would score 100%
        for row in task_file["train"] + task_file["test"]:
            rhymes = [word for word in row["outputs"] if normalize_answer(word) != normalize_answer(row["input"])]
            row["outputs"] = rhymes or row["outputs"]
    return task_file
