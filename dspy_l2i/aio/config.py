"""AIO's own settings."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dspy_l2i.validation import validate_fields

Tuning = Literal["lora", "probe", "full"]


@dataclass(frozen=True)
class AIOConfig:
    """The settings of `AIOOptimizer`. `paper()` gives Algorithm 1 as printed.

    Args:
        tuning: The trained weights of an engineer that is given by name.
        gradient: The gradient estimator. "logits" is Eq. 4.
        thompson: What Thompson sampling selects among.
        rounds: The number of rounds, T. None derives it from the budget.
        pairs: The number of antithetic pairs decoded per round, B.
        arms: The number of directions among which B are selected, K.
        epsilon: The scale of the perturbation.
        adapt_epsilon: Whether `epsilon` adapts to the share of new texts.
        nu: The exploration variance of Thompson sampling.
        beta: The distance of the mean logits that resets the posterior, in units of epsilon * sqrt(vocabulary size).
        learning_rate: Adam's learning rate. The default depends on `tuning`.
        exemplars: The number of examples in each prompt of the engineer.
        fresh_exemplars: Whether each round draws new examples.
        likelihood_examples: The number of labels that the engineer scores under each text, as a prior.
        validation: Evaluate every candidate on this many examples, instead of by successive halving.
        demos: The number of labelled examples added to a predictor that has no demos.

    Raises:
        SetupError: A setting has the wrong type or is out of range.
    """

    tuning: Tuning = "lora"
    gradient: Literal["text", "logits", "mezo", "frozen"] = "text"
    thompson: Literal["texts", "directions", "off"] = "texts"
    rounds: PositiveInt | None = None
    pairs: PositiveInt | None = None
    arms: PositiveInt = 10_000
    epsilon: PositiveFloat = 1.0
    adapt_epsilon: bool = True
    nu: PositiveFloat = 0.1
    beta: PositiveFloat = math.inf
    learning_rate: NonNegativeFloat | None = None
    exemplars: PositiveInt = 6
    fresh_exemplars: bool = True
    likelihood_examples: NonNegativeInt = 4
    validation: PositiveInt | None = None
    demos: NonNegativeInt = 0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def learns_rules(self) -> bool:
        """Whether a stated task gets a list of rules. The paper's settings and its ablations write one instruction."""
        return self.gradient in ("text", "frozen") and self.thompson == "texts" and not self.validation

    @classmethod
    def paper(cls, **changes: Any) -> "AIOConfig":
        """Create the paper's settings, which take up to 7,100 calls.

        Args:
            **changes: Settings to override. The paper's ablations are `thompson="off"` and `gradient="mezo"`.

        Returns:
            The config.

        Raises:
            SetupError: A setting has the wrong type or is out of range.
        """
        config = cls(
            gradient="logits",
            thompson="directions",
            rounds=10,
            pairs=3,
            epsilon=1e-3,
            adapt_epsilon=False,
            beta=100,
            exemplars=20,
            fresh_exemplars=False,
            likelihood_examples=0,
            validation=100,
        )
        return replace(config, **changes)
