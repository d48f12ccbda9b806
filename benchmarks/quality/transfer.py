"""Train one engineer over several tasks and save it. `python -m benchmarks.quality --engineer` accepts --out."""

import argparse
from pathlib import Path

import dspy

from benchmarks.quality.experiment import Experiment, Setup
from dspy_l2i import AIOOptimizer, Budget, InstructionEngineer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--calls", type=int, default=200, help="the budget per task")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--lm", default=Setup.lm)
    parser.add_argument("--api-base")
    parser.add_argument("--engineer", default=Setup.engineer)
    args = parser.parse_args()
    engineer = InstructionEngineer(args.engineer)
    for name in args.tasks:
        experiment = Experiment(Setup(lm=args.lm), name, "aio", args.calls, 0, args.data_dir, args.api_base)
        optimizer = AIOOptimizer(
            experiment.task.score_with_feedback, engineer=engineer, budget=Budget(calls=args.calls)
        )
        with dspy.context(lm=experiment.lm, adapter=experiment.adapter):
            compiled = optimizer.compile(experiment.build_program(), trainset=experiment.task.train)
        print(name, compiled.l2i_report, sep="\n")
        engineer.save(args.out)


if __name__ == "__main__":
    main()
