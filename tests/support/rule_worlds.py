"""Scripted tasks whose faults a writer can correct only after it is shown a failure."""

import random
import re
import zlib
from typing import Literal

import dspy
import numpy as np

from tests.support import fakes

TOPICS = re.findall(
    r"\w+",
    "refund invoice login password shipping address warranty repair discount upgrade "
    "privacy outage booking storage battery printer contract training license backup",
)
EXCEPTIONS = dict(
    zip(["urgent", "abroad", "student", "weekend", "trial", "business", "gift", "family"], TOPICS[1::2], strict=False)
)
_FILLERS = re.findall(r"\w+", "please today again quickly maybe still really thanks hello soon help need about issue")


class Triage(dspy.Signature):
    """Choose the queue for a support ticket."""

    text: str = dspy.InputField()
    answer: Literal[tuple(TOPICS)] = dspy.OutputField()


def make_tickets(count=200, seed=0):
    """A ticket's label is its topic, unless it has one of the eight words of `EXCEPTIONS`, as 40% do."""
    rng, examples = random.Random(seed), []
    for index in range(count):
        exception = list(EXCEPTIONS)[index % 20] if index % 20 < len(EXCEPTIONS) else ""
        topic = rng.choice([each for each in TOPICS if each != EXCEPTIONS.get(exception)])
        words = [topic, exception, *rng.sample(_FILLERS, 5)]
        rng.shuffle(words)
        text = " ".join(filter(None, words))
        examples.append(dspy.Example(text=text, answer=EXCEPTIONS.get(exception, topic)).with_inputs("text"))
    rng.shuffle(examples)
    return examples


def triage_ticket(prompt):
    words = fakes.parse_field(prompt, "text").split()
    labels = [label for word, label in re.findall(r"A ticket that says (\w+) goes to (\w+)\.", prompt) if word in words]
    return fakes.format_xml(answer=[*labels, *(word for word in words if word in TOPICS)][0])


def parse_failures(prompt):
    """Return the text of each failure that a writer is shown."""
    return re.findall(r"^Failure\n(.*?)(?=\n\n(?:Failure|A similar|Write)|\Z)", prompt, re.DOTALL | re.MULTILINE)


def format_exception_rule(word):
    return f"A ticket that says {word} goes to {EXCEPTIONS[word]}."


def write_triage_rule(prompt):
    """State the exception behind the first failure. Without one, restate the labels."""
    for failure in parse_failures(prompt):
        for word in EXCEPTIONS.keys() & failure.split():
            return format_exception_rule(word)
    return "\n".join(f"{topic}: tickets on the subject of {topic}." for topic in TOPICS)


def embed_words(texts):
    vectors = np.full((len(texts), 256), 0.001)
    for row, text in enumerate(texts):
        for word in text.split():
            vectors[row, zlib.crc32(word.encode()) % 256] += 1
    return vectors


def compute_accuracy(program, examples):
    return np.mean([program(**example.inputs()).answer == example.answer for example in examples])


# A catalogue in which 40% of the entries list an old price before the current one. Inputs and labels do not show it.

PRICE_RULE = "Ignore any price that is marked as superseded."


def _compute_price(item):
    return zlib.crc32(item.encode()) % 900 + 100


def look_up_price(item: str) -> str:
    """Return the catalogue entry of an item."""
    old_entry = f"price {_compute_price(item) + 7} (superseded); " if fakes.is_sampled(item[::-1], 0.4) else ""
    return f"{old_entry}price {_compute_price(item)}"


def make_price_examples(count=200, seed=0):
    items = [example.text for example in fakes.make_word_examples(count, seed)]
    return [dspy.Example(text=item, answer=str(_compute_price(item))).with_inputs("text") for item in items]


def read_price(prompt):
    return re.findall(r"price (\d+)", prompt)[-1 if PRICE_RULE in prompt else 0]


def write_price_rule(prompt):
    is_shown = any("(superseded)" in failure for failure in parse_failures(prompt))
    return PRICE_RULE if is_shown else "Give the price as a bare number."


class PriceLookup(dspy.Module):
    def __init__(self):
        self.respond = dspy.Predict(dspy.Signature("context, text -> answer", "Give the price of the item."))

    def forward(self, text):
        return self.respond(context=look_up_price(text), text=text)
