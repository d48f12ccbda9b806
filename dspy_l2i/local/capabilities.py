"""Which ways of computing logits are correct on a model. Configs have no common flags, so it is also tested."""

import math
from contextlib import suppress
from typing import Any

import torch

from dspy_l2i.local.loading import get_compute_dtype
from dspy_l2i.local.sequence_cache import MIN_SHARED_TOKENS, CacheSupport, SequenceCache
from dspy_l2i.local.tree import TokenTree

_PROBE_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, IndexError, KeyError)


def get_attention_windows(model: Any) -> dict[str, int | None]:
    """Return the sliding window, or None, of each type of layer."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    return {layer_type: window if layer_type == "sliding_attention" else None for layer_type in layer_types}


@torch.no_grad()
def find_max_tree_length(model: Any) -> float:
    """Return the maximum sequence length for which a `TokenTree` is correct on `model`.

    Recurrent layers, ALiBi and GPT-Neo's local attention depend on the layout, and not only on the mask and positions.
    One branch's logits must not move when the branch laid out before it changes in tokens and length.
    """
    windows = get_attention_windows(model)
    if not model.is_backend_compatible() or windows.keys() - {
        "full_attention",
        "sliding_attention",
        "chunked_attention",
    }:
        return 0
    try:
        first, second = (
            TokenTree(model, windows).compute_logits([[1, 2, *other], [1, 2, 5, 6]], [1, 1])[1]
            for other in ([3] * 9, [4])
        )
    except _PROBE_ERRORS:
        return 0
    if not _are_close(model, first, second):
        return 0
    chunk_size = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    return min(_get_rope_switch_length(model) or math.inf, chunk_size or math.inf)


@torch.no_grad()
def find_cache_support(model: Any) -> CacheSupport:
    """Compare two decoding steps with and without the cache. Mamba ignores its state when given several tokens."""
    sequences = [[1, 2] * MIN_SHARED_TOKENS + [token] * 3 for token in (3, 4)]
    expected = torch.cat(SequenceCache(model, CacheSupport()).compute_logits(sequences, [1, 1]))
    for shares_prefix in (True, False):
        with suppress(*_PROBE_ERRORS):
            cache = SequenceCache(model, CacheSupport(0, shares_prefix))
            cache.compute_logits([tokens[:-1] for tokens in sequences], [1, 1])
            if _are_close(model, torch.cat(cache.compute_logits(sequences, [1, 1])), expected):
                return CacheSupport(_get_rope_switch_length(model), shares_prefix)
    return CacheSupport()


def _get_rope_switch_length(model: Any) -> int:
    """LongRoPE encodes every position of a pass differently once any exceeds this length. It is 0 for other models."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    ropes = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]  # or by type of layer
    lengths = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
    return min(lengths, default=0)


def _are_close(model: Any, first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = 1e-4 if get_compute_dtype(model) == torch.float32 else 5e-2
    return bool((first - second).norm() <= tolerance * first.norm())
