"""AIO finds the instruction for a program that has none, from 60 examples."""

import common
import dspy

from dspy_l2i import AIOOptimizer, Budget

# Model-labelled. Nothing in the program says that the task is to form the plural.
PAIRS = """
cat:cats dog:dogs book:books car:cars tree:trees house:houses river:rivers chair:chairs apple:apples window:windows
garden:gardens teacher:teachers bottle:bottles planet:planets engine:engines letter:letters island:islands song:songs
bridge:bridges doctor:doctors flower:flowers pencil:pencils ticket:tickets market:markets camera:cameras road:roads
horse:horses table:tables cloud:clouds shirt:shirts lamp:lamps village:villages student:students key:keys boy:boys
box:boxes bus:buses church:churches dish:dishes watch:watches glass:glasses fox:foxes tomato:tomatoes hero:heroes
city:cities baby:babies story:stories party:parties country:countries family:families leaf:leaves knife:knives
wolf:wolves child:children man:men woman:women tooth:teeth foot:feet mouse:mice goose:geese
"""


def main(argv: list[str] | None = None) -> dspy.Module:
    args = common.parse_arguments(argv, __doc__, default_calls=200)
    dspy.configure(**common.create_task_settings(args))

    pairs = [pair.split(":") for pair in PAIRS.split()]
    trainset = [dspy.Example(word=word, answer=answer).with_inputs("word") for word, answer in pairs]
    program = dspy.Predict("word -> answer")

    # With no metric given, an answer must match its label. Half of the examples are reserved for the holdout test.
    optimizer = AIOOptimizer(engineer=args.engineer, budget=Budget(calls=args.calls))
    print(optimizer.estimate(program, trainset=trainset))
    compiled = optimizer.compile(program, trainset=trainset)

    report = compiled.l2i_report
    for label, module, score in [("Before", program, report.baseline_score), ("After", compiled, report.score)]:
        print(f"\n{label}: {module.signature.instructions}")
        print(f"  score on {report.held_out_examples} held-out examples: {score:.2f}")
        print(f"  butterfly -> {module(word='butterfly').answer}")
    print(f"\n{report}")
    common.save_report(report, args.out / "induction")
    return compiled


if __name__ == "__main__":
    main()
