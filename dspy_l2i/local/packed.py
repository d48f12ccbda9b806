"""Fast linear layers for x86 CPUs that have no bfloat16 arithmetic.

FBGEMM streams float16 weights and computes in float32. Decoding is bound by memory traffic, so this is 2 to 7 times
faster than torch's float32 `Linear` at 1 to 64 rows. A bfloat16 checkpoint loses only its values below 6e-5.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

BLOCK_SIZE = 512  # weight rows widened at a time in a backward pass; a whole float32 copy costs more than the product


def is_packing_available() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


class _PackedMatmul(torch.autograd.Function):
    """The packed kernel has no backward, so the input's gradient comes from the checkpoint's own weight."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, product: Callable[..., torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
        ctx.weight = weight
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        rows = grad.flatten(0, -2)
        total = rows.new_zeros(len(rows), ctx.weight.shape[1])
        for part, block in zip(rows.split(BLOCK_SIZE, dim=1), ctx.weight.split(BLOCK_SIZE), strict=True):  # type: ignore[no-untyped-call]
            total.addmm_(part, block.float())
        return total.view(*grad.shape[:-1], -1), None, None


class _Float32View(torch.Tensor):
    """A float32 tensor without storage, which converts `source` only when an operation reads it."""

    source: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: torch.Tensor) -> "_Float32View":
        view = cls._make_wrapper_subclass(cls, source.shape, dtype=torch.float32, device=source.device)
        view.source = source
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda view: view.source.float(), (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinear(nn.Linear):
    """A frozen `Linear` for float32 activations. It stays a `Linear` so that peft can wrap it."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__(source.in_features, source.out_features, bias=False, device="meta")
        self.weight, self.bias = source.weight, source.bias
        bias = None if source.bias is None else source.bias.float()
        self.packed = torch.ops.quantized.linear_prepack_fp16(source.weight.float(), bias)

    def __getattr__(self, name: str) -> Any:
        """Mamba and T5 multiply by `weight` or cast to its dtype, so it must appear in the activations' dtype."""
        value: Any = super().__getattr__(name)
        if name in ("weight", "bias") and value is not None and value.dtype != torch.float32:
            return _Float32View(value)
        return value

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)  # type: ignore[no-any-return]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            return _PackedMatmul.apply(x, self.multiply, self._parameters["weight"])  # type: ignore[no-any-return]
        return self.multiply(x)


def pack_linears(model: nn.Module) -> None:
    """Swap each plain `Linear` for a packed one, and move every other weight to float32."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child))
    for module in model.modules():
        if not isinstance(module, PackedLinear):
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(weight.float(), requires_grad=False))
