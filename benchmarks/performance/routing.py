"""Measure what serving a router costs: `python -m benchmarks.performance.routing [calls] [startup]`.

`calls` times what routing adds to a call, embedding included. `startup` times a new process up to its first answer.
"""

import argparse
import asyncio
import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dspy
import numpy as np
from dspy.lm15 import Message, Request, Response, Usage
from wordfreq import top_n_list

from benchmarks import defaults, internals
from benchmarks.performance.timing import Stopwatch
from dspy_l2i import InstructionRouter, load
from tests.support.server import MockServer

WORDS = top_n_list("en", 3000)[100:]
INPUTS = {"A word": 1, "A sentence": 12, "A paragraph": 75, "50 kB": 7500}  # in words
EXAMPLE_COUNTS = (100, 1000, 10_000)
INSTRUCTION_COUNT, LABEL_COUNT, DISTINCT_SENTENCE_COUNT = 7, 77, 200
LABELS = [f"{first}_{second}" for first, second in zip(WORDS[:LABEL_COUNT], WORDS[1000:], strict=False)]
REPLY = f"<answer>{LABELS[0]}</answer>"
SIGNATURES = {"routes": "text -> answer", "shortlist": f"text -> answer: Literal{LABELS}"}
FIRST_ANSWER_SCRIPT = """
import json, pathlib, sys, time
import dspy, dspy_l2i
signature, path, embedder, lm_settings = json.loads(sys.argv[1])
dspy.configure(lm=dspy.LM(**lm_settings))
program = dspy_l2i.load(dspy.Predict(signature), path, embedder=embedder) if embedder else dspy.Predict(signature)
program(text="My card was charged twice for the same order.")
peak_kilobytes = int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
print(json.dumps([time.time(), time.process_time(), peak_kilobytes * 1024 / 1e6]))
"""


class ConstantEngine:
    def complete(self, request: Request) -> Response:
        return Response(None, request.model, Message.assistant(REPLY), "stop", Usage(1, 1))


class AsyncConstantEngine:
    async def complete(self, request: Request) -> Response:
        return ConstantEngine().complete(request)


def generate_text(rng: np.random.Generator, word_count: int) -> str:
    return " ".join(WORDS[index] for index in rng.integers(len(WORDS), size=word_count))


def build_router(router_type: str, embedder: Any, example_count: int) -> InstructionRouter:
    """Load a router from the format in docs/saving.md: several "routes", or a "shortlist" with one rule per label.

    Its vectors are those of random sentences with noise, so that the shortlist varies between inputs.
    """
    rng, has_shortlist = np.random.default_rng(0), router_type == "shortlist"
    vectors = internals.create_embedder(embedder)([generate_text(rng, 12) for _ in range(DISTINCT_SENTENCE_COUNT)])
    vectors = rng.normal(rng.choice(vectors, example_count), 0.01)
    rules = [[generate_text(rng, 20) for _ in LABELS]] if has_shortlist else [[word] for word in WORDS]
    instructions = rules[:INSTRUCTION_COUNT]
    router_state = {
        "format": 4,
        "instructions": instructions,
        "replaces": None,
        "mode": "single" if has_shortlist else "routed",
        "top_k": 1,
        "early_stop": True,
        "shots": 0,
        "embedder": None,
        "examples": [],
        "labels": {"answer": rng.choice(LABELS, example_count).tolist()} if has_shortlist else {},
        "probe": _encode_array(internals.embed_probe(embedder), "<f4"),
        "vectors": _encode_array(vectors, "<f2"),
        "scores": _encode_array(rng.integers(2, size=(len(instructions), example_count)), "<f4"),
        "kinds": _encode_array(np.zeros(example_count), "u1"),
        "lm": None,
    }
    predictor = dspy.Predict(SIGNATURES[router_type])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "router.json"
        path.write_text(json.dumps(predictor.dump_state() | {"l2i_router": router_state}))
        return load(predictor, path, embedder=embedder)


