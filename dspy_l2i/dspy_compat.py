"""Every use of DSPy's private API. Check this module against each DSPy release before `pyproject.toml` allows it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import dspy
from dspy import lm15
from dspy._vendor.lm15.serde import request_to_dict
from dspy.adapters import base as adapter_base
from dspy.adapters import utils as adapter_utils
from dspy.adapters.types import base_type
from dspy.clients import call_result, costs, execution, requests
from dspy.clients.backend_selection import select_backend
from dspy.predict import predict

apply_output_field_defaults = adapter_utils.apply_output_field_defaults
format_field_value = adapter_utils.format_field_value
get_annotation_name = adapter_utils.get_annotation_name
parse_value = adapter_utils.parse_value
serialize_for_json = adapter_utils.serialize_for_json
build_request = requests.build_request
get_response_text = call_result.response_text
CUSTOM_TYPE_MARKERS = (base_type.CUSTOM_TYPE_START_IDENTIFIER, base_type.CUSTOM_TYPE_END_IDENTIFIER)
UNSAFE_LM_STATE_KEYS = predict.UNSAFE_LM_STATE_KEYS
LM_CLASS_KEY = "_dspy_lm_class"

type CallResult = call_result.CallResult
type Patch = tuple[Any, str, Callable[..., Any]]  # (owner, attribute, wrapper that takes the original function first)
load_result: Callable[[dict[str, Any]], CallResult] = call_result.CallResult.load


@dataclass(frozen=True)
class LMCall:
    """An intercepted call that has not been sent."""

    lm: dspy.BaseLM
    request: lm15.Request
    sample_count: int
    _prepared: execution.PreparedCall
    _execute: Callable[..., Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.lm.kwargs, **self._prepared.options}

    def get_key_parts(self) -> list[Any]:
        """Return the JSON data that identifies the request. Run directories store hashes of it."""
        return [request_to_dict(self.request), self._prepared.rollout_id, self.sample_count]

    def disable_cache(self) -> "LMCall":
        return replace(self, _prepared=replace(self._prepared, cache=False))

    def send(self, retry_count: int, cache_namespace: str) -> CallResult | Awaitable[CallResult]:
        """Send the request through DSPy's cache and engine. A custom async engine gives an awaitable.

        DSPy's cache key omits the server, so a non-empty `cache_namespace` is added to it as the `rollout_id`.
        """
        lm, prepared = copy.copy(self.lm), self._prepared
        lm.num_retries = retry_count
        if cache_namespace:
            prepared = replace(prepared, rollout_id=f"{cache_namespace} {prepared.rollout_id}")
        result: CallResult | Awaitable[CallResult] = self._execute(lm, prepared)
        return result

    def create_result(self, text: str) -> CallResult:
        """Return a result that has `text` as each reply, without sending the request."""
        response = lm15.Response(None, self.request.model, lm15.Message.assistant(text), "stop", lm15.Usage())
        return call_result.CallResult((response,) * self.sample_count, [text] * self.sample_count, cache_hit=True)


def create_lm_patches(
    find_handler: Callable[[], Callable[[LMCall], CallResult] | None], await_tool: Callable[..., Any]
) -> list[Patch]:
    """Return the patches that pass each LM call to `find_handler()`, or on to DSPy if that is None.

    Callbacks cannot refuse or replay a call, and an engine wrapper would miss the LMs that a metric constructs, so the
    two functions that every LM calls are patched. The price lookup is memoized because, for an unlisted model, it
    takes more CPU time than the call.
    """

    def execute(original: Any, lm: dspy.BaseLM, call: execution.PreparedCall) -> CallResult:
        handler = find_handler()
        return handler(LMCall(lm, call.request, call.n, call, original)) if handler else original(lm, call)

    async def aexecute(original: Any, lm: dspy.BaseLM, call: execution.PreparedCall) -> CallResult:
        if not (handler := find_handler()):
            return await original(lm, call)
        send = original if lm.async_engine and not isinstance(lm.engine, str) else execution.execute
        pool = ThreadPoolExecutor(1)  # the handler blocks, and the loop's default pool would limit the concurrency
        future = pool.submit(copy_context().run, handler, LMCall(lm, call.request, call.n, call, send))
        pool.shutdown(wait=False)
        return await asyncio.wrap_future(future)

    get_model_info = lru_cache(lambda original, *args, **options: original(*args, **options))
    return [
        (execution, "execute", execute),
        (execution, "aexecute", aexecute),
        (dspy.Tool, "_run_async_in_sync", await_tool),
        (costs, "model_info", lambda *args, **options: dict(get_model_info(*args, **options))),  # callers mutate it
    ]


def uses_litellm(lm: dspy.BaseLM) -> bool:
    return not select_backend(lm).native


def estimate_native_cost(lm: dspy.BaseLM, input_tokens: int, output_tokens: int) -> float | None:
    """Return the dollars that DSPy's own price table gives for such a call, or None if `lm` is not listed."""
    route = select_backend(lm).resolution
    usage = lm15.Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    response = lm15.Response(None, route.model, lm15.Message.assistant("."), "stop", usage)
    usd: float | None = costs.estimate_cost(response, provider=route.provider, requested_model=route.model)[0]
    return usd


def get_caller_modules() -> list[Any]:
    """Return the modules that are being called, from the outermost."""
    return list(dspy.settings.caller_modules or ())


def convert_to_chat_messages(request: lm15.Request) -> list[dict[str, Any]]:
    """Return the messages of `request` as the `role` and `content` dicts of a chat completions API."""
    return list(adapter_base.prompt_to_openai_messages(adapter_base.Prompt(request.messages, request.system)))


def derive_signature(signature: type[dspy.Signature], instruction: str) -> type[dspy.Signature]:
    """Return a subclass with another instruction, for the duration of one call.

    `with_instructions` builds a pydantic model, which takes a millisecond. This subclass inherits the built one.
    """
    namespace = {"__doc__": instruction, "__module__": signature.__module__}
    return type.__new__(type(signature), signature.__name__, (signature,), namespace)


def get_input_keys(example: dspy.Example) -> set[str]:
    return example._input_keys or set()
