"""The programs, data and LMs behind the format 1 fixtures.

The fixtures store hashes of these values and the import path of `embed_texts`, so an edit here invalidates them. Only
public names are imported, because `generate_fixtures.py` runs this module against the released source.
"""

import os
import random
import re
import shutil
import string
import zlib

import dspy
import numpy as np
from dspy.lm15 import Message, Response, Usage

from dspy_l2i import AdaInConfig, AdaInOptimizer, AIOConfig, AIOOptimizer, Budget, InstructionEngineer

BASE_MODEL = "base_model"
TUNINGS = ("lora", "probe", "full")
ROUTER_CONFIGS = {
    "routed": AdaInConfig(mode="routed"),
    "voted": AdaInConfig(mode="voted", top_k=3),
    "nearest_demos": AdaInConfig(demos=2),
}
RUN_NAMES = ("default_metric", "custom_code", "aio")
PROBE_INPUTS = ("stressed", "drawer", "21", "4096")


class RecordingEngine:
    """Solves the task or writes an instruction, depending on the prompt, and records every prompt."""

    def __init__(self):
        self.prompts = []

    def __deepcopy__(self, memo):
        return self

    def complete(self, request):
        parts = [part.text for message in request.messages for part in message.parts]
        prompt = "\n".join([request.system or "", *parts])
        self.prompts.append(prompt)
        reply = solve_task(prompt) if "<text>" in prompt else write_instruction(prompt)
        usage = Usage(input_tokens=len(prompt) // 4, output_tokens=len(reply) // 4 + 1)
        return Response(None, request.model, Message.assistant(reply), "stop", usage)


class CustomProgram(dspy.Module):
    def __init__(self):
        self.solve = make_program()

    def forward(self, text):
        return self.solve(text=text.strip())


def solve_task(prompt):
    text = re.findall(r"<text>\n(.*?)\n</text>", prompt)[-1]
    verb, answer = ("double", 2 * int(text)) if text.isdigit() else ("reverse", text[::-1])
    first_verb = re.search("reverse|double", prompt)
    return f"<answer>\n{answer if first_verb and first_verb[0] == verb else 'unsure'}\n</answer>"


def write_instruction(prompt):
    suffix = ("with care", "exactly", "without comment")[zlib.crc32(prompt.encode()) % 3]
    return f"Just {'double' if re.search(r'(?m)^Input: [0-9]', prompt) else 'reverse'} it {suffix}."


def score_answer(example, prediction, trace=None):
    return float(example.answer == prediction.answer)


def embed_texts(texts):
    return np.array([[text[0].isdigit(), text[0].isalpha(), ord(text[-1]) % 5 / 50] for text in texts])


def make_lm():
    return dspy.LM("fixture/model", engine=RecordingEngine(), cache=False)


def make_program():
    return dspy.Predict("text -> answer")


def make_examples(count=30):
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=7)) for _ in range(count)]
    pairs = [(word, word[::-1]) for word in words] + [(str(n), str(2 * n)) for n in range(1000, 1000 + 7 * count, 7)]
    return [dspy.Example(text=text, answer=answer).with_inputs("text") for text, answer in pairs]


def record_calls(program):
    """Return the answer to each of `PROBE_INPUTS`, and the prompts that `program` sent for them."""
    with dspy.context(lm=(lm := make_lm())):
        return {"answers": [program(text=text).answer for text in PROBE_INPUTS], "prompts": lm.engine.prompts}


def hash_task_prompts(lm):
    return sorted(zlib.crc32(prompt.encode()) for prompt in lm.engine.prompts if "<text>" in prompt)


def copy_base_model(source, destination):
    """Copy the model with fixed modification times, which are part of a local model's fingerprint."""
    for file in shutil.copytree(source, destination).iterdir():
        os.utime(file, (0, 0))
    return str(destination)


def load_engineer(fixture_directory, tuning, base_model):
    directory = fixture_directory / f"engineer_{tuning}"
    return InstructionEngineer.load(directory, base=base_model, device="cpu", dtype="float32")


def compile_run(name, run_directory, lm, engineer=None):
    """Compile the run called `name` in `run_directory`. Only the "aio" run uses `engineer`."""
    options = {"budget": Budget(calls=100), "run_dir": run_directory, "num_threads": 1}
    if name == "aio":
        config = AIOConfig.paper(rounds=2, epsilon=1, exemplars=2, validation=4)
        optimizer = AIOOptimizer(engineer=engineer, config=config, **options)
    else:
        optimizer = AdaInOptimizer(score_answer if name == "custom_code" else None, embedder=embed_texts, **options)
    with dspy.context(lm=lm):
        program = CustomProgram() if name == "custom_code" else make_program()
        return optimizer.compile(program, trainset=make_examples()[:30])
