"""Token counts and prices of LM calls."""

import math
from dataclasses import dataclass

import dspy
from dspy import lm15

from dspy_l2i import dspy_compat
from dspy_l2i.errors import BudgetError
from dspy_l2i.program.rendering import render_messages
from dspy_l2i.runtime.cost import Cost

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1000
TYPICAL_REPLY_TOKENS = 200
REASONING_TOKENS = {
    "off": 0,
    "minimal": 250,
    "low": 1000,
    "medium": 2500,
}  # by effort; any other is `HIGH_EFFORT_TOKENS`
HIGH_EFFORT_TOKENS = 8000

type Price = tuple[float, float]  # dollars per input token and per output token


@dataclass(frozen=True)
class CallUsage:
    """The usage of one call. The field names are part of the run directory's format."""

    sent: int  # input tokens
    received: int  # output tokens
    usd: float | None
    estimated: bool  # the provider reported no usage

    def to_cost(self, sample_count: int) -> Cost:
        return Cost(sample_count, self.sent + self.received, self.usd or 0.0)


def compute_usage(call: dspy_compat.LMCall, result: dspy_compat.CallResult | None, price: Price | None) -> CallUsage:
    """Return the usage that `result` reports, or else an estimate. `result` is None for a blocked reply."""
    responses = result.responses if result else ()
    input_tokens = sum(response.usage.input_tokens or 0 for response in responses)
    output_tokens = sum(response.usage.output_tokens or 0 for response in responses)
    if is_estimated := not input_tokens:
        input_tokens = estimate_prompt_tokens(call.request) * call.sample_count
        texts = (dspy_compat.get_response_text(response) or "" for response in responses)
        output_tokens = output_tokens or sum(len(text.encode()) // BYTES_PER_TOKEN + 1 for text in texts)
    usd = (result and not is_estimated and result.cost) or compute_usd(price, input_tokens, output_tokens)
    return CallUsage(input_tokens, output_tokens, usd, is_estimated)


def get_price(lm: dspy.BaseLM, limits: Cost) -> Price | None:
    """Return the price in the table that the engine of `lm` bills by. It is required if `limits` caps dollars."""
    price = _look_up_price(lm)
    if price is None and math.isfinite(limits.usd):
        raise BudgetError(
            f"Cannot enforce Budget(usd={limits.usd:g}): no price is known for model {lm.model!r}. "
            "Cap calls or tokens instead."
        )
    return price


def get_engine_price(lm: dspy.BaseLM) -> Price | None:
    """Return the price that the custom engine of `lm` declares, if any."""
    return getattr(lm.engine, "usd_per_token", None)


def _look_up_price(lm: dspy.BaseLM) -> Price | None:
    if not isinstance(lm.engine, str):
        return get_engine_price(lm)
    if dspy_compat.uses_litellm(lm):
        return _look_up_litellm_price(lm.model)
    input_usd, output_usd = (dspy_compat.estimate_native_cost(lm, *usage) for usage in ((1000, 0), (0, 1000)))
    return None if input_usd is None or output_usd is None else (input_usd / 1000, output_usd / 1000)


def _look_up_litellm_price(model: str) -> Price | None:
    """Read LiteLLM's table directly. Its own lookup contacts some providers, and prices unknown models at 0."""
    import litellm

    provider, _, name = model.partition("/")
    bare = litellm.model_cost.get(name, {})
    entry = litellm.model_cost.get(model) or (bare if bare.get("litellm_provider", "").startswith(provider) else {})
    input_price, output_price = entry.get("input_cost_per_token"), entry.get("output_cost_per_token")
    return None if input_price is None or output_price is None else (input_price, output_price)


def estimate_prompt_tokens(request: lm15.Request) -> int:
    byte_count = sum(len(message["content"].encode()) for message in render_messages(request))
    media = [part for each in request.messages for part in each.parts if part.type in ("image", "audio", "document")]
    return byte_count // BYTES_PER_TOKEN + 1 + len(media) * MEDIA_TOKENS


def estimate_reply_tokens(request: lm15.Request) -> int:
    return min(request.config.max_tokens or TYPICAL_REPLY_TOKENS, TYPICAL_REPLY_TOKENS)


def estimate_reasoning_tokens(lm: dspy.BaseLM, config: lm15.Config) -> int:
    """Return the hidden output tokens to allow for. Reasoning models other than Claude reason unless told not to."""
    if config.reasoning:
        tokens = config.reasoning.thinking_budget or REASONING_TOKENS.get(config.reasoning.effort, HIGH_EFFORT_TOKENS)
    else:
        tokens = REASONING_TOKENS["medium"] if lm.supports_reasoning and "claude" not in lm.model else 0
    return int(max(min(tokens, (config.max_tokens or math.inf) - TYPICAL_REPLY_TOKENS), 0))


def compute_usd(price: Price | None, input_tokens: float, output_tokens: float) -> float | None:
    return None if price is None else price[0] * input_tokens + price[1] * output_tokens


def compute_cost(price: Price | None, input_tokens: float, output_tokens: float) -> Cost:
    """Return the cost of one call. An unknown `price` counts as 0."""
    return Cost(1, input_tokens + output_tokens, compute_usd(price, input_tokens, output_tokens) or 0.0)
