"""Both steps of a pipeline get their own instruction, under one budget and one metric."""

import common
import dspy
import sample_data

from dspy_l2i import AIOOptimizer, Budget


class DestinationPipeline(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.find = dspy.Predict("ticket -> city")
        self.locate = dspy.Predict("city -> country")

    def forward(self, ticket: str) -> dspy.Prediction:
        city = self.find(ticket=ticket).city
        return dspy.Prediction(city=city, country=self.locate(city=city).country)


def score_prediction(example: dspy.Example, prediction: dspy.Prediction, trace: object = None) -> float:
    """Give 0.5 per correct field, so that a better first step raises the score while the second is still wrong."""
    return sum(prediction[name].strip(" .").lower() == example[name].lower() for name in ("city", "country")) / 2


def main(argv: list[str] | None = None) -> dspy.Module:
    args = common.parse_arguments(argv, __doc__, default_calls=600)
    dspy.configure(**common.create_task_settings(args))

    optimizer = AIOOptimizer(score_prediction, engineer=args.engineer, budget=Budget(calls=args.calls))
    compiled = optimizer.compile(DestinationPipeline(), trainset=sample_data.create_address_examples())
    print(f"{compiled.l2i_report}\n")

    for name, predictor in compiled.named_predictors():
        print(f"{name}: {predictor.signature.instructions}")
    ticket = "Can you ship it to my hotel in Milan?"
    result = compiled(ticket=ticket)
    print(f"\n{ticket} -> {result.city}, {result.country}")

    common.save_report(compiled.l2i_report, args.out / "pipeline")
    return compiled


if __name__ == "__main__":
    main()
