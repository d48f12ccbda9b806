"""Time local models against plain transformers: `python -m benchmarks.performance.local_model lm round thompson`."""

import argparse
import logging
import tempfile
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import dspy
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3Config

from benchmarks import defaults, internals
from benchmarks.performance.timing import Stopwatch
from benchmarks.performance.transformers_baseline import Generate, TransformersBaseline
from dspy_l2i import InstructionEngineer, LocalLM

ROUND_DECODES, ROUND_TOKENS = 24, 16
_SHARED = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 32_768}
SHAPES = {  # the architectures of Llama-3.1-8B and of Qwen3-4B, the default engineer on a GPU
    "8b": LlamaConfig(vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, **_SHARED),
    "4b": Qwen3Config(
        vocab_size=151_936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        tie_word_embeddings=True,
        **_SHARED,
    ),
}


class Workload(NamedTuple):
    instruction_words: int  # shared by the calls of one run
    input_words: int  # the most; an input has at least three quarters of this
    reply_tokens: int


WORKLOADS = {
    "shared instruction": Workload(300, 8, 8),
    "long replies": Workload(0, 8, 64),
    "unshared inputs": Workload(0, 250, 8),
}
WORDS = ["river", "stone", "market", "letter", "window", "garden", "music", "winter", "doctor", "bridge", "paper"]


def measure_call(function: Callable[[], object]) -> Stopwatch:
    with Stopwatch().measure_time() as stopwatch:
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return stopwatch


def compare_contenders(label: str, contenders: Mapping[str, Callable[[int], object]], args: argparse.Namespace) -> None:
    """Print median times over interleaved runs, and the ratio of the fastest other contender's to the first's."""
    runs = [
        [measure_call(partial(run, seed)) for run in contenders.values()] for seed in range(args.warmups + args.repeats)
    ]
    seconds = np.array([[(each.wall_seconds, each.cpu_seconds) for each in run] for run in runs])
    timed = seconds[args.warmups :]
    medians = np.median(timed, axis=0)
    wall_ratio, cpu_ratio = medians[1:].min(0) / medians[0]
    print(f"{label}: {wall_ratio:.2f}x in wall time, {cpu_ratio:.2f}x in CPU time")
    for index, name in enumerate(contenders):
        (wall, cpu), walls = medians[index], timed[:, index, 0]
        print(
            f"  {name:22}{wall:7.3f} s ({walls.min():.3f} to {walls.max():.3f}, first {seconds[0, index, 0]:.3f}), "
            f"CPU {cpu:.3f} s",
            flush=True,
        )


def create_prompts(workload: Workload, call_count: int, seed: int) -> list[str]:
    """Each seed has its own instruction and inputs, so that no contender reuses an earlier run's cache."""
    rng = np.random.default_rng(seed)
    instruction = " ".join(rng.choice(WORDS, workload.instruction_words))
    lengths = rng.integers(workload.input_words * 3 // 4, workload.input_words + 1, call_count)
    return [
        f"{instruction}\nWords: {' '.join(rng.choice(WORDS, length))}\nWrite a long story with these words."
        for length in lengths
    ]


def save_random_model(shape: str, tokenizer_name: str, directory: str) -> None:
    """Random weights take the same time and memory as trained ones, and need no download."""
    AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
    with torch.device(internals.get_model_load_options()["device_map"]):
        AutoModelForCausalLM.from_config(SHAPES[shape], dtype=torch.bfloat16).save_pretrained(directory)


def measure_throughput(args: argparse.Namespace) -> None:
    """Time `args.calls` concurrent calls of each workload."""
    lms = {"LocalLM": LocalLM(args.model, cache=False)}
    if args.server:
        settings = {"api_base": args.server, "api_key": "none", "temperature": 0, "cache": False}
        lms["server"] = dspy.LM(f"hosted_vllm/{args.model}", **settings)
    with closing(TransformersBaseline(args.model)) as baseline, ThreadPoolExecutor(args.calls) as pool:

        def call_lm(lm: dspy.LM, workload: Workload, seed: int) -> None:
            list(pool.map(partial(lm, max_tokens=workload.reply_tokens), create_prompts(workload, args.calls, seed)))

        def call_baseline(generate: Generate, workload: Workload, seed: int) -> None:
            generate(baseline.encode_prompts(create_prompts(workload, args.calls, seed)), workload.reply_tokens)

        runners = {name: partial(call_lm, lm) for name, lm in lms.items()}
        runners |= {name: partial(call_baseline, generate) for name, generate in baseline.get_generators().items()}
        for run in runners.values():
            run(Workload(0, 1, 1), 0)  # starts threads and allocates caches
        for label, workload in WORKLOADS.items():
            compare_contenders(label, {name: partial(run, workload) for name, run in runners.items()}, args)


def measure_training_round(args: argparse.Namespace) -> None:
    """Decode 12 antithetic pairs of `ROUND_TOKENS` tokens from one prompt, then take a training step on all 24."""
    engineer, baseline = InstructionEngineer(args.model), TransformersBaseline(args.model, trainable=True)
    arms = torch.randn(ROUND_DECODES // 2, baseline.vocabulary_size, generator=torch.Generator().manual_seed(0))
    logit_biases = torch.cat([arms, -arms])
    logit_biases[:, baseline.tokenizer.eos_token_id] = -1e9  # every decode has the same length
    pairs = [(str(37 * n), str(37 * n + 1)) for n in range(6)]
    run_round, prompt = internals.create_training_round(engineer, pairs, logit_biases, ROUND_TOKENS)

    def run_baseline_round(generate: Generate, seed: int) -> None:
        baseline.train_on_replies(prompt, generate([prompt] * ROUND_DECODES, ROUND_TOKENS))

    with closing(baseline):
        contenders: dict[str, Callable[[int], object]] = {"engineer": lambda seed: run_round()}
        generators = baseline.get_generators(logit_biases)
        contenders |= {name: partial(run_baseline_round, generate) for name, generate in generators.items()}
        compare_contenders(f"round with a {len(prompt)}-token prompt", contenders, args)


def measure_thompson_sampling(args: argparse.Namespace) -> None:
    """Time round 10 in the paper's setting."""
    tracemalloc.start()
    run_round = internals.create_thompson_round(vocabulary_size=128_256, arm_count=10_000, pair_count=3)
    durations = [measure_call(run_round).wall_seconds for _ in range(10)]
    print(f"Thompson, round 10:   {durations[-1]:.3f} s, peak {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()


BENCHMARKS = {"lm": measure_throughput, "round": measure_training_round, "thompson": measure_thompson_sampling}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model", default=defaults.TASK_MODEL)
    parser.add_argument("--server", help="the /v1 URL of `transformers serve`, to compare with LocalLM")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this size, with the tokenizer of --model")
    parser.add_argument("--calls", type=int, default=32, help="concurrent calls in a run of `lm`")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--warmups", type=int, default=2, help="runs before those")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as model_directory:
        if args.shape:
            save_random_model(args.shape, args.model, model_directory)
            args.model = model_directory
        for name in args.benchmarks:
            BENCHMARKS[name](args)


if __name__ == "__main__":
    logging.getLogger("dspy").setLevel(logging.ERROR)  # DSPy warns of each response that reaches max_tokens
    main()
