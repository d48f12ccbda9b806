"""AdaIn learns an instruction for each cluster of support tickets, and routes each new ticket to one of them."""

import common
import dspy
import sample_data

from dspy_l2i import AdaInOptimizer, Budget, InstructionRouter


def main(argv: list[str] | None = None) -> dspy.Module:
    args = common.parse_arguments(argv, __doc__, default_calls=600)
    dspy.configure(**common.create_task_settings(args))

    # The tickets form three clusters, each with a different type of answer. No example has a cluster label.
    optimizer = AdaInOptimizer(prompt_model=common.create_prompt_model(args), budget=Budget(calls=args.calls))
    compiled = optimizer.compile(dspy.Predict("ticket -> answer"), trainset=sample_data.create_ticket_examples())
    print(compiled.l2i_report)

    # `compile` returns a router only if it beats the best single instruction. Otherwise this is a plain dspy.Predict.
    is_router = isinstance(compiled, InstructionRouter)
    print("\nInstructions:", *(compiled.instructions if is_router else [compiled.signature.instructions]), sep="\n- ")
    for ticket in sample_data.NEW_TICKETS:
        print(f"\n{ticket} -> {compiled(ticket=ticket).answer}")
        if is_router:
            print(compiled.explain(ticket=ticket))  # makes no LM call

    common.save_report(compiled.l2i_report, args.out / "routing")
    return compiled


if __name__ == "__main__":
    main()
