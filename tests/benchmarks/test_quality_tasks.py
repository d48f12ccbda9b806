"""The quality benchmark's metrics and task loading."""

import json

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.datasets import synthetic
from benchmarks.quality.metrics import METRICS
from benchmarks.quality.tasks import load_task


@pytest.mark.parametrize(
    ("metric", "answer", "gold", "expected_score"),
    [
        ("exact_match", "One hundred and thirty-two. That is", "one hundred thirty two", 1),
        ("exact_match", "cats", "cat", 0),
        ("contains", "a big one", "big", 1),
        ("contains", "bigger", "big", 0),
        ("set_match", "lion and zebra", "zebra, lion", 1),
        ("f1", "have long segments", "have segments", 0.8),
        ("numeric", "3 times 400 is $1,200.", "1200", 1),
        ("numeric", "none", "0", 0),
        ("choice", "(B) 1.5", "B", 1),
        ("choice", "1.25", "1.5", 0),
        ("rouge_l", "select the names", "select name", 0.8),
    ],
)
def test_metric_on_answer_and_gold_gives_expected_score(metric, answer, gold, expected_score):
    assert METRICS[metric](answer, gold) == pytest.approx(expected_score)


@given(st.lists(st.sampled_from(list(synthetic.GENERATORS)), min_size=1, max_size=3), st.integers(0, 99))
def test_splits_of_any_mix_and_seed_are_disjoint(names, seed):
    task, dev_task = (
        load_task("+".join(names), None, train_size=30, test_size=20, seed=seed, dev=dev) for dev in (False, True)
    )
    train, test, dev = ({example.input for example in split} for split in (task.train, task.test, dev_task.test))
    assert task.test == load_task("+".join(names), None, train_size=30, test_size=20, seed=0, dev=False).test
    assert not (train & test or train & dev or dev & test)
    assert all(task.compute_score(example, dspy.Prediction(output=example.output)) == 1 for example in task.test)


def test_rhymes_task_with_input_as_answer_scores_zero(tmp_path):
    rows = [{"input": f"{letter}ip", "outputs": ["trip", f"{letter}ip"]} for letter in "dhlnprstz"]
    (tmp_path / "suite").mkdir()
    task_file = {"metric": "exact_match", "reference_instructions": [], "train": rows[:6], "test": rows[6:]}
    (tmp_path / "suite" / "rhymes.json").write_text(json.dumps(task_file))
    task = load_task("rhymes", tmp_path, train_size=3, test_size=3, seed=0, dev=False)
    example = task.test[0]
    assert [task.compute_score(example, dspy.Prediction(output=word)) for word in (example.input, "trip")] == [0, 1]


def test_applied_task_without_labels_or_slots_has_a_text_output_and_its_own_metric(tmp_path):
    rows = [{"input": f"um, row {index}", "outputs": [f"row {index}"]} for index in range(9)]
    task_file = {"metric": "rouge_l", "reference_instructions": [], "train": rows[:6], "test": rows[6:]}
    (tmp_path / "applied").mkdir()
    (tmp_path / "applied" / "clean.json").write_text(json.dumps(task_file | {"start_instruction": "Clean it up."}))
    task = load_task("clean@applied", tmp_path, train_size=3, test_size=3, seed=0, dev=False)
    signature = task.program_spec.build().signature
    assert (signature.instructions, signature.output_fields["output"].annotation) == ("Clean it up.", str)
    assert task.compute_score(task.test[0], dspy.Prediction(output=task.test[0].input)) == pytest.approx(0.8)
