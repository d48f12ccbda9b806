"""Decoding, training and embedding on a GPU."""

import numpy as np
import pytest
import torch

from dspy_l2i import InstructionEngineer, LocalLM
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.local import loading
from dspy_l2i.routing.embedding import Embedder
from tests.support.model_families import FAMILIES, assert_decoding_equals_generate, save_family_model
from tests.support.tiny_model import load_decoder, save_tiny_encoder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def measure_training_gain(engineer):
    pair = ([1, 1, 3], [7, 10, 15, 0])
    before = engineer.decoder.compute_logprobs([pair])[0].sum().item()
    trainer = Trainer(engineer, 1e-2)
    for _ in range(5):
        trainer.step_on_texts([pair], np.ones(1))
    return engineer.decoder.compute_logprobs([pair])[0].sum().item() - before


@pytest.mark.parametrize("model_type", FAMILIES)
def test_batched_decoding_on_cuda_equals_generate(tmp_path, model_type):
    decoder = load_decoder(save_family_model(tmp_path, model_type), device="cuda")
    assert_decoding_equals_generate(decoder)


def test_local_lm_selects_cuda_and_is_deterministic_with_a_seed(tiny_model):
    lm = LocalLM(tiny_model, cache=False, temperature=1.0, seed=3)
    assert lm.engine.batcher.decoder.model.device.type == "cuda"
    assert lm("hello") == lm("hello")


@pytest.mark.parametrize("tuning", ["lora", "probe", "full"])
def test_training_with_gradient_checkpointing_raises_the_log_probability(tiny_model, tuning):
    engineer = InstructionEngineer(tiny_model, tuning=tuning)
    assert engineer.model.is_activation_checkpointing
    assert measure_training_gain(engineer) > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_training_a_sharded_engineer_raises_the_log_probability(tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "_select_device_map", lambda *args: "balanced")
    engineer = InstructionEngineer(tiny_model)
    assert len({weight.device for weight in engineer.model.parameters()}) > 1
    assert measure_training_gain(engineer) > 0


def test_embedder_on_cuda_returns_the_cpu_vectors(tiny_model, tmp_path):
    from sentence_transformers import SentenceTransformer

    directory, texts = str(save_tiny_encoder(tmp_path, tiny_model, 0)), ["reverse words", "sort values quickly"]
    cpu_vectors = SentenceTransformer(directory, device="cpu").encode(texts, normalize_embeddings=True)
    semantic_vectors = Embedder(directory)(texts)[:, : cpu_vectors.shape[1]]
    np.testing.assert_allclose(
        semantic_vectors / np.linalg.norm(semantic_vectors, axis=1, keepdims=True), cpu_vectors, atol=1e-2
    )
