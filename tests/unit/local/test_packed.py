"""Packed linear layers in models that read a layer's weight directly."""

import copy

import pytest
import torch
from transformers import T5Config, T5EncoderModel

from dspy_l2i.local.packed import PackedLinear, is_packing_available, pack_linears

pytestmark = pytest.mark.skipif(not is_packing_available(), reason="needs FBGEMM")


def test_packed_bfloat16_t5_encoder_equals_the_float32_encoder():
    torch.manual_seed(0)
    model = T5EncoderModel(T5Config(vocab_size=8, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2))
    model.to(torch.bfloat16).eval().requires_grad_(False)
    tokens = torch.tensor([[1, 2, 3]])
    expected = copy.deepcopy(model).float()(tokens).last_hidden_state
    pack_linears(model)
    torch.testing.assert_close(model(tokens).last_hidden_state, expected, atol=1e-3, rtol=0)


def test_weight_reads_as_float32_and_is_stored_once_in_bfloat16():
    source = torch.nn.Linear(4, 3, dtype=torch.bfloat16).requires_grad_(False)
    layer, x = PackedLinear(source), torch.ones(2, 4)
    assert layer.weight.dtype == layer.bias.dtype == torch.float32
    torch.testing.assert_close(torch.nn.functional.linear(x, layer.weight, layer.bias), layer(x), atol=1e-4, rtol=0)
    assert dict(layer.named_parameters())["weight"] is source.weight
