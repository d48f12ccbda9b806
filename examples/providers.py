"""Move a program to another LM: compile it, compile the result again under the new LM, and compare all of them.

The first LM is the small local one. The second is --lm or, without that, the larger local model.
"""

import common
import dspy
import sample_data

from dspy_l2i import AdaInOptimizer, Budget, Comparison, compare


def main(argv: list[str] | None = None) -> tuple[dict[str, dspy.Module], Comparison]:
    args = common.parse_arguments(argv, __doc__, default_calls=150)
    providers = {
        "first": common.create_local_settings(args.task_model),
        "second": common.create_hosted_settings(args) if args.lm else common.create_local_settings(args.engineer),
    }
    rows = [{"word": word, "answer": answer} for word, answer in sample_data.parse_pairs(sample_data.OPPOSITES)]
    trainset, devset = rows[:45], rows[45:]
    program = dspy.Predict("word -> answer")
    programs = {"as written": program}

    # Neither the program nor the optimizer names a provider. Each uses the LM in DSPy's settings.
    writer = common.create_prompt_model(args) or providers["second"]["lm"]
    optimizer = AdaInOptimizer(prompt_model=writer, budget=Budget(calls=args.calls))
    for name, settings in providers.items():
        with dspy.context(**settings):
            # The second compile starts from the result of the first.
            program = programs[f"compiled on {name}"] = optimizer.compile(program, trainset=trainset)
        print(f"The {name} LM is {settings['lm'].model}\n{program.l2i_report}")
        common.save_report(program.l2i_report, args.out / f"providers-{name}")
        print()

    # Differences are from what ran before the switch.
    comparison = compare(programs, providers, devset=devset).with_baseline("compiled on first", "first")
    print(comparison)
    return programs, comparison


if __name__ == "__main__":
    main()
