"""A task with 50 labels, on which some errors can be corrected by a rule and others remain."""

import random
import re
from typing import Literal

import dspy

from dspy_l2i import Budget
from tests.support import fakes
from tests.support import rule_worlds as worlds

ACTIONS = ["cancel", "change", "explain", "renew", "track"]
INTENTS = [f"{action}_{topic}" for topic in worlds.TOPICS[:10] for action in ACTIONS]
SYNONYMS = {"stop": "cancel", "swap": "change", "extend": "renew", "follow": "track"}
_OPENINGS = ["Hello, I would like to", "Could you please", "I need to", "Is there a way to", "Help me", "How do I"]
_ENDINGS = ["today?", "as soon as possible.", "before the weekend.", "for my team.", "again?", "from the app."]


class Intent(dspy.Signature):
    """Choose the intent of a customer's message.
    Pick exactly one."""

    text: str = dspy.InputField()
    answer: Literal[tuple(INTENTS)] = dspy.OutputField()


def make_messages(count=400, seed=0):
    """Half of the messages use a word of `SYNONYMS` for their action, if it has one."""
    rng, synonym_by_action = random.Random(seed), {action: word for word, action in SYNONYMS.items()}
    labels_by_text = {}
    while len(labels_by_text) < count:
        action, topic = (label := rng.choice(INTENTS)).split("_")
        verb = rng.choice([action, synonym_by_action.get(action, action)])
        labels_by_text[f"{rng.choice(_OPENINGS)} {verb} my {topic} {rng.choice(_ENDINGS)}"] = label
    return [dspy.Example(text=text, answer=label).with_inputs("text") for text, label in labels_by_text.items()]


def classify_message(prompt):
    """Read an unknown verb as "explain", and 12% of all verbs as "change" whatever the instruction is."""
    text = fakes.parse_field(prompt, "text")
    verb, topic = re.search(r"(\w+) my (\w+)", text).groups()
    action = verb if verb in ACTIONS else SYNONYMS[verb] if format_synonym_rule(verb) in prompt else "explain"
    return fakes.format_xml(answer=f"{'change' if fakes.is_sampled(text, 0.12) else action}_{topic}")


def format_synonym_rule(word):
    return f'The verb "{word}" always means {SYNONYMS[word]}, whatever the subject is.'


def write_intent_rules(prompt):
    if not (failures := worlds.parse_failures(prompt)):
        return "\n".join(f"{label}: the customer asks to {label.replace('_', ' their ')}." for label in INTENTS)
    words = [word for word in SYNONYMS if any(f"{word} my" in failure for failure in failures)]
    return format_synonym_rule(words[0]) if words else "Read the whole message before choosing."


def score_with_feedback(example, prediction):
    is_correct = example.answer == prediction.answer
    feedback = "" if is_correct else f"The customer wants to {example.answer.split('_')[0]} something."
    return dspy.Prediction(score=is_correct, feedback=feedback)


def compile_intents(*, student=None, example_count=400, calls=400, metric=score_with_feedback, **options):
    options = {"embedder": worlds.embed_words, "budget": Budget(calls=calls), "num_threads": 1} | options
    optimizer = fakes.make_adain_with_writer(write_intent_rules, metric=metric, **options)
    with dspy.context(lm=fakes.make_lm(classify_message)):
        return optimizer.compile(student or dspy.Predict(Intent), trainset=make_messages(example_count))
