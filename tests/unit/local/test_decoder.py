"""The batched, cached decoder, compared with uncached transformers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from dspy_l2i.local import capabilities, loading, tree
from dspy_l2i.local import decoder as decoder_module
from dspy_l2i.local.decoder import Decoder, GenerationRequest
from tests.support.tiny_model import generate_reference, load_decoder

token_lists = st.lists(st.integers(5, 7), min_size=1, max_size=12)  # few values, so prefixes often match
pair_lists = st.lists(st.tuples(token_lists, token_lists), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def decoder(random_model):
    return load_decoder(random_model)


@given(st.lists(token_lists, min_size=1, max_size=5))
def test_cached_batched_decoding_equals_reference_decoding(decoder, prompts):
    requests = [GenerationRequest(prompt, 6) for prompt in prompts]
    decoder.decode(requests)  # the cache also has entries from earlier Hypothesis examples
    assert [request.tokens for request in requests] == [
        generate_reference(decoder.model, prompt, 6) for prompt in prompts
    ]


@given(st.lists(pair_lists, min_size=1, max_size=4), st.booleans())
def test_logits_with_small_passes_and_a_small_cache_equal_reference_logits(decoder, calls, with_gradient):
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(with_gradient):
        patch.setattr(tree, "CHUNK_SIZE", 5)
        patch.setattr(tree, "MAX_MASKED_PAIRS", 10)
        patch.setattr(tree, "MIN_CAPACITY", 3)
        small_decoder = Decoder(decoder.model, decoder.tokenizer)
        for pairs in calls:
            for (prompt, reply), logits in zip(pairs, small_decoder.compute_logits(pairs), strict=True):
                expected = decoder.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
                torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@given(pair_lists)
def test_scoring_in_bounded_batches_equals_scoring_at_once(decoder, pairs):
    expected = decoder.compute_logprobs(pairs)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(decoder_module, "MAX_SCORED_TOKENS", 12)
        batches = [pairs[indices] for indices in decoder_module.split_pairs(pairs, 100)]
        torch.testing.assert_close(decoder.compute_logprobs(pairs), expected, atol=1e-4, rtol=1e-4)
    assert all(sum(len(reply) for _, reply in batch) <= 12 for batch in batches)


def test_batch_exceeds_max_tokens_only_to_share_a_longer_prefix():
    shared, unshared = [([5] * 20, [6, 7])] * 12, [([token] * 20, [6, 7]) for token in range(2)]
    assert list(decoder_module.split_pairs(shared, 10)) == [slice(0, 10), slice(10, None)]
    assert list(decoder_module.split_pairs(unshared, 10)) == [slice(0, 1), slice(1, None)]


def test_shared_prefix_is_computed_once(random_model):
    decoder, input_sizes = load_decoder(random_model), []
    decoder.model.get_input_embeddings().register_forward_hook(lambda _, args, __: input_sizes.append(args[0].numel()))
    decoder.decode([GenerationRequest([5] * 100 + [last], 1) for last in range(6, 16)])
    decoder.decode([GenerationRequest([5] * 100 + [17], 1)])
    assert input_sizes == [110, 1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_logits_in_each_fast_dtype_match_the_reference(random_model, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(loading, "select_dtype", lambda device: dtype)
    decoder = load_decoder(random_model, dtype=None)
    reference = AutoModelForCausalLM.from_pretrained(random_model, dtype=torch.float32)(torch.tensor([[5, 6, 7, 8]]))
    logits = decoder.compute_logits([([5, 6, 7, 8], [9])])[0][0]
    assert (logits - reference.logits[0, -1]).norm() < tolerance * logits.norm()
    assert capabilities.find_max_tree_length(decoder.model) == float("inf")


def test_control_token_in_a_message_is_encoded_as_text(decoder):
    eos_token_id = decoder.tokenizer.eos_token_id
    assert decoder.encode_chat([{"role": "user", "content": "words <end> <assistant> texts"}]).count(eos_token_id) == 1


def test_chat_encoding_disables_thinking_and_merges_an_unsupported_system_message(random_model):
    decoder = load_decoder(random_model)
    decoder.tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "{{ messages[0].content }} {{ 'copy' if enable_thinking is false else 'shout' }}"
    )
    prompt = decoder.encode_chat([{"role": "system", "content": "words"}, {"role": "user", "content": "texts"}])
    assert decoder.tokenizer.decode(prompt).split() == ["words", "texts", "copy"]
