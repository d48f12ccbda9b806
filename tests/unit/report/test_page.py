"""The HTML page and the notebook view."""

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import dspy
import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_l2i import Budget, Report
from dspy_l2i.report import charts
from dspy_l2i.report.page import MAX_ROWS
from dspy_l2i.report.schema import (
    CandidateRecord,
    Confusion,
    ExampleComparison,
    PredictorRecord,
    ProgressPoint,
    Routing,
    RuleRecord,
)
from tests.support import fakes
from tests.support.reports import ParsedPage, make_full_report, make_routed_report, read_diff

MARKUP_TEXT = """<script>alert("1")</script> </pre><img src=x> $\\frac{a$ & $x^2$ {{ 7*7 }} é 日本語 🙂"""


@pytest.fixture
def save_and_parse(tmp_path):
    def save_and_parse_report(report):
        report.save_html(tmp_path / "report.html")
        return ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))

    return save_and_parse_report


@pytest.fixture
def figures(monkeypatch):
    """Return a list that collects the chart figures instead of encoding them."""
    captured_figures = []
    monkeypatch.setattr(charts, "_to_data_uri", captured_figures.append)
    return captured_figures


def parse_page(*predictors, **fields):
    return ParsedPage(Report("X", "budget", predictors=list(predictors), **fields).to_html())


def test_aio_page_shows_charts_candidates_and_messages(save_and_parse, tiny_model):
    lm = fakes.make_lm(fakes.solve_task)
    with dspy.context(lm=lm):
        compiled = fakes.make_aio(tiny_model, budget=Budget(calls=120)).compile(
            fakes.make_program(), trainset=fakes.make_word_examples()
        )
    report = compiled.l2i_report
    page = save_and_parse(report)
    assert set(page.charts) == {
        "Score against calls and against tokens",
        "Scores and perturbation size by round",
        "The best candidates' scores on each example",
    }
    assert read_diff(page, "removed") == [fakes.DEFAULT_INSTRUCTION]
    assert read_diff(page, "added") == compiled.signature.instructions.split("\n")
    assert all(candidate.instruction in page.text for candidate in report.candidates)
    assert f"Fixed ({report.held_out_examples})" in page.text
    for messages in (report.predictors[0].messages_before, report.predictors[0].messages_after):
        assert "\n".join(message["content"] for message in messages) in lm.engine.prompts
        assert all(f"\n{message['content']}" in page.texts for message in messages)


def test_adain_page_lists_the_inputs_of_each_route(save_and_parse):
    report = make_routed_report()
    page, routing = save_and_parse(report), report.predictors[0].routing
    assert "Each instruction's score on each example" in page.charts
    assert "each input gets one of 2 instructions" in page.text
    for row, instruction in enumerate(routing.instructions):
        inputs = [text for text in routing.inputs if text.isdigit() == ("double" in instruction)]
        assert f"{row + 1} {instruction} {len(inputs)} {' '.join(inputs[:3])}" in page.text


def test_page_references_no_external_resource(save_and_parse):
    page = save_and_parse(make_full_report())
    assert len(page.charts) == 4
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "href" in attributes]
    for data_url in page.charts.values():
        svg = ElementTree.fromstring(base64.b64decode(data_url.removeprefix("data:image/svg+xml;base64,")))
        links = [value for node in svg.iter() for name, value in node.attrib.items() if name.endswith("href")]
        assert links and all(link.startswith(("#", "data:")) for link in links)


@pytest.mark.filterwarnings("error")
def test_markup_and_dollar_signs_in_data_are_rendered_as_text(save_and_parse):
    locations = []
    page = save_and_parse(make_full_report(lambda location: locations.append(location) or f"{location} {MARKUP_TEXT}"))
    assert [location for location in locations if f"{location} {MARKUP_TEXT}" not in page.text] == []
    tags = [tag for tag in page.tags if tag[0] != "mark"]  # texts with a common suffix count as edits of each other
    assert tags == save_and_parse(make_full_report()).tags


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("<>&\"'${}%"), min_size=1))
def test_any_text_is_rendered_unchanged(text):
    def render_text(text):
        comparison = ExampleComparison(text, text, text, text, 0, 1)
        return parse_page(PredictorRecord("p", text.replace("\n", " "), ""), comparisons=[comparison])

    assert render_text(text).tags == render_text("plain").tags
    assert render_text(text).texts.count(text) >= 4


def test_page_with_a_lone_surrogate_is_saved(save_and_parse):
    assert "cut \\ud83d" in save_and_parse(Report("X", predictors=[PredictorRecord("p", "cut \ud83d", "")])).text


def test_holdout_examples_are_grouped_into_fixed_broken_and_unchanged(save_and_parse):
    text = save_and_parse(replace(make_full_report(), milestones=[], predictors=[])).text
    headers = "Input Label Before After Score"
    assert f"Fixed (1) {headers} input label old output new output 0 → 1" in text
    assert f"Broken (1) {headers} worse a a none 1 → 0" in text
    assert f"Unchanged (1) {headers} same" in text


@pytest.mark.parametrize(
    ("stop_reason", "label"), [("budget", "Best found, not adopted"), ("interrupted", "Best so far, unchecked")]
)
def test_unconfirmed_instruction_is_not_labelled_as_the_result(save_and_parse, stop_reason, label):
    text = save_and_parse(Report("X", stop_reason, predictors=[PredictorRecord("p", "old", "new")])).text
    assert f"{label}. Lines added: 1, removed: 1. old new" in text
    assert "Adopted" not in text


