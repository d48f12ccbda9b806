"""`PlainAdapter`: prompt format and reply parsing."""

import enum
from typing import Literal

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i import PlainAdapter
from dspy_l2i.program.rendering import render_messages
from tests.support import fakes


class City(pydantic.BaseModel):
    name: str
    people: int


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


def make_signature(**outputs):
    fields = {name: (annotation, dspy.OutputField()) for name, annotation in outputs.items()}
    return dspy.Signature({"text": (str, dspy.InputField()), **fields}, "Do it.")


def test_format_with_demos_matches_the_paper():
    prompt = PlainAdapter().format(make_signature(answer=str), [{"text": "a", "answer": "b"}], {"text": "{c}"})
    assert [message["content"] for message in render_messages(prompt)] == [
        "Instruction: Do it.\n\nInput: a",
        "Output: b",
        "Input: {c}\nOutput:",
    ]


@pytest.mark.parametrize(
    ("annotation", "reply", "expected"),
    [
        (str, " Output: two\nlines\n\nInput: more", "two\nlines"),
        (str, "answer: yes", "yes"),
        (int, "It is 1,200.", 1200),
        (float, "-0.5", -0.5),
        (bool, "True.", True),
        (Literal["card_lost", "refund"], "This is about a Card Lost.", "card_lost"),
        (Size, "Large!", Size.LARGE),
        (list[int], "```json\n[1, 2]\n```", [1, 2]),
        (City, '{"name": "Oslo", "people": 3}', City(name="Oslo", people=3)),
    ],
)
def test_parse_converts_a_reply_to_the_output_type(annotation, reply, expected):
    assert PlainAdapter().parse(make_signature(answer=annotation), reply) == {"answer": expected}


@pytest.mark.parametrize(
    ("annotation", "reply"),
    [(int, "3 or 4"), (Literal["good", "bad"], "good or bad"), (Literal["good", "bad"], "not good"), (str, " ")],
)
def test_ambiguous_reply_raises_after_one_call(annotation, reply):
    lm = fakes.make_lm(lambda prompt: reply)
    with dspy.context(lm=lm, adapter=PlainAdapter()), pytest.raises(dspy.AdapterParseError):
        dspy.Predict(make_signature(answer=annotation))(text="x")
    assert len(lm.engine.prompts) == 1


@given(st.from_regex(r"[a-z{}<>é]+( [a-z]+)*", fullmatch=True), st.integers(), st.lists(st.booleans()))
def test_multiple_outputs_survive_format_and_parse(note, count, flags):
    adapter, typed_signature = PlainAdapter(), make_signature(short_note=str, count=int, flags=list[bool])
    values = {"short_note": note, "count": count, "flags": flags}
    assert adapter.parse(typed_signature, adapter.format_assistant_message_content(typed_signature, values)) == values


def test_chain_of_thought_with_literal_output_lists_choices_and_parses_reasoning():
    lm = fakes.make_lm(lambda prompt: "It is red.\n**Answer:** no")
    with dspy.context(lm=lm, adapter=PlainAdapter()):
        prediction = dspy.ChainOfThought(make_signature(answer=Literal["yes", "no"]))(text="x")
    assert (str(prediction.reasoning), prediction.answer) == ("It is red.", "no")
    assert "answer: one of yes, no" in lm.engine.prompts[0]


def test_prompt_with_multiple_outputs_ends_with_the_first_output_name():
    prompt = PlainAdapter().format(
        make_signature(plan=str, answer=int), [{"text": "a", "plan": "b", "answer": 1}], {"text": "c"}
    )
    assert [message["content"] for message in render_messages(prompt)][1:] == ["plan: b\nanswer: 1", "Input: c\nplan:"]


def test_parse_returns_an_omitted_plan_as_empty():
    assert PlainAdapter().parse(make_signature(plan=str, answer=int), "\nanswer: 4") == {"plan": "", "answer": 4}
