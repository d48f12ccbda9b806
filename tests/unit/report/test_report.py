"""JSON and pickle serialization of a report."""

import json
import math
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i import Report
from dspy_l2i.errors import LoadError
from tests.support.reports import make_full_report, make_routed_report


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} isn't JSON"))


@pytest.mark.parametrize("make_report", [make_routed_report, make_full_report, lambda: Report("AIOOptimizer")])
def test_saved_report_loads_equal(make_report, tmp_path):
    report, path = make_report(), tmp_path / "report.json"
    report.save_json(path)
    assert parse_strict_json(path.read_text())["calls"] == report.calls
    assert Report.load_json(path) == report


@given(st.text(st.characters()), st.floats())
def test_any_text_and_number_is_saved_as_strict_json(tmp_path_factory, text, number):
    path = tmp_path_factory.getbasetemp() / "any.json"
    report = replace(make_full_report(lambda location: location + text), score=number)
    report.save_json(path)
    parse_strict_json(path.read_text())
    assert Report.load_json(path) == replace(report, score=number if math.isfinite(number) else None)


def test_report_with_a_byte_order_mark_loads(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(make_full_report().to_dict()), encoding="utf-8-sig")
    assert Report.load_json(tmp_path / "report.json") == make_full_report()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 5, "optimizer": "X"}', "format 5, and this release reads 1 to 4"),
        ('{"signature": {}, "metadata": {}}', "wasn't written by Report.save_json"),
        ("[1]", "wasn't written by Report.save_json"),
        ('{"format": 1, "optimi', "Unterminated string"),
        ('{"format": 1, "optimizer": "X", "score": "high"}', "score"),
    ],
)
def test_invalid_report_file_raises_with_the_cause(tmp_path, content, cause):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(LoadError, match=rf"(?s)other\.json as a report: .*{cause}"):
        Report.load_json(tmp_path / "other.json")


def test_pickled_report_keeps_numbers_and_omits_user_text():
    data = pickle.dumps(make_full_report(lambda location: "private"))
    assert b"private" not in data
    assert b"dspy_l2i" not in data
    restored = pickle.loads(data)
    assert (restored.score, restored.interval, restored.calls, restored.stop_reason) == (0.75, (0.2, 0.8), 95, "budget")
