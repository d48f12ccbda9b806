"""`LocalLM`: generation, batching, caching and serialization."""

import asyncio
import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from dspy.lm15 import Config, Message, Request

from dspy_l2i import LocalLM, PlainAdapter
from tests.support.tiny_model import save_tiny_model


@pytest.fixture
def lm(tiny_model):
    return LocalLM(tiny_model, cache=False)


def send_request(lm, text="hello", **config):
    return lm(Request(model=lm.model, messages=(Message.user(text),), config=Config(**config)))


def test_response_includes_usage(lm):
    response = send_request(lm)
    assert (len(response.text.split()), response.finish_reason) == (3, "stop")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (4, 4)


def test_generation_ends_at_max_tokens_or_a_stop_sequence(lm):
    first, second, _ = send_request(lm).text.split()
    truncated, stopped = send_request(lm, max_tokens=2), send_request(lm, stop=(second,))
    assert (truncated.text.split(), truncated.finish_reason) == ([first, second], "length")
    assert (stopped.text.split(), stopped.finish_reason) == ([first], "stop")


def test_sampling_depends_on_the_seed_and_not_on_the_batch(lm):
    texts = [send_request(lm, temperature=1.0, seed=seed).text for seed in range(8)]
    assert len(set(texts)) > 3
    with ThreadPoolExecutor(8) as pool:  # a sample must not depend on its batch
        assert list(pool.map(lambda seed: send_request(lm, temperature=1.0, seed=seed).text, range(8))) == texts
    assert (
        send_request(lm, temperature=1.0, top_k=1).text
        == send_request(lm, temperature=1.0, top_p=0.01).text
        == send_request(lm).text
    )


def test_logprobs_cover_the_reply_and_agree_with_loglik(lm):
    response = send_request(lm, logprobs=20)
    assert "".join(token.token for token in response.logprobs).split() == response.text.split()
    for token in response.logprobs:
        assert token.logprob == token.top[0].logprob
        assert sum(math.exp(top.logprob) for top in token.top) == pytest.approx(1, abs=1e-4)
    (loglik,) = lm.engine.compute_log_likelihoods([(dspy.adapters.Prompt((Message.user("hello"),)), response.text)])
    assert loglik == pytest.approx(sum(token.logprob for token in response.logprobs), abs=0.1)


def test_concurrent_calls_share_a_batch(tmp_path, monkeypatch):
    lm = LocalLM(save_tiny_model(tmp_path), dtype="float32", max_tokens=4, cache=False)  # replies depend on the prompt
    batcher, batch_sizes = lm.engine.batcher, []
    step = batcher.decoder.decode_step
    monkeypatch.setattr(batcher.decoder, "decode_step", lambda rows: (batch_sizes.append(len(rows)), step(rows)))

    async def call_concurrently():
        with batcher._model_lock:  # simulates a long decoding step
            calls = [asyncio.ensure_future(lm.acall("words " * count)) for count in range(1, 13)]
            while len(batcher._waiting) < 6:
                await asyncio.sleep(0.01)
        return await asyncio.gather(*calls)

    replies = asyncio.run(call_concurrently())
    assert max(batch_sizes) >= 6
    assert replies == [lm("words " * count) for count in range(1, 13)]


def test_cache_distinguishes_different_weights_in_one_directory(tmp_path):
    replies = []
    for seed in (1, 2):  # same directory, different weights
        replies.append(LocalLM(save_tiny_model(tmp_path, seed=seed), max_tokens=8)("hello"))
    assert replies[0] != replies[1]


def test_oversized_prompt_and_image_input_are_rejected(lm):
    with pytest.raises(dspy.ContextWindowExceededError):
        lm("words " * 2000)
    image_predictor = dspy.Predict("picture: dspy.Image -> answer")
    with dspy.context(lm=lm, adapter=PlainAdapter()), pytest.raises(dspy.LMUnsupportedFeatureError, match="text only"):
        image_predictor(picture=dspy.Image("data:image/png;base64,AAAA"))


def test_copied_and_reloaded_lms_share_the_weights(lm, tmp_path):
    program = dspy.Predict("text -> answer")
    program.set_lm(lm.copy(max_tokens=2))
    program.save(tmp_path / "program.json")
    loaded = dspy.Predict("text -> answer")
    loaded.load(tmp_path / "program.json", allow_unsafe_lm_state=True)
    with dspy.context(adapter=PlainAdapter()):
        for other in (loaded, copy.deepcopy(program)):
            assert other.lm.engine.batcher is lm.engine.batcher
            assert other(text="hello").answer == program(text="hello").answer
    assert len(pickle.dumps(lm.engine)) < 500
