"""Format 1 data that `format_1/` lacks: a nested router, missing scores and an interrupted run directory."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import dspy
import pytest
import torch
from safetensors.torch import save_file

from dspy_l2i import (
    Budget,
    InstructionEngineer,
    Report,
    load,
)
from dspy_l2i.errors import RunFolderError
from tests.support import fakes
from tests.support.programs import WrapperProgram
from tests.support.routers import DOUBLE_INSTRUCTION, REVERSE_INSTRUCTION

FIXTURES = Path(__file__).parent / "format_1_edge_cases"
STORED_BASELINE_INDICES = [6, 9, 19, 21, 25, 32, 35, 36]  # examples with a baseline response in `interrupted_run`


def test_engineer_with_format_1_weight_names_loads_every_weight(tiny_model, tmp_path):
    """The weight names and shapes in this test are part of the stored format."""
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{part}.lora_{side}.weight": torch.full(shape, 0.25)
        for layer in (0, 1)
        for part, width in (("q_proj", 32), ("v_proj", 16))
        for side, shape in (("A", (8, 32)), ("B", (width, 8)))
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "engineer.json").write_text(json.dumps({"format": 1, "base": tiny_model, "tuning": "lora"}))
    loaded = InstructionEngineer.load(tmp_path).weights
    assert len(loaded) == len(weights)
    assert all((weight == 0.25).all() for weight in loaded.values())


def test_report_with_every_field_and_missing_scores_loads():
    report = Report.load_json(FIXTURES / "report.json")
    assert (report.improved, report.interval, report.calls, report.usd) == (True, (0.2, 0.8), 95, 0.75)
    assert report.predictors[1].routing.scores == [[1, 0, 1], [0, 1, None]]
    assert report.candidates[0].instruction == "candidate"


def resume_run(directory):
    """Return the report and the prompts sent to the task LM. The fixture's fingerprint includes both model names."""
    writer = fakes.make_lm(fakes.write_instruction, "toy/writer")
    optimizer = fakes.make_adain(prompt_model=writer, budget=Budget(calls=100), run_dir=directory)
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_task, "toy/task"))):
        compiled = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples(40))
    return compiled.l2i_report, lm.engine.prompts


def collect_baseline_inputs(prompts):
    return {fakes.parse_field(prompt, "text") for prompt in prompts if fakes.DEFAULT_INSTRUCTION in prompt}


def test_interrupted_run_directory_resumes(tmp_path):
    """The fixture is the directory of `resume_run`, interrupted at its 21st task call.

    It was written under another split, so only some of its requests recur.
    """
    examples = fakes.make_word_examples(40)
    stored_inputs = {examples[index].text for index in STORED_BASELINE_INDICES}
    fresh_report, fresh_prompts = resume_run(None)
    report, prompts = resume_run(shutil.copytree(FIXTURES / "interrupted_run", tmp_path / "run"))
    recurring_inputs = collect_baseline_inputs(fresh_prompts) & stored_inputs
    assert report.improved
    assert collect_baseline_inputs(prompts) == collect_baseline_inputs(fresh_prompts) - stored_inputs
    assert report.cached_calls == fresh_report.calls - report.calls >= len(recurring_inputs) > 0


def test_run_directory_with_a_newer_format_is_rejected(tmp_path):
    directory = shutil.copytree(FIXTURES / "interrupted_run", tmp_path / "run")
    with closing(sqlite3.connect(directory / "ledger.sqlite")) as db, db:
        db.execute("UPDATE entries SET value = ? WHERE key = 'run'", [json.dumps({"format": 3})])
    with pytest.raises(RunFolderError, match=r"format 3. Upgrade"):
        resume_run(directory)


@pytest.mark.usefixtures("lm")
def test_nested_router_with_demos_loads_and_routes():
    restored = load(WrapperProgram(), FIXTURES / "nested_router.json", embedder=fakes.embed_texts)
    assert restored.inner.instructions == [f"Be brief.\n\n{REVERSE_INSTRUCTION}", f"Be brief.\n\n{DOUBLE_INSTRUCTION}"]
    assert [restored(text=text).answer for text in ("stressed", "21")] == ["desserts", "42"]
    assert restored.inner.explain(text="21").demos[0]["text"].isdigit()
