"""The confusions, remaining failures and writer prompts of a complete compile."""

import random
from collections import Counter
from typing import Literal

import dspy
import pytest

from dspy_l2i import Budget, Report
from tests.support import fakes, intent_world
from tests.support import rule_worlds as worlds
from tests.support.reports import ParsedPage


@pytest.fixture(scope="module")
def compiled():
    return intent_world.compile_intents(example_count=200, calls=250)


def test_confusions_count_the_wrong_labels_of_the_same_held_out_examples(compiled):
    report = compiled.l2i_report
    before = Counter((row.label, row.output_before) for row in report.comparisons if not row.score_before)
    after = Counter((row.label, row.output_after) for row in report.comparisons if not row.score_after)
    assert before.total() > after.total() > 0
    assert {(row.expected, row.predicted): (row.count_before, row.count_after) for row in report.confusions} == {
        key: (before[key], after[key]) for key in before + after
    }


def test_remaining_failures_are_those_of_the_compiled_program(compiled):
    report = compiled.l2i_report
    assert report.holdout_failures.failure_count == round((1 - report.score) * report.held_out_examples)
    assert report.holdout_failures.examples and report.search_failures.examples
    with dspy.context(lm=fakes.make_lm(intent_world.classify_message)):
        for failure in report.holdout_failures.examples + report.search_failures.examples:
            assert compiled(text=failure.input).answer == failure.output != failure.label
            assert failure.feedback == f"The customer wants to {failure.label.split('_')[0]} something."


def test_report_holds_the_saved_instruction_and_every_writer_request(compiled, tmp_path):
    compiled.l2i_report.save_json(tmp_path / "report.json")
    report = Report.load_json(tmp_path / "report.json")
    [record] = report.predictors
    assert report == compiled.l2i_report
    assert record.after == compiled.signature.instructions
    assert len(record.writer_requests) == record.writer_request_count == report.spend["fake/writer"].calls
    request = next(request for request in record.writer_requests if request.step == "errors")
    assert request.reply == intent_world.write_intent_rules(request.prompt)
    assert f"\n{request.prompt}" in ParsedPage(report.to_html()).texts


def compile_tags(script, metric=None, labels=("a", "b")):
    """Return the report of a task with two label fields, whose writer proposes nothing of use."""
    fields = {"text": (str, dspy.InputField()), "urgent": (bool, dspy.OutputField())}
    signature = dspy.Signature(fields | {"tags": (list[Literal["a", "b", "c"]], dspy.OutputField())}, "Tag it.")
    texts = [example.text for example in fakes.make_word_examples(40)]
    data = [dspy.Example(text=text, urgent=True, tags=list(labels)).with_inputs("text") for text in texts]
    optimizer = fakes.make_adain_with_writer(lambda prompt: "Think first.", metric=metric, budget=Budget(calls=60))
    with dspy.context(lm=fakes.make_lm(script)):
        return optimizer.compile(dspy.Predict(signature), trainset=data).l2i_report


def test_confusion_of_a_list_names_the_missed_and_the_extra_labels():
    report = compile_tags(lambda prompt: fakes.format_xml(urgent=True, tags='["c", "a"]'))
    [confusion] = report.confusions
    assert (confusion.field, confusion.expected, confusion.predicted) == ("tags", "b", "c")
    assert confusion.count_before == confusion.count_after == report.held_out_examples


def test_output_that_the_metric_accepts_is_no_confusion():
    report = compile_tags(
        lambda prompt: fakes.format_xml(urgent=True, tags='["c"]'), lambda example, prediction: prediction.urgent
    )
    assert report.holdout_failures.evaluated_count > 0
    assert (report.confusions, report.holdout_failures.examples) == ([], [])


def test_secrets_in_traces_feedback_and_replies_reach_neither_the_report_nor_a_callback(monkeypatch):
    secrets = ["the-search-service-credential", "sk-proj-Ab3dEf6hIj9kLm2nOp5q", "z.blatt@example.org", "Hunter2x"]
    monkeypatch.setenv("SEARCH_API_KEY", secrets[0])
    private_text = "{} {} {} password: {}".format(*secrets)

    def metric(example, prediction):
        return dspy.Prediction(score=example.answer == prediction.answer, feedback=f"Lookup {private_text}")

    def write_rule(prompt):
        return f"Use {' or '.join(secrets[1:])}." if worlds.parse_failures(prompt) else "Read the whole ticket."

    events = []
    options = {"metric": metric, "budget": Budget(calls=100), "on_event": events.append, "embedder": worlds.embed_words}
    optimizer = fakes.make_adain_with_writer(write_rule, **options)
    with dspy.context(lm=fakes.make_lm(worlds.triage_ticket)):
        report = optimizer.compile(dspy.Predict(worlds.Triage), trainset=worlds.make_tickets(80)).l2i_report
    assert any(private_text in prompt for prompt in optimizer.prompt_model.engine.prompts)
    redacted = "Lookup [hidden] [redacted] [redacted] password: [redacted]"
    assert report.holdout_failures.examples[0].feedback == redacted
    assert any(redacted in request.prompt for request in report.predictors[0].writer_requests)
    published = f"{report.to_dict()} {events}"
    assert [secret for secret in secrets if secret in published] == []


@pytest.mark.parametrize(
    ("metric", "shows_label"),
    [
        (lambda example, prediction: example.gold == prediction.answer, True),
        (lambda example, prediction: example["gold"] == prediction.answer, True),
        (lambda example, prediction: example.get("gold") == prediction.answer, True),
        (lambda example, prediction: prediction["answer"] == example.labels().gold, True),
        (lambda example, prediction: prediction.answer.lower() == example.toDict()["gold"], True),
        (lambda example, prediction: dict(example.copy())["gold"] == prediction.answer, True),
        (lambda example, prediction: prediction.answer.startswith("cancel"), False),
        (lambda example, prediction, rng=random.Random(0): rng.random(), False),  # noqa: B008
    ],
)
def test_columns_that_the_metric_does_not_need_reach_neither_writer_nor_report(metric, shows_label):
    rows = [
        {"text": each.text, "gold": each.answer, "customer": f"Lindqvist-{index % 3}"}
        for index, each in enumerate(intent_world.make_messages(80))
    ]
    optimizer = fakes.make_adain_with_writer(intent_world.write_intent_rules, metric=metric, budget=Budget(calls=90))
    with dspy.context(lm=fakes.make_lm(intent_world.classify_message)):
        report = optimizer.compile(dspy.Predict(intent_world.Intent), trainset=rows).l2i_report
    prompts = optimizer.prompt_model.engine.prompts
    assert prompts and "Lindqvist" not in "".join([*prompts, repr(report), report.to_html()])
    assert all(bool(row.label) is shows_label for row in report.comparisons)
