"""The generated parts of the documentation. `python -m benchmarks.quality.update_docs` regenerates them."""

import pytest

from benchmarks.quality import doc_tables
from benchmarks.quality.doc_tables import format_doc_tables
from benchmarks.quality.results import save_result
from benchmarks.quality.update_docs import PAGE_PATH, replace_tables

BLOCK = "<!-- table: scores -->\n\n| {} |\n\n<!-- /table -->"


def test_benchmarks_page_regenerated_from_committed_results_is_unchanged():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert replace_tables(page, format_doc_tables()) == page


def test_replace_tables_with_stale_block_changes_only_that_block():
    page = f"Text.\n\n{BLOCK}\n\n| static |\n"
    assert replace_tables(page.format("old"), {"scores": "| new |"}) == page.format("new")


@pytest.mark.parametrize(("page", "tables"), [(BLOCK, {}), ("Text.", {"scores": "| new |"})])
def test_replace_tables_with_unmatched_name_raises(page, tables):
    with pytest.raises(ValueError, match="scores"):
        replace_tables(page, tables)


def test_suite_table_has_a_mean_only_for_a_method_with_every_task(tmp_path, monkeypatch):
    usage = {
        "task_calls": 90,
        "writer_calls": 10,
        "task_tokens": 900,
        "writer_tokens": 600,
        "prompt_tokens_per_input": 7,
    }
    rows = [("a", "gepa", [0, 100]), ("b", "gepa", [0, 0]), ("a", "adain", [100, 100])]
    for task, method, scores in rows:
        key = {"task": f"{task}@applied", "method": method, "budget": 100, "seed": 0}
        save_result(tmp_path / "report.jsonl", key | usage | {"score": sum(scores) / 2, "scores": scores})
    monkeypatch.setattr(doc_tables, "RESULTS_DIRECTORY", tmp_path)
    assert format_doc_tables()["report"].splitlines()[2:] == [
        "| GEPA, 100 calls | 50 | 0 | 25.0 | | 100 | 1,500 | 7 |",
        "| **AdaIn**, 100 calls | 100 | | | +50.0 ± 635.3 | 100 | 1,500 | 7 |",
    ]
