"""The strategies that `AIOConfig.gradient` selects: how the engineer is perturbed, and how rewards update it."""

from collections.abc import Callable

import numpy as np
import torch

from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.aio.decoding import DecodedBatch, Rewards
from dspy_l2i.aio.text_bandit import standardize
from dspy_l2i.aio.thompson import estimate_gradient
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.local.decoder import GenerationRequest
from dspy_l2i.proposal.prompts import WriterPrompt

TRAINED_TEXT_COUNT = 6
MEZO_EPSILON_SCALE = 1e-2  # weights are about this much smaller than logits


class GradientEstimator:
    """The base class. It perturbs the logits, and never updates the engineer."""

    def __init__(self, trainer: Trainer, config: AIOConfig, rng: np.random.Generator) -> None:
        self._trainer, self._engineer, self._config, self._rng = trainer, trainer.engineer, config, rng

    def select_directions(self, count: int, select_arms: Callable[[int], np.ndarray]) -> np.ndarray:
        return select_arms(count)

    def generate(
        self, prompts: list[WriterPrompt], paired: list[WriterPrompt], directions: np.ndarray, epsilon: float
    ) -> list[GenerationRequest]:
        """Decode `prompts` unperturbed, and then `paired` at +`epsilon` and at -`epsilon` along `directions`."""
        biases = torch.from_numpy(directions * epsilon)
        return self._engineer.generate([*prompts, *paired, *paired], [*[None] * len(prompts), *biases, *-biases])

    def generate_texts(
        self, prompts: list[WriterPrompt], paired: list[WriterPrompt], directions: np.ndarray, epsilon: float
    ) -> list[tuple[str, bool]]:
        """Return each result of `generate` as it is stored: its text, and whether it ended before the token limit."""
        return [
            (each.text, each.finish_reason == "stop") for each in self.generate(prompts, paired, directions, epsilon)
        ]

    def update_engineer(self, batch: DecodedBatch, rewards: Rewards) -> None:
        pass


class LogitGradient(GradientEstimator):
    """Eq. 3 and Eq. 4."""

    def update_engineer(self, batch: DecodedBatch, rewards: Rewards) -> None:
        greedy, gradient = batch.greedy[0], estimate_gradient(batch.directions, rewards.slopes)
        self._trainer.step_on_logits(self._engineer.encode_prompt(greedy.prompt), greedy.tokens, gradient)


class TextGradient(GradientEstimator):
    """Makes the best texts so far more likely and the worst less likely.

    All are trained under one of the round's prompts, so that it is encoded once, and so that a text induced from other
    examples is learned for these too.
    """

    def update_engineer(self, batch: DecodedBatch, rewards: Rewards) -> None:
        pool, values = rewards.pool, rewards.values
        best_prompt = pool[int(np.argmax(np.nan_to_num(values, nan=-np.inf)))].prompt
        prompt = next((each.prompt for each in batch.greedy if each.prompt.prefill == best_prompt.prefill), best_prompt)
        order = [i for i in np.argsort(-values) if pool[i].prompt.prefill == prompt.prefill and not np.isnan(values[i])]
        extremes = list(dict.fromkeys(order[: TRAINED_TEXT_COUNT // 2] + order[-TRAINED_TEXT_COUNT // 2 :]))
        tokens = self._engineer.encode_prompt(prompt)
        self._trainer.step_on_texts([(tokens, pool[index].tokens) for index in extremes], standardize(values[extremes]))


class MezoGradient(GradientEstimator):
    """MeZO: perturbs the weights instead of the logits. A direction is represented by its seed."""

    def select_directions(self, count: int, select_arms: Callable[[int], np.ndarray]) -> np.ndarray:
        return self._rng.integers(2**31, size=count)

    def generate(
        self, prompts: list[WriterPrompt], paired: list[WriterPrompt], directions: np.ndarray, epsilon: float
    ) -> list[GenerationRequest]:
        results = self._engineer.generate(prompts, [None] * len(prompts))
        scale = epsilon * (MEZO_EPSILON_SCALE if self._config.adapt_epsilon else 1)
        for sign in (1, -1):
            for seed, prompt in zip(directions.tolist(), paired, strict=True):
                with self._trainer.perturb_weights(seed, sign * scale):
                    results += self._engineer.generate([prompt], [None])
        return results

    def update_engineer(self, batch: DecodedBatch, rewards: Rewards) -> None:
        self._trainer.step_on_weights(batch.directions.tolist(), rewards.slopes)


GRADIENTS = {"frozen": GradientEstimator, "logits": LogitGradient, "text": TextGradient, "mezo": MezoGradient}
