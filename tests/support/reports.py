"""Sample reports, and a parser for their HTML pages."""

import re
from html.parser import HTMLParser

import dspy

from dspy_l2i import Budget
from dspy_l2i.report.report import Report
from dspy_l2i.report.schema import (
    CandidateRecord,
    Confusion,
    ExampleComparison,
    FailedExample,
    FailureSample,
    PredictorRecord,
    ProgressPoint,
    Routing,
    RuleRecord,
    WriterRequest,
)
from dspy_l2i.runtime.budget import Spend
from tests.support import fakes


def make_routed_report():
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        optimizer = fakes.make_adain(budget=Budget(calls=400))
        return optimizer.compile(
            fakes.make_program(), trainset=fakes.make_word_examples(40) + fakes.make_number_examples(40)
        ).l2i_report


def make_full_report(text=lambda location: location):
    """Return a report with every field set. `text(location)` supplies the user text for each location."""
    name = text("name")
    routing = Routing(
        "routed",
        {"single": 0.5, "routed": 1.0},
        [text("first route"), text("second route")],
        [text("routed input"), "b", "c"],
        [[1.0, 0.0, 1.0], [0.0, 1.0, float("nan")]],
        [0, 1, 0],
    )
    tuned = PredictorRecord(
        name,
        text("before"),
        text("after"),
        text("note"),
        [{"role": "system", "content": text("message before")}],
        [{"role": "system", "content": text("message after")}],
        [{"round": 1, "mean_score": 0.25, "best_score": 0.5, "epsilon": 1.0}],
    )
    tuned.removed_text = [text("removed text")]
    tuned.rules = [RuleRecord(text("rule"), "errors", text("source"), [text("fixed input")], [text("broken input")])]
    tuned.writer_requests = [WriterRequest(text("step"), text("prompt"), text("reply"), 1)]
    tuned.writer_request_count = 2
    failure = FailedExample(text("hard input"), text("hard label"), text("wrong output"), 0.0, text("feedback"))
    routed = PredictorRecord("router", "old", text("first route"), routing=routing)
    routed.router_before = [text("old route")]
    return Report(
        "AdaInOptimizer",
        "budget",
        improved=True,
        baseline_score=0.25,
        score=0.75,
        challenger_score=0.75,
        interval=(0.2, 0.8),
        held_out_examples=3,
        seconds=12.0,
        spend={text("model"): Spend(90, 10, 5000, 400, 0.25), "writer": Spend(5, 0, 900, 100, 0.5, True)},
        candidates=[
            CandidateRecord(name, text("candidate"), "user", 1, 0.75, 4, True, [1.0, 1.0, 0.0, 1.0]),
            CandidateRecord(name, "", "baseline", 0, 0.5, 2, False, [1.0, 0.0]),
            CandidateRecord(name, "never run", "engineer", 2, None, 0, False),
            CandidateRecord("router", text("first route"), "induced", 1, 1.0, 1, True, [1.0]),
        ],
        milestones=[ProgressPoint(name, 0, 8, 400, "", 0.5), ProgressPoint(name, 1, 60, 4000, text("leader"), 0.75)],
        predictors=[tuned, routed],
        comparisons=[
            ExampleComparison(text("input"), text("label"), text("old output"), text("new output"), 0.0, 1.0),
            ExampleComparison("worse", "a", "a", "", 1.0, 0.0),
            ExampleComparison("same", "a", "a", "a", 1.0, 1.0),
        ],
        dropped={"duplicate": 3},
        failures=[{"input": text("failed input"), "error": text("error")}],
        unparsed_replies=2,
        confusions=[Confusion(text("field"), text("expected"), text("predicted"), 2, 1), Confusion("f", "a", "", 0, 1)],
        holdout_failures=FailureSample(3, 1, [failure]),
        search_failures=FailureSample(40, 2, [FailedExample(text("search input"), "a", "b", 0.5, "")]),
    )


class ParsedPage(HTMLParser):
    """`texts` lists the unescaped text nodes, and `tags` lists (name, attributes) pairs."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts = html, [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())
        self.charts = {attributes["alt"]: attributes["src"] for tag, attributes in self.tags if tag == "img"}

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data)


def read_diff(page, status):
    """Return the lines with `status` in the page's first diff."""
    block = page.html.split('<div class="diff">')[1].split("\n</div>")[0]
    return [ParsedPage(line).text for line in re.findall(rf'<div class="line {status}" dir="auto">(.*?)</div>', block)]
