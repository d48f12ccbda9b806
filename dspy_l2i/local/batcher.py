"""Continuous batching: calls from any thread join the running batch at its next token."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

import torch

from dspy_l2i.local.decoder import Decoder, GenerationRequest
from dspy_l2i.local.sequence_cache import count_shared_tokens
from dspy_l2i.local.tree import Tokens

MAX_BATCH_SIZE = 64


class Batcher:
    def __init__(self, decoder: Decoder, fingerprint: str) -> None:
        self.decoder, self.fingerprint = decoder, fingerprint
        self._waiting: deque[tuple[GenerationRequest, Future[GenerationRequest]]] = deque()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="LocalLM")
        self._model_lock = Lock()

    def submit(self, request: GenerationRequest) -> Future[GenerationRequest]:
        future: Future[GenerationRequest] = Future()
        self._waiting.append((request, future))
        self._worker.submit(self._run_batches)
        return future

    def compute_log_likelihoods(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        with self._model_lock, torch.no_grad():
            return [float(logprobs.sum()) for logprobs in self.decoder.compute_logprobs(pairs)]

    def _run_batches(self) -> None:
        active: dict[GenerationRequest, Future[GenerationRequest]] = {}
        while self._admit_requests(active):
            try:
                with self._model_lock:
                    self.decoder.decode_step(list(active))
            except Exception as error:
                while active:
                    active.popitem()[1].set_exception(error)
            for request in [request for request in active if request.finish_reason]:
                active.pop(request).set_result(request)

    def _admit_requests(self, active: dict[GenerationRequest, Future[GenerationRequest]]) -> bool:
        while self._waiting and len(active) < MAX_BATCH_SIZE:
            if active and _count_distinct_tokens([*active, self._waiting[0][0]]) > self.decoder.max_batch_tokens:
                break
            request, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                active[request] = future
        return bool(active)


def _count_distinct_tokens(requests: Sequence[GenerationRequest]) -> int:
    """Return an upper bound, which counts only the prefix of all prompts as shared."""
    shared = count_shared_tokens([tuple(request.prompt) for request in requests])
    return sum(len(request.prompt) - shared + len(request.tokens) for request in requests)
