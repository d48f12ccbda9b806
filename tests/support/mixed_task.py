"""A task with two clusters of inputs, words and numbers, and fake LM scripts for it."""

import re

import dspy
import numpy as np
import pytest

from dspy_l2i import Budget
from tests.support import fakes

UNSEEN_EXAMPLES = fakes.make_word_examples(15, seed=9) + fakes.make_number_examples(15, seed=9)


def embed_first_character(texts):
    return [[text[0].isdigit(), text[0].isalpha(), ord(text[-1]) % 5 / 50] for text in texts]


def compile_mixed_task(script=fakes.solve_task, *, calls=120, data=None, student=None, **options):
    with dspy.context(lm=(lm := fakes.make_lm(script))):
        optimizer = fakes.make_adain(**{"embedder": embed_first_character, "budget": Budget(calls=calls)} | options)
        return optimizer.compile(
            student or fakes.make_program(), trainset=data or fakes.make_word_examples() + fakes.make_number_examples()
        ), lm


def compute_accuracy(program):
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        return np.mean([program(text=example.text).answer == example.answer for example in UNSEEN_EXAMPLES])


def solve_with_any_verb(prompt):
    """Solve both clusters if `prompt` contains either verb."""
    expected_verb = "double" if fakes.parse_field(prompt, "text").isdigit() else "reverse"
    return fakes.solve_task(re.sub("reverse|double", expected_verb, prompt))


def solve_with_demos(prompt):
    return solve_with_any_verb(f"reverse {prompt}" if prompt.count("<text>") > 2 else prompt)


def compile_until_interrupt(call_count, calls=200, **options):
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        if len(prompts) > call_count:
            raise KeyboardInterrupt
        return fakes.solve_task(prompt)

    with pytest.raises(KeyboardInterrupt) as caught:
        compile_mixed_task(script, calls=calls, num_threads=1, **options)
    return caught.value.best_program
