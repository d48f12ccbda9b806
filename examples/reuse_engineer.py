"""Train one instruction engineer over two tasks, save it, then load it for a task that it has not seen."""

import argparse
import gc

import common
import dspy
import sample_data

from dspy_l2i import AIOOptimizer, Budget, InstructionEngineer


def compile_task(engineer: InstructionEngineer, task: str, pairs: str, args: argparse.Namespace) -> dspy.Module:
    """Given an InstructionEngineer instead of a model name, `compile` trains it further."""
    optimizer = AIOOptimizer(engineer=engineer, budget=Budget(calls=args.calls))
    compiled = optimizer.compile(dspy.Predict("word -> answer"), trainset=sample_data.create_word_examples(pairs))
    print(f"\n{task}: {compiled.signature.instructions}\n{compiled.l2i_report}")
    common.save_report(compiled.l2i_report, args.out / f"engineer-{task}")
    return compiled


def main(argv: list[str] | None = None) -> dspy.Module:
    args = common.parse_arguments(argv, __doc__, default_calls=150)
    dspy.configure(**common.create_task_settings(args))

    engineer = InstructionEngineer(args.engineer)
    compile_task(engineer, "opposites", sample_data.OPPOSITES, args)
    compile_task(engineer, "past-tenses", sample_data.PAST_TENSES, args)
    engineer.save(args.out / "engineer")  # the LoRA adapter, without the base model
    del engineer
    gc.collect()  # so that only one copy of the model is in memory

    engineer = InstructionEngineer.load(args.out / "engineer")
    proposals = engineer.propose(sample_data.create_word_examples(sample_data.CAPITALS), n=3)
    print("\nProposed for a new task, with no call to the task LM:", *proposals, sep="\n- ")
    return compile_task(engineer, "capitals", sample_data.CAPITALS, args)


if __name__ == "__main__":
    main()
