"""Time AdaIn and GEPA on scripted LMs with a hosted model's latency: `python -m benchmarks.performance.compile_time`.

The task has 20 labels and eight unstated rules, and the writer states a rule only when it is shown a failure.
"""

import argparse
import logging
import time
from collections.abc import Callable
from typing import Any

import dspy

from benchmarks.performance.timing import Stopwatch
from dspy_l2i import AdaInOptimizer, Budget
from tests.support import fakes, rule_worlds

TASK_SECONDS, WRITER_SECONDS, THREAD_COUNT, MAX_CALLS = 0.1, 1.0, 16, 600
GEPA_VALIDATION_SIZE = MAX_CALLS // 10


def create_slow_lm(script: Callable[[str], str], name: str, seconds: float) -> dspy.LM:
    def reply_slowly(prompt: str) -> str:
        time.sleep(seconds)
        return script(prompt)

    return fakes.make_lm(reply_slowly, name)


def compile_adain(program: dspy.Module, examples: list[dspy.Example], writer: dspy.LM) -> dspy.Module:
    options = {"budget": Budget(calls=MAX_CALLS), "num_threads": THREAD_COUNT, "progress": False}
    optimizer = AdaInOptimizer(prompt_model=writer, embedder=rule_worlds.embed_words, **options)
    return optimizer.compile(program, trainset=examples)


def compile_gepa(program: dspy.Module, examples: list[dspy.Example], writer: dspy.LM) -> dspy.Module:
    def compute_score(example: dspy.Example, prediction: dspy.Prediction, *_: Any) -> dspy.Prediction:
        is_correct = example.answer == prediction.answer
        return dspy.Prediction(score=float(is_correct), feedback="Correct." if is_correct else "Wrong.")

    def propose_instructions(
        candidate: dict[str, str], reflective_dataset: dict[str, Any], components_to_update: list[str]
    ) -> dict[str, str]:
        [name] = components_to_update
        failures = [
            f"Failure\n{each['Inputs']['text']}" for each in reflective_dataset[name] if each["Feedback"] == "Wrong."
        ]
        return {name: candidate[name] + "\n" + writer("\n\n".join(failures))[0]}

    optimizer = dspy.GEPA(
        compute_score,
        max_metric_calls=MAX_CALLS,
        reflection_lm=writer,
        instruction_proposer=propose_instructions,
        num_threads=THREAD_COUNT,
    )
    return optimizer.compile(program, trainset=examples[GEPA_VALIDATION_SIZE:], valset=examples[:GEPA_VALIDATION_SIZE])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each draws its own 200 examples")
    for seed in parser.parse_args().seeds:
        for name, compile_program in (("AdaIn", compile_adain), ("GEPA", compile_gepa)):
            lm = create_slow_lm(rule_worlds.triage_ticket, "fake/task", TASK_SECONDS)
            writer = create_slow_lm(rule_worlds.write_triage_rule, "fake/writer", WRITER_SECONDS)
            with dspy.context(lm=lm), Stopwatch().measure_time() as stopwatch:
                compiled = compile_program(
                    dspy.Predict(rule_worlds.Triage), rule_worlds.make_tickets(200, seed), writer
                )
            with dspy.context(lm=fakes.make_lm(rule_worlds.triage_ticket)):
                accuracy = rule_worlds.compute_accuracy(compiled, rule_worlds.make_tickets(100, seed=99))
            calls = f"{len(lm.engine.prompts)} + {len(writer.engine.prompts)} calls"
            print(f"{name:5} seed {seed}: {stopwatch.wall_seconds:.1f} s, {calls}, accuracy {accuracy:.0%}")


if __name__ == "__main__":
    logging.getLogger("dspy").setLevel(logging.ERROR)
    main()
