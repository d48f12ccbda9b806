"""`export_messages`."""

import json
import re
from contextlib import suppress

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i import PlainAdapter, export_messages, to_plain
from dspy_l2i.errors import SetupError
from tests.support import fakes
from tests.support.routers import DOUBLE_INSTRUCTION, REVERSE_INSTRUCTION, make_two_route_router, make_voting_router

TEMPLATE_SYNTAX = "Keep {text}, ${text}, $$5, {{other}}, {% if %} and \\1 as they are."


class TwoSteps(dspy.Module):
    def __init__(self):
        self.first, self.second = dspy.Predict("text -> topic"), dspy.ChainOfThought("topic -> answer")


def record_first_prompt(program, adapter=None, **inputs):
    """Return the first prompt that a real call sends."""
    lm = fakes.make_lm(lambda prompt: "x")
    with dspy.context(lm=lm, adapter=adapter), suppress(dspy.AdapterParseError):
        program(**inputs)
    return lm.engine.prompts[0]


def join_contents(messages):
    return "\n".join(message["content"] for message in messages)


def fill_template(messages, inputs):
    pattern = r"\{\{(" + "|".join(inputs) + r")\}\}"
    return [each | {"content": re.sub(pattern, lambda match: inputs[match[1]], each["content"])} for each in messages]


@pytest.mark.parametrize("adapter", [None, dspy.JSONAdapter(), dspy.ChatAdapter(), PlainAdapter()])
@pytest.mark.parametrize("module_class", [dspy.Predict, dspy.ChainOfThought])
def test_messages_are_those_of_a_real_call(module_class, adapter):
    program = module_class(dspy.Signature("text -> answer", TEMPLATE_SYNTAX))
    program.predictors()[0].demos = [dspy.Example(text="5", reasoning="twice", answer="ten")]
    messages = export_messages(program, {"text": "21"}, adapter=adapter)
    assert [message["role"] for message in messages[-3:]] == ["user", "assistant", "user"]
    assert {key for message in json.loads(json.dumps(messages)) for key in message} == {"role", "content"}
    assert join_contents(messages) == record_first_prompt(program, adapter, text="21")


@given(
    first=st.text('ab{}$\\"<&é\n', min_size=1).map("x{}x".format),
    second=st.sampled_from(["{{first}}", "{{second}}", "7"]),
)
def test_filled_template_equals_the_messages_for_those_inputs(first, second):
    program = dspy.Predict(dspy.Signature("first, second -> answer", TEMPLATE_SYNTAX))
    inputs = {"first": first, "second": second}
    assert fill_template(export_messages(program), inputs) == export_messages(program, inputs)


def test_template_has_placeholders_for_typed_inputs_and_none_for_a_history(caplog):
    program = dspy.Predict(dspy.Signature("history: dspy.History, count: int, tags: list[str] -> answer"))
    assert re.findall(r"\{\{\w+\}\}", join_contents(export_messages(program))) == ["{{count}}", "{{tags}}"]
    assert not caplog.records


@pytest.mark.parametrize(("text", "expected"), [("21", DOUBLE_INSTRUCTION), ("drawer", REVERSE_INSTRUCTION)])
def test_router_exports_the_route_of_the_input_with_its_shortlist_and_demos(text, expected):
    examples = [example.toDict() for example in fakes.make_mixed_examples(20)]
    router = make_two_route_router(shots=2, examples=examples, labels={"answer": ["word"] * 20 + ["number"] * 20})
    messages = export_messages(router, {"text": text})
    assert len(messages) == 6
    assert expected in messages[0]["content"]
    assert "is most likely" in messages[0]["content"]
    assert join_contents(messages) == record_first_prompt(router, text=text)


def test_voting_router_exports_its_first_voter():
    assert "Voter 1." in export_messages(make_voting_router([6, 9]), {"text": "same"})[0]["content"]


def test_router_has_a_template_only_as_a_plain_predictor():
    with pytest.raises(SetupError, match="to_plain"):
        export_messages(router := make_two_route_router())
    assert REVERSE_INSTRUCTION in export_messages(to_plain(router))[0]["content"]


def test_export_calls_no_lm_and_leaves_no_trace(lm):
    router = make_two_route_router()
    router.lm = lm
    with dspy.context(trace=(trace := [])):
        export_messages(router, dspy.Example(text="21"))
    assert (lm.engine.prompts, router.history, trace, router.lm) == ([], [], [], lm)


def test_predictor_is_selected_by_name():
    assert "{{topic}}" in export_messages(TwoSteps(), predictor="second.predict")[-1]["content"]


def test_image_is_exported_as_a_part():
    image = dspy.Image(f"data:image/png;base64,{fakes.IMAGE_BASE64}")
    parts = export_messages(dspy.Predict("photo: dspy.Image -> answer"), {"photo": image})[-1]["content"]
    assert [part["image_url"]["url"] for part in parts if part["type"] == "image_url"] == [image.url]


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        (TwoSteps(), {}, r"one of .*\['first', 'second.predict'\]"),
        (TwoSteps(), {"predictor": "third"}, "'third'"),
        (TwoSteps, {}, "instance"),
        (dspy.Predict("text -> answer"), {"inputs": {"txet": "x"}}, r"Missing: \['text'\]. Unknown: \['txet'\]"),
        (dspy.Predict("text -> answer"), {"inputs": "x"}, "must be a dict"),
        (dspy.Predict("text -> answer"), {"adapter": dspy.JSONAdapter}, "adapter must be"),
        (dspy.Predict("photos: list[dspy.Image] -> answer"), {}, "photos"),
        (dspy.Predict(dspy.Signature("text -> answer", "Keep {{text}}.")), {}, r"placeholder \{\{text\}\}"),
        (dspy.ReAct("text -> answer", tools=[]), {}, "agent"),
    ],
)
def test_invalid_argument_is_named_in_the_error(program, options, message):
    with pytest.raises(SetupError, match=message):
        export_messages(program, **options)
