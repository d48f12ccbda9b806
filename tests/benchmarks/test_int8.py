"""The int8 kernel of `--int8`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.quality.int8 import Int8Matmul

pytestmark = pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")


@given(st.integers(0, 2**31), st.sampled_from([7, 96, 256]), st.floats(1e-3, 1e3))
def test_int8_matmul_with_outlier_in_batch_is_close_for_each_token(seed, width, scale):
    generator = torch.Generator().manual_seed(seed)
    layer = torch.nn.Linear(width, 48).requires_grad_(False)
    layer.weight.normal_(generator=generator)
    layer.bias.normal_(generator=generator)
    rows = torch.randn(3, width, generator=generator) * scale
    rows[0, 0] *= 1000  # the activations of a model's first token have such outliers
    errors = (Int8Matmul(layer)(rows) - layer(rows)).norm(dim=1) / layer(rows).norm(dim=1)
    assert errors.max() < 0.04
