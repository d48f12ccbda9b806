"""Plain-text requests to a `prompt_model`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Message

from dspy_l2i.dspy_compat import build_request, get_response_text
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.prompts import WriterPrompt
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.executor import BatchExecutor

type PromptBuilder = Callable[[int], WriterPrompt]  # takes the maximum number of characters

MAX_PROMPT_CHARS = 100_000  # about 25,000 tokens; it bounds the cost, as many contexts are far larger
MAX_SMALL_PROMPT_CHARS = 16_000
MIN_PROMPT_CHARS = 400
CHARS_PER_CONTEXT_TOKEN = 3  # below the usual ratio, which leaves room for the reply
MAX_ALLOWANCE_SHARE = 0.15  # of the tokens and dollars that remain, for the prompts of one step


def is_small_writer(lm: dspy.BaseLM) -> bool:
    """Return whether `lm` runs in this process, where its reply can be prefilled."""
    return bool(getattr(lm.engine, "supports_prefill", False))


class Writer:
    """Sends prompts to `lm` within an allowance, and remembers the size that its context accepts."""

    def __init__(self, lm: dspy.BaseLM, executor: BatchExecutor) -> None:
        self._lm, self._executor = lm, executor
        self._max_chars = MAX_PROMPT_CHARS

    def request_replies(
        self, label: str, builders: Sequence[PromptBuilder], allowance: Allowance, min_chars: int
    ) -> list[Reply]:
        """Return the replies to as many leading `builders` as `allowance` covers. `label` is part of each reply's key.

        A cap on tokens or dollars shortens the prompts, but not below `min_chars`.
        """
        price = pricing.get_price(self._lm, allowance.gateway.limits)
        token_count = allowance.available.compute_min_ratio(replace(pricing.compute_cost(price, 1, 0), calls=0))
        affordable_chars = token_count * pricing.BYTES_PER_TOKEN * MAX_ALLOWANCE_SHARE / max(len(builders), 1)
        max_chars = int(min(max(affordable_chars, min_chars), self._max_chars))

        def run_task(builder: PromptBuilder, _scope: object) -> Reply:
            return request_reply(self._lm, builder, max_chars)

        tasks = [(f"{label} {index}", partial(run_task, builder)) for index, builder in enumerate(builders)]
        replies = self._executor.run_tasks(tasks, allowance)
        self._max_chars = max((each.fitted_chars for each in replies if each.fitted_chars), default=self._max_chars)
        return replies


def request_reply(lm: dspy.BaseLM, build_prompt: PromptBuilder, max_chars: int = MAX_PROMPT_CHARS) -> Reply:
    """Send a prompt that fits the context of `lm`. A hosted model's is found by shortening each prompt it refuses."""
    if is_small_writer(lm):
        max_chars = min(max_chars, MAX_SMALL_PROMPT_CHARS, lm.engine.context_tokens * CHARS_PER_CONTEXT_TOKEN)
    prompt, has_overflowed = build_prompt(max_chars), False
    while True:
        try:
            return replace(_send_prompt(lm, prompt), fitted_chars=max_chars if has_overflowed else None)
        except dspy.LMInvalidRequestError as error:  # not every server reports an overflow as DSPy expects
            max_chars = min(max_chars, len(prompt.question)) // 2
            if max_chars < MIN_PROMPT_CHARS or (shorter := build_prompt(max_chars)) == prompt:
                return Reply("", error=error, question=prompt.question)
            prompt, has_overflowed = shorter, isinstance(error, dspy.ContextWindowExceededError)


def _send_prompt(lm: dspy.BaseLM, prompt: WriterPrompt) -> Reply:
    uses_prefill = is_small_writer(lm)
    turns = prompt.to_messages(prefill=uses_prefill)
    messages = tuple(getattr(Message, turn["role"])(turn["content"]) for turn in turns)
    response = lm(build_request(lm, Prompt(messages=messages), {"stop": list(prompt.stops)} if uses_prefill else {}))
    text, is_complete = get_response_text(response) or "", response.finish_reason != "length"
    reply = prompt.join_prefill(text, is_complete) if uses_prefill else Reply(text, is_complete)
    return replace(reply, question=turns[0]["content"])
