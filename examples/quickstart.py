"""Both optimizers improve a classifier that sends a shop's support tickets to one of four teams.

The instruction does not say what each team handles, so they learn that from tickets.csv. Those tickets were written
for this example, and are model-labelled.
"""

import csv
from pathlib import Path
from typing import Literal

import common
import dspy

from dspy_l2i import AdaInConfig, AdaInOptimizer, AIOConfig, AIOOptimizer, Budget

TICKETS_PATH = Path(__file__).with_name("tickets.csv")


class Triage(dspy.Signature):
    """Classify the topic of a customer's message."""

    ticket: str = dspy.InputField()
    team: Literal["delivery", "payments", "accounts", "repairs"] = dspy.OutputField()


def main(argv: list[str] | None = None) -> dict[str, dspy.Module]:
    args = common.parse_arguments(argv, __doc__, default_calls=150, task_model=common.WRITER_MODEL)
    dspy.configure(**common.create_task_settings(args))
    trainset = list(csv.DictReader(TICKETS_PATH.read_text(encoding="utf-8").splitlines()))

    # With no metric given, an answer must match its label. One round of edits keeps the run short.
    budget, writer = Budget(calls=args.calls), common.create_prompt_model(args)
    optimizers = {
        "adain": AdaInOptimizer(prompt_model=writer, config=AdaInConfig(rounds=1), budget=budget),
        "aio": AIOOptimizer(engineer=args.engineer, config=AIOConfig(rounds=1), budget=budget),
    }
    results = {}
    for name, optimizer in optimizers.items():
        print(f"\n{type(optimizer).__name__}: {optimizer.estimate(dspy.Predict(Triage), trainset=trainset)}")
        compiled = results[name] = optimizer.compile(dspy.Predict(Triage), trainset=trainset)
        print(f"{compiled.l2i_report}\n\nThe best instruction:\n{compiled.l2i_report.predictors[0].after}\n")
        common.save_report(compiled.l2i_report, args.out / f"quickstart-{name}")
    return results


if __name__ == "__main__":
    main()
