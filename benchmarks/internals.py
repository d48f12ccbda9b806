"""The benchmarks' only access to undocumented parts of `dspy_l2i`. No internal object leaves this module.

Modules that load torch are imported inside functions, so that `performance.overhead` is measured without torch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import dspy
import numpy as np

from dspy_l2i.aio.thompson import DirectionSampler
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.program import instructions
from dspy_l2i.program.rendering import describe_fields, normalize
from dspy_l2i.proposal import parsing
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.prompts import TaskContext, find_label_set
from dspy_l2i.proposal.writer import request_reply
from dspy_l2i.routing.embedding import Embedder
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.budget import Budget

if TYPE_CHECKING:
    import torch

    from dspy_l2i import InstructionEngineer, LocalLM

# Quality: the baselines get the package's prompts, response parsing and embedding.


class InductionPrompts:
    """The package's induction prompts for `signature`, over examples with the fields `input` and `output`."""

    def __init__(self, signature: type[dspy.Signature], examples: Sequence[dspy.Example]) -> None:
        self._exemplars = {
            index: Exemplar({"input": example.input}, {"output": example.output})
            for index, example in enumerate(examples)
        }
        self._context = TaskContext(
            user_instruction=instructions.split_instruction(signature.instructions)[0],
            field_descriptions=describe_fields(signature),
            labels=find_label_set(self._exemplars.values()),
        )

    def sample_stratified(self, shuffled_indices: list[int], count: int) -> list[int]:
        """Return `count` of `shuffled_indices`, stratified by label as the optimizers do."""
        return self._context.sample_stratified(shuffled_indices, self._exemplars, count)

    def request_instruction(self, writer: dspy.LM, indices: Sequence[int], template_index: int) -> str:
        """Make one `writer` call on the examples at `indices`. Return "" if the response is unusable."""
        exemplars = [self._exemplars[index] for index in indices]
        return _parse_reply(request_reply(writer, partial(self._context.fit_prompt, exemplars, template_index, ())))


def parse_instruction(response_text: str) -> str:
    """Return the instruction in `response_text`, or "" if the optimizers would reject it."""
    return _parse_reply(parsing.Reply(response_text))


def _parse_reply(reply: parsing.Reply) -> str:
    try:
        return parsing.parse_instruction(reply)
    except parsing.UnusableReplyError:
        return ""


def normalize_instruction(instruction: str) -> str:
    """Return the key by which the optimizers detect duplicate proposals."""
    return normalize(instruction)


def compose_instruction(instruction: str, guidance: str) -> str:
    """Return the instruction that the optimizers send for `guidance` on a predictor that has `instruction`."""
    return instructions.compose_instruction(instruction, guidance)


def create_embedder(model: Any) -> Callable[[Sequence[str]], np.ndarray]:
    """Return the router's embedding function for `model`, including its windowing and text-shape features."""
    return Embedder(model)


def get_price(model: str) -> tuple[float, float] | None:
    """Return the dollars per input token and per output token in LiteLLM's table, if it has `model`."""
    return pricing.get_price(dspy.LM(model, engine="litellm"), Budget().get_limits())


def compute_usd(price: tuple[float, float], input_tokens: int, output_tokens: int) -> float:
    """Return the dollars of one call at a `price` from `get_price`."""
    return pricing.compute_cost(price, input_tokens, output_tokens).usd


# Quality: one loaded model serves many experiments, optionally in int8.


def snapshot_engineer(engineer: "InstructionEngineer") -> Callable[[], None]:
    """Return a function that restores the current trainable weights of `engineer`."""
    return partial(engineer.restore_weights, engineer.copy_weights())


def get_default_dtype() -> str:
    """Return the name of the dtype in which a local model runs on this machine."""
    return str(get_model_load_options()["dtype"]).removeprefix("torch.")


def replace_matmul_kernels(owner: "LocalLM | InstructionEngineer", create_kernel: Callable[[Any], Any]) -> None:
    """Compute each packed linear layer but the output layer with `create_kernel(layer)`.

    A model on a GPU or in bfloat16 has no packed layers and is unchanged.
    """
    from dspy_l2i.local.packed import PackedLinear

    decoder = owner.engine.batcher.decoder if isinstance(owner, dspy.LM) else owner.decoder
    for layer in decoder.model.modules():
        if isinstance(layer, PackedLinear) and layer is not decoder.model.get_output_embeddings():
            layer.multiply, layer.packed = create_kernel(layer), None
    decoder.clear_cache()


# Performance: single steps that no public method runs in isolation.


def embed_probe(model: Any) -> np.ndarray:
    """Return the `probe` vector that a saved router holds for the embedder `model`."""
    return Embedder(model).embed_probe()


def wrap_evaluation(decorator: Callable[[Callable[..., Any]], Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Within the returned context, `decorator` wraps the method that evaluates a batch of rollouts."""
    return mock.patch.object(Evaluator, "evaluate", decorator(Evaluator.evaluate))


def get_model_load_options() -> dict[str, Any]:
    """Return the `from_pretrained` arguments for the device and dtype that the package selects on this machine."""
    from dspy_l2i.local.loading import SAFE_LOADING_OPTIONS, select_device, select_dtype

    return {"device_map": select_device(), "dtype": select_dtype(select_device()), **SAFE_LOADING_OPTIONS}


def create_training_round(
    engineer: "InstructionEngineer", pairs: Sequence[tuple[str, str]], logit_biases: "torch.Tensor", max_tokens: int
) -> tuple[Callable[[], None], list[int]]:
    """Return a function that runs one AIO round on (input, output) `pairs`, and the token ids of its prompt.

    The round decodes `max_tokens` tokens for each row of `logit_biases`, then takes one training step.
    """
    from dspy_l2i.aio.trainer import Trainer

    trainer, exemplars = Trainer(engineer), [Exemplar({"x": x}, {"y": y}) for x, y in pairs]
    prompt = replace(engineer.fit_prompt(TaskContext(), exemplars, 0), stops=())

    def run_round() -> None:
        rows = engineer.generate([prompt] * len(logit_biases), list(logit_biases), max_tokens)
        trainer.step_on_texts([(row.prompt, row.tokens) for row in rows], np.linspace(-1, 1, len(rows)))

    return run_round, engineer.encode_prompt(prompt)


def create_thompson_round(vocabulary_size: int, arm_count: int, pair_count: int) -> Callable[[], None]:
    """Return a function that selects `pair_count` of `arm_count` arms and updates the posterior with random rewards."""
    rng = np.random.default_rng(0)
    sampler = DirectionSampler(vocabulary_size, 0.1, rng)
    return lambda: sampler.add_rewards(sampler.select_arms(pair_count, arm_count), rng.standard_normal(pair_count))
