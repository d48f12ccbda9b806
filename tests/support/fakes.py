"""Fake LMs, datasets and optimizers for a task that an instruction solves by containing the correct verb.

The task LM reverses a word if the prompt contains "reverse", and doubles a number if it contains "double". The fake
writer chooses the verb that matches its examples, and the tiny model always writes "reverse".
"""

import base64
import random
import re
import string
import threading
import zlib

import dspy
import numpy as np
from dspy.lm15 import Message, Response, Usage, response_to_events

from dspy_l2i import AdaInOptimizer, AIOOptimizer
from dspy_l2i.program.instructions import remove_heading
from dspy_l2i.program.rendering import render_messages

IMAGE_BASE64 = base64.b64encode(b"not really a picture " * 500).decode()
DEFAULT_INSTRUCTION = dspy.Signature("text -> answer").instructions


class FakeEngine:
    """An engine that replies with `script(prompt)` and records every prompt in `prompts`."""

    def __init__(self, script):
        self.script, self.prompts, self._lock = script, [], threading.Lock()

    def complete(self, request):
        prompt = "\n".join(message["content"] for message in render_messages(request))
        with self._lock:
            self.prompts.append(prompt)
        reply = self.script(prompt)
        text, finish_reason = reply if isinstance(reply, tuple) else (reply, "stop")
        usage = Usage(input_tokens=len(prompt) // 4, output_tokens=len(text) // 4 + 1)
        return Response(None, request.model, Message.assistant(text), finish_reason, usage)

    def stream(self, request):
        yield from response_to_events(self.complete(request))

    def __deepcopy__(self, memo):
        return self


class AsyncFakeEngine:
    def __init__(self, engine):
        self.engine = engine

    async def complete(self, request):
        return self.engine.complete(request)

    async def stream(self, request):
        for event in self.engine.stream(request):
            yield event


def make_lm(script, name="fake/task", cache=False, **options):
    """Return an LM that replies with `script(prompt)`. `lm.engine.prompts` lists its calls."""
    engine = FakeEngine(script)
    return dspy.LM(name, engine=engine, async_engine=AsyncFakeEngine(engine), cache=cache, **options)


def parse_field(prompt, name):
    """Return the last value of the field `name` in a prompt in DSPy's XML format."""
    return re.findall(rf"<{name}>\n(.*?)\n</{name}>", prompt, re.DOTALL)[-1]


def solve_task(prompt):
    """Reply as the task LM. If `prompt` contains both verbs, only the first one applies."""
    text, verb = parse_field(prompt, "text"), re.search(r"reverse|double", prompt)
    expected = "double" if text.isdigit() else "reverse"
    answer = (str(2 * int(text)) if text.isdigit() else text[::-1]) if verb and verb[0] == expected else "unsure"
    return f"<answer>\n{answer}\n</answer>"


def write_instruction(prompt):
    """Reply as the writer. The wording depends on `prompt`, so different groups yield different instructions."""
    style = ["with care", "exactly", "and stop there", "without comment", "as asked"][zlib.crc32(prompt.encode()) % 5]
    inputs = re.findall(r"^Input: (.*)", prompt, re.MULTILINE)
    if not inputs:  # a self-correction step
        return f"Just {'double' if 'double' in prompt else 'reverse'} it {style}."
    return f"For each input, {'double' if inputs[0].isdigit() else 'reverse'} it {style}."


def solve_or_write(prompt):
    """Reply as the task LM or as the writer, depending on `prompt`."""
    return solve_task(prompt) if "<text>" in prompt else write_instruction(prompt)


def make_word_examples(count=60, seed=0):
    rng = random.Random(seed)
    texts = ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(count)]
    return [dspy.Example(text=text, answer=text[::-1]).with_inputs("text") for text in texts]


def make_number_examples(count=60, seed=0):
    values = random.Random(seed).sample(range(100, 100_000), count)
    return [dspy.Example(text=str(value), answer=str(2 * value)).with_inputs("text") for value in values]


def get_instruction(predictor):
    """Return the instruction of `predictor` without the heading of learned rules."""
    return remove_heading(predictor.signature.instructions)


def make_program():
    return dspy.Predict("text -> answer")


def embed_texts(texts):
    """Return the character counts and the digit count of each text."""
    vectors = np.zeros((len(texts), 33))
    for row, text in enumerate(texts):
        for char in text:
            vectors[row, ord(char) % 32] += 1
            vectors[row, 32] += 2 * char.isdigit()
    return vectors + 0.01


def make_adain(*args, **options):
    return AdaInOptimizer(
        *args, **{"prompt_model": make_lm(write_instruction, "fake/writer"), "embedder": embed_texts} | options
    )


def make_aio(engineer, *args, **options):
    return AIOOptimizer(*args, **{"engineer": engineer} | options)


def make_mixed_examples(count=30, seed=0):
    return make_word_examples(count, seed) + make_number_examples(count, seed)


def format_xml(**fields):
    return "\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in fields.items())


def is_sampled(text, rate):
    return zlib.crc32(text.encode()) % 1000 < 1000 * rate


def reply_unreliably(prompt):
    """Answer 70% of task prompts correctly, so that no search stops early on a perfect score."""
    return solve_or_write(prompt) if "<text>" not in prompt or is_sampled(prompt, 0.7) else "<answer>\nno\n</answer>"


def is_json_fallback(prompt):
    return "JSON" in prompt and "<text>" not in prompt


def reply_with_format_errors(prompt):
    """Reply as `reply_unreliably`, but omit the tags for 30% of candidate prompts to trigger DSPy's JSON fallback."""
    reply = reply_unreliably(prompt)
    if "<text>" in prompt and "Given the fields" not in prompt and is_sampled(prompt[::-1], 0.3):
        return "No tags here."
    return '{"answer": "no"}' if is_json_fallback(prompt) else reply


def make_adain_with_writer(script, **options):
    return make_adain(prompt_model=make_lm(script, "fake/writer"), **options)
