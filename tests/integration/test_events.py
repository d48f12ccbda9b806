"""The `on_event` callback."""

import logging
import re
from dataclasses import fields
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import get_args

import dspy
import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import SetupError
from dspy_l2i.report import events
from tests.support import fakes
from tests.support.runs import get_deterministic_result


def compile_words(on_event, script=fakes.solve_task):
    optimizer = fakes.make_adain(budget=Budget(calls=80), on_event=on_event)
    with dspy.context(lm=fakes.make_lm(script)):
        return optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples(40))


def test_callback_receives_the_public_events_in_order(compile_program):
    received = []
    report = compile_program(fakes.make_lm(fakes.solve_or_write), on_event=received.append).l2i_report
    assert all(isinstance(event, events.PublicEvent) for event in received)
    assert (received[0].optimizer, received[0].predictors) == (report.optimizer, ["self"])
    assert (received[0].settings["budget"]["calls"], received[0].settings["task_model"]) == (100, "fake/task")
    assert received[-1] == events.CompileFinished(report)
    assert [event for event in received if isinstance(event, events.ProgressPoint)] == report.milestones
    answers = [event for event in received if isinstance(event, events.WriterAnswered)]
    assert len(answers) == report.predictors[0].writer_request_count > 0


def test_callback_that_modifies_events_and_raises_does_not_change_the_result(monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "tracker-secret")
    received, handler = [], BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("dspy_l2i"), "handlers", [handler])

    def fail(event):
        received.append(event)
        if isinstance(event, events.ProgressPoint):
            event.score = -1
        raise ConnectionError("tracker-secret was refused")

    assert get_deterministic_result(compile_words(fail)) == get_deterministic_result(compile_words(None))
    names = dict.fromkeys(type(event).__name__ for event in received)
    assert len(received) > len(names)
    assert [record.getMessage() for record in handler.buffer] == [
        f"on_event failed on {name}: ConnectionError: [hidden] was refused" for name in names
    ]


@pytest.mark.parametrize(
    ("is_last", "stop_reason"),
    [
        (lambda event: event == events.PhaseStarted("holdout test"), "interrupted"),
        (lambda event: isinstance(event, events.CompileFinished), "perfect"),
    ],
)
def test_keyboard_interrupt_in_a_callback_keeps_the_best_program(is_last, stop_reason):
    received = []

    def interrupt(event):
        received.append(event)
        if is_last(event):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        compile_words(interrupt)
    program = caught.value.best_program
    assert "reverse" in program.signature.instructions
    assert program.l2i_report.stop_reason == stop_reason
    assert [event.report for event in received if isinstance(event, events.CompileFinished)] == [program.l2i_report]


def test_lm_calls_of_a_callback_are_not_charged_to_the_budget():
    lm = fakes.make_lm(lambda prompt: "noted", "fake/callback")
    report = compile_words(lambda event: lm(type(event).__name__)).l2i_report
    assert lm.engine.prompts[0] == "CompileStarted"
    assert set(report.spend) == {"fake/task", "fake/writer"}


async def receive_event(event):
    return event


@pytest.mark.parametrize("callback", [[print], "print", lambda: None, lambda name, event: None, receive_event])
def test_unusable_callback_is_rejected_by_the_constructor(callback):
    with pytest.raises(SetupError, match=r"on_event=.*a synchronous function that takes one event"):
        fakes.make_adain(on_event=callback)


def test_documentation_lists_every_public_event_with_its_fields():
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"^\| `([A-Z]\w+)\((.*?)\)` \|", page, re.MULTILINE))
    assert documented == {
        event.__name__: ", ".join(field.name for field in fields(event)) for event in get_args(events.PublicEvent)
    }
