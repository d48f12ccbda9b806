"""Decoding, scoring and training on each family of models, compared with plain transformers."""

import math

import numpy as np
import pytest
import torch

from dspy_l2i import InstructionEngineer
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.local import capabilities, loading
from dspy_l2i.local.decoder import GenerationRequest
from tests.support.model_families import (
    FAMILIES,
    PROMPTS,
    SHARED_PREFIX,
    assert_decoding_equals_generate,
    save_family_model,
)
from tests.support.tiny_model import load_decoder

MAX_TREE_LENGTHS = {"phi3": 24} | dict.fromkeys(["qwen3_5_text", "gpt_neo", "bloom", "lfm2", "mamba", "jamba"], 0)
PAIRS = [(prompt, [7, 10, 15][: 1 + index % 3]) for index, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module", params=FAMILIES)
def directory(request, tmp_path_factory):
    return save_family_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def decoder(directory):
    return load_decoder(directory)


def test_batched_decoding_equals_generate(decoder):
    model = decoder.model
    assert capabilities.find_max_tree_length(model) == MAX_TREE_LENGTHS.get(model.config.model_type, math.inf)
    assert_decoding_equals_generate(decoder)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_batched_logits_equal_a_plain_forward_pass(decoder, with_gradient):
    for pairs in (PAIRS, PAIRS[2:], PAIRS[3:4]):  # the last two share a prefix, within a call and across calls
        with torch.set_grad_enabled(with_gradient):
            results = decoder.compute_logits(pairs)
        for (prompt, reply), logits in zip(pairs, results, strict=True):
            expected = decoder.model(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_decoding_computes_each_token_once_and_only_the_last_logits(decoder):
    model, token_counts, logit_counts = decoder.model, [], []
    requests = [GenerationRequest([*SHARED_PREFIX, token], 4) for token in (5, 6, 7)]
    decoder.clear_cache()
    with (
        model.get_input_embeddings().register_forward_hook(lambda _, args, __: token_counts.append(args[0].numel())),
        model.register_forward_hook(lambda _, __, output: logit_counts.append(output.logits[..., 0].numel())),
    ):
        decoder.decode(requests)
    prefix_count = len(requests) if model.config.model_type in ("mamba", "jamba") else 1
    assert sum(token_counts) == prefix_count * len(SHARED_PREFIX) + sum(len(request.tokens) for request in requests)
    assert max(logit_counts) == len(requests)


def test_packed_engineer_has_float32_logits_and_learns(directory, decoder, monkeypatch):
    monkeypatch.setattr(loading, "select_dtype", lambda device: torch.float32)
    engineer = InstructionEngineer(directory, device="cpu")
    with torch.no_grad():
        before, expected = (torch.cat(each.compute_logprobs(PAIRS)) for each in (engineer.decoder, decoder))
    torch.testing.assert_close(before, expected, atol=2e-2, rtol=0)
    Trainer(engineer, 1e-3).step_on_texts(PAIRS, np.ones(len(PAIRS)))
    with torch.no_grad():
        assert torch.cat(engineer.decoder.compute_logprobs(PAIRS)).sum() > before.sum()
