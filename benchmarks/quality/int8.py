"""An int8 kernel for the writer, which makes experiments about 1.5 times faster on a CPU without bfloat16.

It is lossy: SmolLM2-1.7B's next-token distribution moves by a KL divergence of 0.008. The package doesn't offer it,
since torch has deprecated the tensors that FBGEMM's int8 kernel takes.
"""

import math

import torch
from scipy.linalg import hadamard

ROTATION_SIZE = 64  # channels that a rotation mixes
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127  # each side of zero; AVX2's 16-bit sums overflow with 8 bits for both


class Int8Matmul:
    """Each token has its own scale. Inputs and weights are rotated first, or outlier channels would set that scale."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        size = math.gcd(layer.in_features, ROTATION_SIZE)
        self._rotation, self._bias = torch.from_numpy(hadamard(size, "float32")) / math.sqrt(size), layer.bias
        weight, max_magnitudes = self._rotate_rows(layer.weight.float())
        scales = max_magnitudes.flatten().double() / WEIGHT_LEVELS
        zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._packed = torch.ops.quantized.linear_prepack(
            torch.quantize_per_channel(weight, scales, zero_points, 0, torch.qint8), None
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x, max_magnitudes = self._rotate_rows(x)
        kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        y = kernel(x.div_(max_magnitudes), 1 / INPUT_LEVELS, INPUT_LEVELS + 1, self._packed).mul_(max_magnitudes)
        return y if self._bias is None else y + self._bias

    def _rotate_rows(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = (rows.reshape(-1, len(self._rotation)) @ self._rotation).view(rows.shape)
        return rows, rows.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
