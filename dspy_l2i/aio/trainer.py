"""Gradient steps on the engineer: the white-box half of Eq. 3."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from transformers import GradientCheckpointingLayer

from dspy_l2i.aio.engineer import InstructionEngineer
from dspy_l2i.local.decoder import split_pairs
from dspy_l2i.local.tree import Tokens

LEARNING_RATES = {"lora": 5e-4, "probe": 1e-4, "full": 2e-6}
MAX_BACKWARD_TOKENS = 1024  # bounds the activations; more texts accumulate their gradients over several passes


class Trainer:
    def __init__(self, engineer: InstructionEngineer, learning_rate: float | None = None) -> None:
        self.engineer, self.decoder = engineer, engineer.decoder
        self._weights = list(engineer.weights.values())
        rate = LEARNING_RATES[engineer.tuning] if learning_rate is None else learning_rate
        self._adam = torch.optim.Adam(self._weights, lr=rate)

    def step_on_logits(self, prompt: Tokens, reply: Tokens, gradient: np.ndarray) -> None:
        """Eq. 3: `gradient` is the score's slope in the logits, [vocabulary], at each token of the instruction."""

        def compute_objective() -> torch.Tensor:
            logits = self.decoder.compute_logits([(prompt, reply)])[0]
            return logits.mean(0) @ torch.from_numpy(gradient).to(logits)

        if gradient.any():
            self._maximize([compute_objective])

    def step_on_texts(self, pairs: Sequence[tuple[Tokens, Tokens]], advantages: np.ndarray) -> None:
        """Make each (prompt, reply) more or less likely by its advantage.

        This is Eq. 4 with z replaced by the part of it that chose the text: the log-probability's slope in the logits.
        A text with a negative advantage contributes its probability and not its logarithm, which is unbounded below
        and would degrade the engineer.
        """

        order = sorted(range(len(pairs)), key=lambda index: tuple(pairs[index][0]))  # groups shared prefixes
        sorted_pairs, sorted_advantages = [pairs[index] for index in order], advantages[order]

        def compute_objective(batch: slice) -> torch.Tensor:
            logprobs = torch.stack([tokens.mean() for tokens in self.decoder.compute_logprobs(sorted_pairs[batch])])
            weights = torch.from_numpy(sorted_advantages[batch]).to(logprobs)
            return torch.where(weights > 0, logprobs, logprobs.exp()) @ weights

        if advantages.any():
            self._maximize(
                partial(compute_objective, batch) for batch in split_pairs(sorted_pairs, MAX_BACKWARD_TOKENS)
            )

    @contextmanager
    def perturb_weights(self, seed: int, scale: float) -> Iterator[None]:
        """Move all trainable weights by `scale` along the direction of `seed` for the block, as MeZO does."""
        state = self.engineer.copy_weights()
        with torch.no_grad():
            for weight, noise in zip(self._weights, self._sample_direction(seed), strict=True):
                weight.add_(noise, alpha=scale)
        self.decoder.clear_cache()
        try:
            yield
        finally:
            self.engineer.restore_weights(state)

    def step_on_weights(self, seeds: Sequence[int], slopes: np.ndarray) -> None:
        """Take MeZO's step, which needs no backward pass."""
        if not slopes.any():
            return
        for seed, slope in zip(seeds, slopes.tolist(), strict=True):
            for weight, noise in zip(self._weights, self._sample_direction(seed), strict=True):
                weight.grad = -slope * noise + (0 if weight.grad is None else weight.grad)
        self._apply_gradients()

    def _sample_direction(self, seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return (torch.randn(weight.shape, generator=generator).to(weight) for weight in self._weights)

    def _maximize(self, objectives: Iterable[Callable[[], torch.Tensor]]) -> None:
        """Take one step on the sum of `objectives`, each of which has its own backward pass."""
        # A layer checkpoints only in training mode. Its children stay in evaluation mode, so dropout stays off.
        layers = [layer for layer in self.engineer.model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        try:
            for layer in layers:
                layer.training = layer.gradient_checkpointing
            with torch.enable_grad():
                for compute_objective in objectives:
                    (-compute_objective()).backward()  # type: ignore[no-untyped-call]
        finally:
            for layer in layers:
                layer.training = False
        self._apply_gradients()

    def _apply_gradients(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, error_if_nonfinite=True)
        self._adam.step()
        self._adam.zero_grad()
        self.decoder.clear_cache()
