"""A report in format 3, which has rules but no confusions, failures or writer prompts."""

import json
from pathlib import Path

from dspy_l2i import Report
from tests.compatibility.test_format_1 import assert_contains
from tests.support.reports import ParsedPage

PATH = Path(__file__).parent / "format_3" / "report.json"


def test_report_keeps_every_value_and_omits_the_sections_that_it_lacks():
    report = Report.load_json(PATH)
    assert_contains(report.to_dict() | {"format": 3}, json.loads(PATH.read_bytes()))
    text = ParsedPage(report.to_html()).text
    assert "Fixed fixed input Broken broken input errors: a mistaken for b 1 1" in text
    assert not [heading for heading in ("Confusions", "Remaining failures", "writer's prompts") if heading in text]
