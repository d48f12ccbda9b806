"""Everything that release 0.1.0 stored opens whole. `generate_fixtures.py` saved the files in `format_1/`."""

import json
import shutil
import sys
from pathlib import Path

import dspy
import pytest

from dspy_l2i import InstructionRouter, LocalLM, Report, load
from tests.compatibility import scenarios

FIXTURES = Path(__file__).parent / "format_1"
requires_python_3_14 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 14), reason="the pickles hold Python 3.14 bytecode"
)


def read_fixture(name):
    return json.loads((FIXTURES / name).read_bytes())


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, except that its dicts may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.fixture
def base_model(tmp_path):
    return scenarios.copy_base_model(FIXTURES / scenarios.BASE_MODEL, tmp_path / "model")


@pytest.mark.parametrize("name", scenarios.ROUTER_CONFIGS)
def test_router_json_loads_and_sends_the_recorded_prompts(name, tmp_path):
    restored = load(scenarios.make_program(), FIXTURES / f"{name}.json", embedder=scenarios.embed_texts)
    restored.save(tmp_path / "saved_again.json")
    reloaded = load(scenarios.make_program(), tmp_path / "saved_again.json", embedder=scenarios.embed_texts)
    assert scenarios.record_calls(restored) == scenarios.record_calls(reloaded) == read_fixture(f"{name}.calls.json")


@requires_python_3_14
def test_routed_pickle_loads_and_sends_the_recorded_prompts():
    restored = dspy.load(FIXTURES / "routed_program", allow_pickle=True)
    assert isinstance(restored, InstructionRouter)
    assert restored.l2i_report.improved
    assert scenarios.record_calls(restored) == read_fixture("routed.calls.json")


@pytest.mark.parametrize("path", ["local_lm.json", pytest.param("local_lm_program", marks=requires_python_3_14)])
def test_program_with_a_local_lm_loads_and_generates(path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    if path.endswith(".json"):
        restored = load(scenarios.make_program(), path, allow_unsafe_lm_state=True)
    else:
        restored = dspy.load(path, allow_pickle=True)
    expected_lm = LocalLM(scenarios.BASE_MODEL, device="cpu", dtype="float32", max_tokens=5)
    assert restored.signature.instructions == "Just reverse it."
    assert (type(restored.lm), restored.lm.kwargs) == (LocalLM, expected_lm.kwargs)
    assert restored.lm("hello", cache=False) == expected_lm("hello", cache=False)


@pytest.mark.parametrize("name", ["report_adain.json", "report_aio.json"])
def test_report_keeps_every_value_and_renders(name, tmp_path):
    report, expected = Report.load_json(FIXTURES / name), read_fixture(name)
    del expected["format"]
    assert_contains(report.to_dict(), expected)
    report.save_html(tmp_path / "report.html")
    assert report.candidates[0].instruction in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("tuning", scenarios.TUNINGS)
def test_engineer_loads_every_trained_weight(tuning, base_model):
    engineer = scenarios.load_engineer(FIXTURES, tuning, base_model)
    weight_sums = {name: weight.double().sum().item() for name, weight in engineer.weights.items()}
    assert weight_sums == pytest.approx(read_fixture("engineer_weight_sums.json")[tuning], abs=1e-9)
    assert engineer.propose(scenarios.make_examples(), 3)


@pytest.mark.parametrize("name", scenarios.RUN_NAMES)
def test_run_directory_opens_and_serves_every_recurring_request(name, base_model, tmp_path):
    run_directory = shutil.copytree(FIXTURES / f"run_{name}", tmp_path / "run")
    engineer = scenarios.load_engineer(FIXTURES, "lora", base_model) if name == "aio" else None
    report = scenarios.compile_run(name, run_directory, lm := scenarios.make_lm(), engineer).l2i_report
    assert report.cached_calls >= 8
    assert not set(scenarios.hash_task_prompts(lm)) & set(read_fixture(f"run_{name}.prompt_hashes.json"))
