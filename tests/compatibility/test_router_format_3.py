"""A router in format 3, which has one string for each instruction and array, sends the prompts that it sent then."""

import json
from pathlib import Path

from dspy_l2i import load
from tests.compatibility import scenarios

FIXTURES = Path(__file__).parent / "format_3_router"


def test_router_sends_the_same_prompts_before_and_after_migration(tmp_path):
    expected = json.loads((FIXTURES / "shortlist.calls.json").read_text())
    router = load(scenarios.make_program(), FIXTURES / "shortlist.json", embedder=scenarios.embed_texts)
    router.save(path := tmp_path / "migrated.json")
    migrated = load(scenarios.make_program(), path, embedder=scenarios.embed_texts)
    assert scenarios.record_calls(router) == scenarios.record_calls(migrated) == expected
    assert json.loads(path.read_text())["l2i_router"]["instructions"][0] == ["Just reverse it.", "Keep the case."]
