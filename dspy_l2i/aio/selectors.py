"""The strategies that `AIOConfig.thompson` selects: which directions are decoded, and which texts are evaluated."""

import math
from collections.abc import Callable

import numpy as np
import torch

from dspy_l2i.aio import text_bandit
from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.aio.decoding import DecodedBatch, Rewards
from dspy_l2i.aio.engineer import InstructionEngineer
from dspy_l2i.aio.thompson import DirectionSampler


class Selector:
    """The base class. It decodes random directions, and evaluates every new text."""

    evaluates_all_texts = True

    def __init__(
        self,
        engineer: InstructionEngineer,
        config: AIOConfig,
        rng: np.random.Generator,
        get_likelihood: Callable[[str], float],
    ) -> None:
        self._engineer, self._config, self._rng, self._get_likelihood = engineer, config, rng, get_likelihood
        self._sampler = DirectionSampler(engineer.decoder.vocabulary_size, config.nu, rng)

    def select_arms(self, count: int) -> np.ndarray:
        return self._sampler.select_arms(count, count)

    def rank_texts(self, texts: list[str], scores: np.ndarray) -> list[str]:
        """Return `texts` in the order of evaluation. `scores` is NaN for those not yet evaluated."""
        return texts

    def estimate_values(self, texts: list[str], scores: np.ndarray) -> np.ndarray:
        return scores

    def initialize_checkpoint(self, batch: DecodedBatch) -> None:
        """Called before each update of the engineer."""

    def update_posterior(self, batch: DecodedBatch, rewards: Rewards) -> None:
        pass


class DirectionSelector(Selector):
    """Thompson sampling over directions in logit space, as in the paper."""

    _reference_logits: torch.Tensor | None = None

    def select_arms(self, count: int) -> np.ndarray:
        return self._sampler.select_arms(count, self._config.arms)

    def initialize_checkpoint(self, batch: DecodedBatch) -> None:
        """Line 2. The first checkpoint is the untrained engineer's, so that the first update can cause a reset."""
        if self._reference_logits is None:
            self._reference_logits = self._compute_mean_logits(batch)

    def update_posterior(self, batch: DecodedBatch, rewards: Rewards) -> None:
        """Lines 9-16. Rewards are valid only near the mean logits at which they were measured."""
        logits = self._compute_mean_logits(batch)
        distance = 0.0 if self._reference_logits is None else (logits - self._reference_logits).norm().item()
        if distance > self._config.beta * batch.epsilon * math.sqrt(len(logits)):
            self._reference_logits = logits
            self._sampler.reset()
        else:
            self._sampler.add_rewards(batch.directions, rewards.slopes)

    @torch.no_grad()
    def _compute_mean_logits(self, batch: DecodedBatch) -> torch.Tensor:
        pair = (self._engineer.encode_prompt(batch.greedy[0].prompt), batch.greedy[0].tokens)
        return self._engineer.decoder.compute_logits([pair])[0].mean(0)


class TextSelector(Selector):
    """Thompson sampling over features of the decoded texts. An unevaluated text has its predicted score."""

    evaluates_all_texts = False

    def rank_texts(self, texts: list[str], scores: np.ndarray) -> list[str]:
        values = text_bandit.predict_scores(self._compute_features(texts), scores, self._config.nu, self._rng)
        return [texts[index] for index in np.argsort(-values, kind="stable")]

    def estimate_values(self, texts: list[str], scores: np.ndarray) -> np.ndarray:
        return text_bandit.predict_scores(self._compute_features(texts), scores)

    def _compute_features(self, texts: list[str]) -> np.ndarray:
        return text_bandit.compute_features(texts, np.array([self._get_likelihood(text) for text in texts]))


def get_selector_class(config: AIOConfig) -> type[Selector]:
    if config.thompson == "directions" and config.gradient != "mezo":  # MeZO's directions are not in logit space
        return DirectionSelector
    return TextSelector if config.thompson == "texts" else Selector
