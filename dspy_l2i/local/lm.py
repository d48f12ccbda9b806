"""`LocalLM`: a `dspy.LM` that runs a transformers model in this process."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import dspy
import torch
from dspy import lm15
from dspy.adapters import Prompt

from dspy_l2i.dspy_compat import LM_CLASS_KEY
from dspy_l2i.local.batcher import Batcher
from dspy_l2i.local.decoder import Decoder, GenerationRequest
from dspy_l2i.local.loading import get_model_revision, load_model
from dspy_l2i.program.rendering import render_messages

DEFAULT_MAX_TOKENS = 256
# A final label such as "Output:" is moved into the reply as a prefill. Otherwise a small model comments on the prompt.
_FINAL_LABEL = re.compile(r"\n(\w+:)\Z")

_batchers: WeakValueDictionary[tuple[str | None, ...], Batcher] = WeakValueDictionary()
_loading_lock = Lock()


class LocalEngine:
    """A DSPy engine. Engines of one model share its weights and its batch. Pickles refer to this import path."""

    usd_per_token = (0.0, 0.0)
    concurrency = 32  # callers that keep a batch full
    supports_prefill = True  # a final assistant message is continued

    def __init__(self, source: str, device: str | None, dtype: str | None) -> None:
        self.spec = (source, device, dtype)
        with _loading_lock:
            key = (*self.spec, get_model_revision(source))
            if (batcher := _batchers.get(key)) is None:
                loaded = load_model(source, device=device, dtype=dtype)
                batcher = _batchers[key] = Batcher(Decoder(loaded.model, loaded.tokenizer), loaded.fingerprint)
        self.batcher = batcher
        self.context_tokens = batcher.decoder.context_length

    def complete(self, request: lm15.Request) -> lm15.Response:
        return self._create_response(request, self.batcher.submit(self._create_generation(request)).result())

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        yield from lm15.response_to_events(self.complete(request))

    def compute_log_likelihoods(self, pairs: Sequence[tuple[Prompt, str]]) -> list[float]:
        """Return log P(reply | prompt) for each pair, with the end of the reply included."""
        decoder = self.batcher.decoder
        return self.batcher.compute_log_likelihoods(
            [(self._encode_prompt(prompt, prefill=False), decoder.encode_reply(reply)) for prompt, reply in pairs]
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalEngine":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.spec

    def _encode_prompt(self, prompt: Prompt | lm15.Request, *, prefill: bool = True) -> list[int]:
        if others := {part.type for message in prompt.messages for part in message.parts} - {"text"}:
            raise lm15.UnsupportedFeatureError(f"LocalLM reads text only, and was given: {', '.join(sorted(others))}.")
        chat = render_messages(prompt)
        if chat[-1]["role"] == "user" and (label := _FINAL_LABEL.search(chat[-1]["content"])):
            chat[-1]["content"] = chat[-1]["content"][: label.start()]
            chat += [{"role": "assistant", "content": label[1]}] * prefill
        tokens = self.batcher.decoder.encode_chat(chat)
        if len(tokens) >= self.context_tokens:
            raise lm15.ContextLengthError(f"The prompt has {len(tokens)} tokens; the limit is {self.context_tokens}.")
        return tokens

    def _create_generation(self, request: lm15.Request) -> GenerationRequest:
        config = request.config
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if config.seed is None else config.seed)
        return GenerationRequest(
            self._encode_prompt(request),
            max_tokens=config.max_tokens or DEFAULT_MAX_TOKENS,
            stop=config.stop,
            temperature=config.temperature or 0.0,
            top_p=config.top_p,
            top_k=config.top_k,
            generator=generator,
            top_logprobs=config.logprobs,
        )

    def _create_response(self, request: lm15.Request, generation: GenerationRequest) -> lm15.Response:
        decode = self.batcher.decoder.tokenizer.decode
        logprobs = tuple(
            lm15.TokenLogprob(
                decode([token]),
                logprob,
                token_id=token,
                top=tuple(lm15.TopLogprob(decode([other]), value, token_id=other) for other, value in top),
            )
            for token, (logprob, top) in zip(generation.tokens, generation.logprobs, strict=False)
        )
        input_tokens, output_tokens = len(generation.prompt), len(generation.tokens)
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(generation.text),
            finish_reason=generation.finish_reason,
            usage=lm15.Usage(
                input_tokens=input_tokens, output_tokens=output_tokens, total_tokens=input_tokens + output_tokens
            ),
            logprobs=logprobs or None,
        )


class AsyncLocalEngine(LocalEngine):
    async def complete(self, request: lm15.Request) -> lm15.Response:
        return self._create_response(
            request, await asyncio.wrap_future(self.batcher.submit(self._create_generation(request)))
        )

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:  # type: ignore[override]
        for event in lm15.response_to_events(await self.complete(request)):
            yield event


class LocalLM(dspy.LM):  # type: ignore[misc]
    """A Hugging Face causal model as a `dspy.LM`. It needs no key and no server.

    Args:
        model: A Hugging Face id or a directory.
        device: A torch device. The default is the fastest available.
        dtype: "float32", "bfloat16" or "float16". The default is the fastest on `device`.
        **lm_kwargs: Settings of `dspy.LM`, such as `max_tokens`. Decoding is greedy unless `temperature` is set.

    Raises:
        SetupError: The model cannot be loaded, or does not fit in memory.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, device: str | None = None, dtype: str | None = None, **lm_kwargs: Any
    ) -> None:
        spec = (os.fspath(model), device, dtype)
        engine = LocalEngine(*spec)
        # DSPy's cache knows an LM only by this name, so the name includes a hash of the weights.
        name = f"local/{spec[0].rstrip('/').rpartition('/')[2]}@{engine.batcher.fingerprint}"
        super().__init__(name, engine=engine, async_engine=AsyncLocalEngine(*spec), **lm_kwargs)

    def dump_state(self) -> dict[str, Any]:
        source, device, dtype = self.engine.spec
        return {
            LM_CLASS_KEY: f"{LocalLM.__module__}.LocalLM",
            "model": source,
            "device": device,
            "dtype": dtype,
            "cache": self.cache,
            **self.kwargs,
        }
