"""The instructions that the engineer decodes, in one round and over a whole search."""

import math
from dataclasses import dataclass

import numpy as np

from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.proposal.prompts import WriterPrompt

TARGET_NEW_SHARE = 0.7  # of the decoded texts


@dataclass(frozen=True)
class DecodedInstruction:
    prompt: WriterPrompt
    tokens: list[int]
    text: str | None  # None if the reply is unusable


@dataclass(frozen=True)
class DecodedBatch:
    """Each prompt's greedy text, and the texts at +epsilon and -epsilon along each direction."""

    directions: np.ndarray
    epsilon: float
    greedy: list[DecodedInstruction]
    plus: list[DecodedInstruction]
    minus: list[DecodedInstruction]

    @property
    def instructions(self) -> list[DecodedInstruction]:
        return [*self.greedy, *self.plus, *self.minus]


@dataclass(frozen=True)
class Rewards:
    slopes: np.ndarray  # the finite difference along each direction of a batch (Eq. 4)
    pool: list[DecodedInstruction]  # every distinct usable instruction so far
    values: np.ndarray  # the estimated score of each instruction in `pool`, or NaN


def adapt_epsilon(config: AIOConfig, epsilon: float, new_share: float) -> float:
    """Return the next scale of the perturbation, which moves `new_share` towards `TARGET_NEW_SHARE`."""
    adapted = min(epsilon * math.exp(TARGET_NEW_SHARE - new_share), 1.6 * max(config.epsilon, 1))
    return adapted if config.adapt_epsilon else epsilon
