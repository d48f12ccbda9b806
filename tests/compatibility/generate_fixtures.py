"""Save the format 1 fixtures. It runs against the source of commit 35ebc81, in the directory that receives them.

python3.11 -m tests.compatibility.generate_fixtures files  # needs the tiny chat model in ./base_model
python3.14 -m tests.compatibility.generate_fixtures pickles
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dspy

from dspy_l2i import AdaInOptimizer, AIOConfig, AIOOptimizer, Budget, InstructionEngineer, LocalLM
from tests.compatibility import scenarios


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def compile_router(name):
    config = scenarios.ROUTER_CONFIGS[name]
    optimizer = AdaInOptimizer(embedder=scenarios.embed_texts, config=config, budget=Budget(calls=300))
    with dspy.context(lm=scenarios.make_lm()):
        return optimizer.compile(scenarios.make_program(), trainset=scenarios.make_examples())


def make_local_program():
    program = dspy.Predict(dspy.Signature("text -> answer", "Just reverse it."))
    program.set_lm(LocalLM(scenarios.BASE_MODEL, device="cpu", dtype="float32", max_tokens=5))
    return program


def save_programs():
    for name in scenarios.ROUTER_CONFIGS:
        compiled = compile_router(name)
        compiled.save(f"{name}.json")
        write_json(f"{name}.calls.json", scenarios.record_calls(compiled))
        if name == "routed":
            compiled.l2i_report.save_json("report_adain.json")
    make_local_program().save("local_lm.json")


def save_engineers():
    weight_sums = {}
    for tuning in scenarios.TUNINGS:
        engineer = InstructionEngineer(scenarios.BASE_MODEL, tuning=tuning, device="cpu", dtype="float32")
        optimizer = AIOOptimizer(engineer=engineer, config=AIOConfig(learning_rate=1e-3), budget=Budget(calls=100))
        with dspy.context(lm=scenarios.make_lm()):
            compiled = optimizer.compile(scenarios.make_program(), trainset=scenarios.make_examples())
        engineer.save(f"engineer_{tuning}")
        weight_sums[tuning] = {name: weight.double().sum().item() for name, weight in engineer.weights.items()}
    compiled.l2i_report.save_json("report_aio.json")
    write_json("engineer_weight_sums.json", weight_sums)


def save_run_directories():
    with TemporaryDirectory() as directory:
        base_model = scenarios.copy_base_model(scenarios.BASE_MODEL, Path(directory) / "model")
        engineer = scenarios.load_engineer(Path(), "lora", base_model)
        for name in scenarios.RUN_NAMES:
            scenarios.compile_run(name, f"run_{name}", lm := scenarios.make_lm(), engineer)
            write_json(f"run_{name}.prompt_hashes.json", scenarios.hash_task_prompts(lm))


def save_pickles():
    compile_router("routed").save("routed_program", save_program=True)
    make_local_program().save("local_lm_program", save_program=True)


if __name__ == "__main__":
    steps = {"files": (save_programs, save_engineers, save_run_directories), "pickles": (save_pickles,)}
    for save in steps[sys.argv[1]]:
        save()