def _encode_array(array: np.ndarray, dtype: str) -> list[str]:
    return [base64.b64encode(array.astype(dtype).tobytes()).decode()]


def measure_milliseconds(call: Callable[..., Any], program: dspy.Module, text: str) -> np.ndarray:
    """Return the wall-clock and CPU milliseconds of one call."""
    with Stopwatch().measure_time() as stopwatch:
        call(program, text)
    return 1000 * np.array([stopwatch.wall_seconds, stopwatch.cpu_seconds])


def measure_added_time(call: Callable[..., Any], router: InstructionRouter, word_count: int, call_count: int) -> str:
    """Compare with the router's best instruction alone. No input recurs, so none is in the embedding cache."""
    rng, plain = np.random.default_rng(), router.unrouted()
    texts = (f"{generate_text(rng, word_count)}{index}" for index in range(call_count))
    added = [measure_milliseconds(call, router, text) - measure_milliseconds(call, plain, text) for text in texts]
    return "{:.2f} ({:.2f})".format(*np.median(added, axis=0))


def measure_routing(embedder: Any, call_count: int) -> None:
    lm = dspy.LM("constant/none", engine=ConstantEngine(), async_engine=AsyncConstantEngine(), cache=False)
    columns = ["Router", "Stored examples", *INPUTS, "A sentence, `acall`"]
    print(f"Median added milliseconds (CPU)\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with asyncio.Runner() as runner:
        workloads = [(lambda program, text: program(text=text, lm=lm), size) for size in INPUTS.values()]
        workloads.append((lambda program, text: runner.run(program.acall(text=text, lm=lm)), INPUTS["A sentence"]))
        for router_type in SIGNATURES:
            for example_count in EXAMPLE_COUNTS:
                router = build_router(router_type, embedder, example_count)
                cells = [measure_added_time(call, router, size, call_count) for call, size in workloads]
                print(f"| {router_type} | {example_count:,} | {' | '.join(cells)} |", flush=True)


def run_until_first_answer(python: str, arguments: list[Any]) -> list[float]:
    """Return the wall-clock seconds, CPU seconds and peak resident megabytes of a new process. It needs Linux."""
    environment = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    start_time = time.time()
    output = subprocess.check_output([python, "-c", FIRST_ANSWER_SCRIPT, json.dumps(arguments)], env=environment)
    answer_time, cpu_seconds, megabytes = json.loads(output)
    return [answer_time - start_time, cpu_seconds, megabytes]


def measure_startup(embedder: str, python: str, repeat_count: int) -> None:
    """The LM is DSPy's native client, and its server is on loopback. The first run of each row is a warm-up."""
    print("| Program | First answer, s | CPU, s | Peak memory, MB |\n|---|---|---|---|")
    with MockServer(lambda prompt: REPLY) as server, tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory) / "router.json")
        for example_count in (0, *EXAMPLE_COUNTS[1:]):
            if example_count:
                build_router("shortlist", embedder, example_count).save(path)
            arguments = [SIGNATURES["shortlist"], path, example_count and embedder, server.get_lm_settings()]
            samples = [run_until_first_answer(python, arguments) for _ in range(repeat_count + 1)]
            name = f"A shortlist of {example_count:,} examples" if example_count else "DSPy alone"
            print("| {} | {:.2f} | {:.2f} | {:.0f} |".format(name, *np.median(samples[1:], axis=0)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["calls", "startup"])
    parser.add_argument("--embedder", default=defaults.EMBEDDER)
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5, help="of each process in `startup`")
    parser.add_argument("--python", default=sys.executable, help="the interpreter for `startup`")
    args = parser.parse_args()
    if "calls" in (args.parts or ["calls"]):
        measure_routing(args.embedder, args.calls)
    if "startup" in args.parts:
        measure_startup(args.embedder, args.python, args.repeats)


if __name__ == "__main__":
    main()
