"""Tiny models of each common family, and a comparison of the decoder with `generate`."""

from dspy_l2i.local.decoder import GenerationRequest
from dspy_l2i.local.loading import block_kernel_lookups
from tests.support.tiny_model import generate_reference, save_tiny_model

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 9.0]}
LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR_WIDTHS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {  # by model type; windows and the LongRoPE switch lie within the lengths of `PROMPTS`
    "llama": {},
    "qwen3": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR_HEADS, **LINEAR_WIDTHS},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE},
    "mistral": {"sliding_window": 8},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
}
SHARED_PREFIX = [5 + index * index % 13 for index in range(30)]
PROMPTS = [[5, 6, 10], SHARED_PREFIX[:21], [*SHARED_PREFIX, 7, 8], [*SHARED_PREFIX, 9, 6], [*SHARED_PREFIX, 11, 12, 13]]


def save_family_model(directory, model_type):
    with block_kernel_lookups():
        return save_tiny_model(directory, model_type, **FAMILIES[model_type])


def assert_decoding_equals_generate(decoder):
    """The requests differ in their prompt and reply lengths, and two join a running batch."""
    requests = [GenerationRequest(prompt, count) for prompt, count in zip(PROMPTS, (8, 8, 3, 8, 6), strict=True)]
    decoder.decode_step(requests[2:])
    decoder.decode(requests)
    expected = [generate_reference(decoder.model, request.prompt, request.max_tokens) for request in requests]
    assert [request.tokens for request in requests] == expected
