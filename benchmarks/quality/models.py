"""The experiments' models. Usage is counted at the engine, which every call but a DSPy cache hit reaches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import dspy
from diskcache import Cache
from dspy import lm15
from dspy.clients.engines.litellm_engine import LiteLLMEngine

from benchmarks import internals
from benchmarks.quality.int8 import Int8Matmul
from benchmarks.quality.spend_limit import SpendLimit
from dspy_l2i import AIOOptimizer, InstructionEngineer, LocalLM

LOCAL_PREFIX = "local/"


@dataclass
class MeteredEngine:
    """Counts the calls and tokens of `engine`. A greedy response found in `memo` still counts as a call."""

    engine: Any
    memo: Cache | None = None
    memo_namespace: str = ""  # identifies the weights
    call_count: int = 0
    token_count: int = 0
    input_token_count: int = 0
    memoized_count: int = 0
    _lock: Any = field(default_factory=Lock)

    def complete(self, request: lm15.Request) -> lm15.Response:
        response, is_memoized = self._get_response(request)
        with self._lock:
            self.call_count += 1
            self.memoized_count += is_memoized
            self.token_count += (response.usage.input_tokens or 0) + (response.usage.output_tokens or 0)
            self.input_token_count += response.usage.input_tokens or 0
        return response

    def _get_response(self, request: lm15.Request) -> tuple[lm15.Response, bool]:
        if self.memo is None or request.config.temperature:
            return self.engine.complete(request), False
        key = f"{self.memo_namespace} {request!r}"
        if memoized_response := self.memo.get(key):
            return memoized_response, True
        response = self.memo[key] = self.engine.complete(request)
        return response, False

    def stream(self, request: lm15.Request) -> Any:
        return lm15.response_to_events(self.complete(request))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MeteredEngine":
        return self


def create_hosted_lm(model: str, api_base: str | None, max_tokens: int, spend_limit: SpendLimit | None) -> dspy.LM:
    """Return an LM that goes through LiteLLM, with the provider's default sampling."""
    engine = LiteLLMEngine(**({"api_base": api_base} if api_base else {}))
    if spend_limit:
        engine.complete = partial(spend_limit.complete, engine.complete, price=get_required_price(model))
    return dspy.LM(model, engine=MeteredEngine(engine), max_tokens=max_tokens)


def get_required_price(model: str) -> tuple[float, float]:
    if (price := internals.get_price(model)) is None:
        raise ValueError(f"Cannot enforce --usd: LiteLLM's table has no price for {model!r}.")
    return price


def create_local_lm(model: str, memo_directory: Path | None, *, int8: bool, **settings: Any) -> dspy.LM:
    """Return an LM that runs `local/ID` in this process."""
    local_lm = _load_local_lm(model.removeprefix(LOCAL_PREFIX), int8)
    namespace = f"{local_lm.model}-int8" if int8 else local_lm.model  # a LocalLM's name differs between weights
    engine = MeteredEngine(local_lm.engine, memo_directory and Cache(memo_directory), namespace)
    return dspy.LM(model, engine=engine, **settings)


def get_precision(*, int8: bool) -> str:
    """Return the arithmetic of a local model. The int8 kernel replaces only the packed float32 one of a CPU."""
    dtype = internals.get_default_dtype()
    return "int8" if int8 and dtype == "float32" else dtype


def get_initial_engineer(source: str, *, int8: bool = False) -> InstructionEngineer:
    """Return the engineer with the weights of `source`. It is loaded once per process and reset on each call."""
    engineer, restore_weights = _load_engineer(source, int8)
    restore_weights()
    return engineer


@lru_cache(maxsize=2)
def _load_local_lm(source: str, int8: bool) -> LocalLM:
    lm = LocalLM(source)
    if int8:
        internals.replace_matmul_kernels(lm, Int8Matmul)
    return lm


@lru_cache(maxsize=1)
def _load_engineer(source: str, int8: bool) -> tuple[InstructionEngineer, Callable[[], None]]:
    engineer = AIOOptimizer(engineer=source).engineer  # accepts a base model or a saved engineer
    if int8:
        internals.replace_matmul_kernels(engineer, Int8Matmul)
    return engineer, internals.snapshot_engineer(engineer)
