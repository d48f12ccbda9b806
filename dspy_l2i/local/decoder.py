"""The decoder that `LocalLM` and the instruction engineer share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from dspy_l2i.local import capabilities
from dspy_l2i.local.chat import Chat, ChatEncoder
from dspy_l2i.local.sequence_cache import CacheSupport, SequenceCache, count_shared_tokens
from dspy_l2i.local.tree import Tokens, TokenTree

Pair = tuple[Tokens, Tokens]  # a prompt and its reply
MIN_BATCH_TOKENS, MAX_BATCH_TOKENS = 2048, 16_384
MIN_CACHE_BYTES, CACHE_SHARE = 2**29, 0.1  # a batch's keys and values get this much, or this share of the weights' size
MAX_SCORED_TOKENS = 512  # reply tokens whose logits are in memory at once


@dataclass(eq=False)
class GenerationRequest:
    """The settings of one generation, followed by its output so far."""

    prompt: Tokens
    max_tokens: int
    stop: Sequence[str] = ()
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    generator: torch.Generator | None = None
    bias: torch.Tensor | None = None  # added to the logits at every step: [vocabulary]
    top_logprobs: int | None = None  # None records no log-probabilities

    tokens: list[int] = field(default_factory=list)  # ends with the token that stopped it
    logprobs: list[tuple[float, list[tuple[int, float]]]] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None  # "stop" or "length"


class Decoder:
    """Not thread-safe. Call `clear_cache` after the model changes."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        config = model.config.get_text_config()
        self.vocabulary_size: int = config.vocab_size
        self.context_length: int = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        self._chat_encoder = ChatEncoder(tokenizer)
        self.end_of_turn_id = self._chat_encoder.end_of_turn_id
        eos_ids = model.generation_config.eos_token_id
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        self._end_token_ids = {self.end_of_turn_id, tokenizer.eos_token_id, *eos_ids}
        self._max_tree_length = capabilities.find_max_tree_length(model)
        needs_own_cache = self._max_tree_length < self.context_length
        self._cache_support = capabilities.find_cache_support(model) if needs_own_cache else CacheSupport()
        self._cache_bytes = max(MIN_CACHE_BYTES, int(CACHE_SHARE * model.get_memory_footprint()))
        self._windows = capabilities.get_attention_windows(model)
        self.clear_cache()

    @property
    def max_batch_tokens(self) -> int:
        """The number of distinct tokens that a batch should not exceed."""
        if self._tree.cache is None or not (token_bytes := self._tree.cache.node_bytes):
            return MIN_BATCH_TOKENS
        return min(max(self._cache_bytes // token_bytes, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS)

    def clear_cache(self) -> None:
        self._tree = TokenTree(self.model, self._windows)
        self._sequence_cache = SequenceCache(self.model, self._cache_support)

    def encode(self, text: str) -> list[int]:
        return self._chat_encoder.encode(text)

    def encode_reply(self, text: str) -> list[int]:
        """Return the tokens of `text` and the end of its turn."""
        return [*self.encode(text), self.end_of_turn_id]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self._chat_encoder.encode_chat(chat)

    def decode(
        self,
        requests: Sequence[GenerationRequest],
        should_stop: Callable[[list[GenerationRequest]], bool] = lambda active: False,
    ) -> None:
        """Decode until all requests finish, or until `should_stop` returns True for the unfinished ones."""
        while (active := [request for request in requests if request.finish_reason is None]) and not should_stop(
            active
        ):
            self.decode_step(active)

    @torch.no_grad()
    def decode_step(self, requests: Sequence[GenerationRequest]) -> None:
        """Add one token to each request. New requests may join at any step."""
        sequences = [[*request.prompt, *request.tokens] for request in requests]
        logits = torch.cat(self._run_model(sequences, [1] * len(requests)))
        for request, row, token in zip(requests, logits, _select_tokens(requests, logits), strict=True):
            self._append_token(request, token, row)

    def compute_logits(self, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        """For each (prompt, reply), return the logits that predict the reply's tokens: [reply length, vocabulary]."""
        return self._run_model([[*prompt, *reply[:-1]] for prompt, reply in pairs], [len(reply) for _, reply in pairs])

    def compute_logprobs(self, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        """For each (prompt, reply), return the log-probability of each of the reply's tokens.

        Without gradients, memory does not grow with the number of pairs. Adjacent pairs share their common prefix.
        """
        logprobs: list[torch.Tensor] = []
        for indices in [slice(None)] if torch.is_grad_enabled() else split_pairs(pairs, self.max_batch_tokens):
            batch = pairs[indices]
            logits = torch.cat(self.compute_logits(batch))
            targets = torch.tensor([token for _, reply in batch for token in reply], device=logits.device)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            logprobs += torch.split(-losses, [len(reply) for _, reply in batch])
        return logprobs

    def _run_model(self, sequences: Sequence[Tokens], last: Sequence[int]) -> list[torch.Tensor]:
        tree, sequence_cache = self._tree, self._sequence_cache
        if torch.is_grad_enabled():
            tree, sequence_cache = (
                TokenTree(self.model, self._windows, cached=False),
                SequenceCache(self.model, CacheSupport()),
            )
        backends = [tree if len(tokens) <= self._max_tree_length else sequence_cache for tokens in sequences]
        logits: dict[int, torch.Tensor] = {}
        try:
            for backend in dict.fromkeys(backends):
                indices = [index for index, each in enumerate(backends) if each is backend]
                results = backend.compute_logits([sequences[i] for i in indices], [last[i] for i in indices])
                logits.update(zip(indices, results, strict=True))
        except BaseException:
            self.clear_cache()  # it may list tokens that were not computed
            raise
        return [logits[index] for index in range(len(sequences))]

    def _append_token(self, request: GenerationRequest, token: int, logits: torch.Tensor) -> None:
        request.tokens.append(token)
        if request.top_logprobs is not None and token not in self._end_token_ids:
            logprobs = logits.log_softmax(-1)
            top = logprobs.topk(request.top_logprobs)
            best = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
            request.logprobs.append((logprobs[token].item(), best))
        request.text = self.tokenizer.decode(request.tokens, skip_special_tokens=True)
        # A reply may start with the newline that would stop it.
        leading_space = len(request.text) - len(request.text.lstrip())
        stop_indices = [index for stop in request.stop if (index := request.text.find(stop, leading_space)) >= 0]
        if stop_indices or token in self._end_token_ids:
            request.text, request.finish_reason = request.text[: min(stop_indices, default=None)], "stop"
        elif len(request.tokens) >= min(request.max_tokens, self.context_length - len(request.prompt)):
            request.finish_reason = "length"


def split_pairs(pairs: Sequence[Pair], max_tokens: int) -> Iterator[slice]:
    """Yield batches of at most `max_tokens` distinct tokens, or more if repeating a shared prefix would cost more."""
    start = token_count = scored_count = 0
    for index, (prompt, reply) in enumerate(pairs):
        shared_count = count_shared_tokens([tuple(prompt), tuple(pairs[index - 1][0])]) if index > start else 0
        token_count, scored_count = token_count + len(prompt) + len(reply) - shared_count, scored_count + len(reply)
        if index > start and (token_count > max(max_tokens, 2 * shared_count) or scored_count > MAX_SCORED_TOKENS):
            yield slice(start, index)
            start, token_count, scored_count = index, len(prompt) + len(reply), len(reply)
    if pairs:
        yield slice(start, None)


def _select_tokens(requests: Sequence[GenerationRequest], logits: torch.Tensor) -> list[int]:
    """Select on the device of `logits`, so that a step waits for one small copy."""
    scores = logits.clone()
    for request, row in zip(requests, scores, strict=True):
        if request.bias is not None:
            request.bias = request.bias.to(row)
            row += request.bias
    tokens = scores.argmax(-1)
    for index, request in enumerate(requests):
        if request.temperature:
            tokens[index] = _sample_token(request, scores[index])
    return tokens.tolist()


def _sample_token(request: GenerationRequest, logits: torch.Tensor) -> torch.Tensor:
    scores = logits[None] / request.temperature
    if request.top_k:
        scores = TopKLogitsWarper(request.top_k)(None, scores)
    if request.top_p is not None:
        scores = TopPLogitsWarper(request.top_p)(None, scores)
    probabilities = scores[0].softmax(-1).to(request.generator.device if request.generator else scores.device)
    return torch.multinomial(probabilities, 1, generator=request.generator)[0]
