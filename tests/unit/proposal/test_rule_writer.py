"""Topics, and the requests of `RuleWriter` for them."""

from typing import Literal

import dspy
import pydantic
import pytest

from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.leak_filter import LeakFilter
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.prompts import TaskContext
from dspy_l2i.proposal.rule_writer import RuleWriter
from dspy_l2i.proposal.screening import ProposalScreen
from dspy_l2i.proposal.topics import find_topics

SIGNATURE = dspy.Signature("text -> answer")


def make_exemplars(answers):
    return {
        index: Exemplar({"text": f"trip {index} to town{index}"}, {"answer": each})
        for index, each in enumerate(answers)
    }


def induce_rules(exemplars, write_reply, *, is_small, instruction=""):
    """Return the texts of the rules, and the prompts."""
    prompts = []

    def send(step, builders):
        prompts.extend(batch := [build(100_000) for build in builders])
        return [Reply(write_reply(prompt)) for prompt in batch]

    screen = ProposalScreen(LeakFilter("", exemplars.values()))
    writer = RuleWriter(TaskContext(user_instruction=instruction), screen, is_small)
    return [rule.text for rule in writer.induce_rules(find_topics(exemplars, SIGNATURE), exemplars, send)], prompts


@pytest.mark.parametrize(
    ("answers", "expected_names"),
    [
        (["yes", "no", "no"] * 4, ["no", "yes"]),
        ([["red", "big"], ["red"]] * 4, ["red", "big"]),
        ([str(index % 9) for index in range(60)], ["answer"]),
        ([f"reply {index}" for index in range(12)], ["answer"]),
        (
            [{"city": f"town{index}", "mode": ["air", "sea"][index % 2]} for index in range(12)],
            ["answer"],
        ),
        ([{f"kim{index}@example.org": 1} for index in range(12)], ["answer"]),
        (["kim@example.org", "lee@example.org"] * 6, ["answer"]),
    ],
)
def test_topics_are_the_labels_of_categorical_fields_and_the_other_fields(answers, expected_names):
    assert [topic.name for topic in find_topics(make_exemplars(answers), SIGNATURE)] == expected_names


def test_labels_of_several_fields_are_named_with_their_field():
    trip = pydantic.create_model("Trip", city=str, is_urgent=bool, is_paid=bool)
    answers = [trip(city=f"town{index}", is_urgent=index < 8, is_paid=index > 7) for index in range(12)]
    topics = find_topics(make_exemplars(answers), SIGNATURE.with_updated_fields("answer", type_=trip))
    labels = ["is_urgent=True", "is_urgent=False", "is_paid=False", "is_paid=True"]
    assert [topic.name for topic in topics] == [f"answer.{name}" for name in ["city", *labels]]
    assert topics[0].is_extracted


def test_choices_of_a_literal_are_labels_even_with_one_example_each():
    signature = SIGNATURE.with_updated_fields("answer", type_=Literal["a", "b", "c"])
    assert [topic.label for topic in find_topics(make_exemplars("ab"), signature)] == ["a", "b"]


def test_hosted_writer_defines_120_labels_in_three_requests():
    def define_labels(prompt):
        labels = prompt.question.partition("most like it: ")[2].splitlines()[0].split(", ")
        return "\n".join(f"{label}: inputs of that kind." for label in labels)

    labels = [f"kind_{index}" for index in range(120)]
    texts, prompts = induce_rules(make_exemplars(labels * 3), define_labels, is_small=False)
    assert (texts, len(prompts)) == ([f"{label}: inputs of that kind." for label in labels], 3)


@pytest.mark.parametrize(
    ("instruction", "prefill"), [("Classify the trip.", " the"), ("Ordne die Reise einer Klasse zu.", "")]
)
def test_small_writer_gets_one_request_per_label_with_a_prefill_only_in_english(instruction, prefill):
    texts, prompts = induce_rules(
        make_exemplars(["air", "sea"] * 6), lambda prompt: "journeys.", is_small=True, instruction=instruction
    )
    assert texts == ["air: journeys.", "sea: journeys."]
    assert [(prompt.prefill, "trip 1 " in prompt.question) for prompt in prompts] == [(prefill, False), (prefill, True)]


def test_small_writer_is_asked_again_for_a_label_whose_reply_was_unusable():
    replies = iter(["journeys."] * 3 + ["", "long voyages."])
    texts, prompts = induce_rules(
        make_exemplars(["air", "bus", "car", "sea"] * 6), lambda _: next(replies), is_small=True
    )
    assert texts[3:] == ["sea: long voyages."]
    assert prompts[3] != prompts[4]


def test_rule_with_a_private_value_is_dropped_and_the_others_are_kept():
    exemplars = make_exemplars(["air", "sea"] * 6)
    exemplars[0].inputs["text"] = "mail kim@example.org"
    reply = "air: mail from kim@example.org. Mostly long journeys by plane.\nsea: journeys by ship."
    assert induce_rules(exemplars, lambda prompt: reply, is_small=False)[0][:1] == ["sea: journeys by ship."]


def test_screen_drops_a_line_of_the_kept_instruction_unless_it_has_no_word():
    screen = ProposalScreen(LeakFilter("", []), kept_instruction='Reply in JSON.\n{\n"name": "text"\n}')
    template = 'For a company, write:\n{\n"company": "text"\n}'
    assert screen.extract_instruction(Reply(f"Reply in JSON.\n{template}")) == template