def test_sections_are_in_the_order_of_a_review():
    text = ParsedPage(make_full_report().to_html()).text
    headings = ["Lines added", "Rules", "Confusions", "Remaining failures", "The writer's prompts", "Candidates"]
    assert sorted(headings, key=text.index) == headings


def test_diff_shows_dropped_and_edited_inherited_rules():
    rules = ["Keep this.", "Drop that one.", "Refunds go to billing today."]
    before = "\n".join(["Be brief.", *rules])
    after = "Be brief.\nKeep this.\nRefunds go to sales today.\nNew."
    page = parse_page(PredictorRecord("p", before, after, inherited_rules=rules))
    assert read_diff(page, "removed") == rules[1:]
    assert read_diff(page, "added") == ["Refunds go to sales today.", "New."]
    assert "Inherited rules dropped or edited: 2 of 3." in page.text
    assert re.findall("<mark>(.*?)</mark>", page.html) == ["billing ", "sales "]


def test_diff_of_two_routers_shows_the_changed_route():
    routing = Routing("routed", {}, ["Reverse it.", "Triple numbers."], [], [], [])
    record = PredictorRecord("p", "Be brief.", "Be brief.\n\nReverse it.", routing=routing)
    record.router_before = ["Reverse it.", ""]
    page = parse_page(record, candidates=[CandidateRecord("p", "Reverse it.", "induced", 1, 1.0, 1, True)])
    assert read_diff(page, "kept") == ["Be brief.", "", "[1] Reverse it."]
    assert read_diff(page, "removed") == ["[2] (your own instruction)"]
    assert read_diff(page, "added") == ["[2] Triple numbers."]


def test_every_rule_of_a_long_list_is_shown_with_tested_rules_first():
    rules = [RuleRecord(f"Define {index}.", "labels", "", [], []) for index in range(150)]
    rules += [
        RuleRecord("Weak.", "errors", "", ["a", "b"], ["c"]),
        RuleRecord("Strong.", "errors", "x", ["d", "e"], []),
    ]
    page = parse_page(PredictorRecord("p", "", "\n".join(rule.text for rule in rules), rules=rules))
    assert read_diff(page, "added") == [rule.text for rule in rules]
    assert "Strong. Inputs Fixed d e errors: x 2 0 Weak. Inputs Fixed a b Broken c errors 2 1 Define 0." in page.text
    assert all(f"{rule.text} labels" in page.text for rule in rules[:150])


def test_long_candidates_are_shown_as_differences_from_the_first():
    rules = "\n".join(f"Definition number {index}." for index in range(200))
    candidates = [CandidateRecord("p", f"{rules}\nEdit{index}", "errors", 1, 1.0, 1, False) for index in range(100)]
    page = parse_page(PredictorRecord("p", "", ""), candidates=candidates)
    assert "201 lines, against candidate 1: Edit99 Edit0" in page.text
    assert len(page.html) < 100_000


def test_confusions_without_a_challenger_have_one_count():
    text = parse_page(confusions=[Confusion("answer", "a", "", 3, 3)], held_out_examples=9).text
    assert "on 9 held-out examples: 3 by your program. Expected Predicted Count a none 3 Spend" in text


def test_empty_report_renders_without_charts(save_and_parse):
    page = save_and_parse(Report("AIOOptimizer"))
    assert "the run was interrupted" in page.text
    assert not page.charts


def test_page_with_50_000_comparisons_is_truncated(tmp_path):
    rows = [ExampleComparison("x" * 600, "a", "b", "a", 0, 1)] * 50_000
    Report("X", comparisons=rows).save_html(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(html) < 200_000
    assert f"{50_000 - MAX_ROWS:,} more are in the JSON" in html


def test_notebook_view_is_a_fragment_without_examples():
    page = ParsedPage(make_full_report(lambda location: f"[{location}] $x$")._repr_html_())
    assert "improved from 0.25 to 0.75" in page.text
    assert "Adopted. Lines added: 1, removed: 1. [before] $x$ [after] $x$" in page.text
    assert list(page.charts) == ["Score against calls and against tokens"]
    assert not [
        location
        for location in ("input", "label", "routed input", "message after", "fixed input", "prompt", "feedback")
        if f"[{location}]" in page.text
    ]
    assert [tag for tag, _ in page.tags[:2]] == ["style", "div"]
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(page.tags[1][1]["class"].split())


def test_user_matplotlib_settings_are_neither_used_nor_changed():
    expected = make_full_report()._repr_html_()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        user_settings = dict(matplotlib.rcParams.copy())
        assert make_full_report()._repr_html_() == expected
        assert dict(matplotlib.rcParams.copy()) == user_settings


def test_score_chart_plots_the_progress_points(figures):
    points = [ProgressPoint("name", 0, 8, 400, "", -2.0), ProgressPoint("name", 1, 60, 4000, "a", 7.0)]
    charts.plot_scores(replace(make_full_report(), milestones=points))
    calls, tokens = figures[0].axes
    assert calls.lines[0].get_xydata().tolist() == [[8, -2], [60, 7]]
    assert tokens.lines[0].get_xydata().tolist() == [[400, -2], [4000, 7]]
    assert [line.get_ydata()[0] for line in calls.lines[1:]] == [0.25, 0.75]


def test_heat_map_groups_by_route_and_masks_missing_scores(figures):
    charts.plot_heat_map([[0, 5, 1], [4, None, 3]], routes=[1, 0, 1])
    axes = figures[0].axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array().filled(np.nan), [[5, 0, 1], [np.nan, 4, 3]])
    assert [(box.get_x(), box.get_width(), round(box.get_center()[1])) for box in axes.patches] == [
        (0, 1, 1),
        (1, 2, 2),
    ]
