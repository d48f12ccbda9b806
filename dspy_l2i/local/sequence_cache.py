"""Logits from a model's own cache, for the models and lengths that a `TokenTree` cannot serve.

Sequences of equal length form a batch. Nothing is padded, since recurrent layers may ignore an attention mask.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, takewhile
from operator import eq
from typing import Any, NamedTuple

import torch

from dspy_l2i.local.tree import Tokens

MIN_SHARED_TOKENS = 16  # a shorter prefix costs less to repeat than a pass of its own
MAX_PASS_TOKENS = 2048  # bounds the activations, unless one sequence is longer


@dataclass(eq=False)
class _State:
    """The model's cache after `length` tokens of each of `row_count` sequences."""

    cache: Any = None
    length: int = 0
    row_count: int = 1


class CacheSupport(NamedTuple):
    """What a model's own cache computes correctly. The default uses no cache."""

    min_length: float = math.inf  # only the state after more tokens than this can be continued
    shares_prefix: bool = False  # whether a state can be continued by several tokens at once


class SequenceCache:
    """Keeps the state after the last decoding step, and after one shared prefix."""

    def __init__(self, model: Any, support: CacheSupport) -> None:
        self._model, (self._min_length, self._shares_prefix) = model, support
        self._rows: dict[tuple[int, ...], tuple[_State, int]] = {}
        self._prefix: tuple[int, ...] = ()
        self._prefix_state = _State()
        self._last_prompt: tuple[int, ...] = ()

    def compute_logits(self, sequences: Sequence[Tokens], last: Sequence[int]) -> list[torch.Tensor]:
        """For each sequence, return the logits after each of its `last` final tokens: [last, vocabulary]."""
        prompts = [tuple(tokens[:-count]) for tokens, count in zip(sequences, last, strict=True)]
        previous_rows: dict[tuple[int, ...], tuple[_State, int]] = {}
        if is_decoding := max(last) == 1:
            previous_rows, self._rows = self._rows, {}
        prefix_state = self._compute_prefix([prompt for prompt in prompts if prompt not in previous_rows])
        groups = defaultdict(list)
        for index, prompt in enumerate(prompts):
            state, row = previous_rows.get(prompt, (prefix_state, 0))
            groups[state, len(sequences[index])].append((index, row))
        batches = [
            (state, [index for index, _ in members], [row for _, row in members])
            for (state, length), group in groups.items()
            for members in batched(group, max(MAX_PASS_TOKENS // (length - state.length), 1))
        ]
        use_counts = Counter([prefix_state, *(state for state, _, _ in batches)])
        results: dict[int, torch.Tensor] = {}
        for state, indices, rows in batches:
            if use_counts[state] > 1:
                state = copy.deepcopy(state)
            batch, output_count = [sequences[index] for index in indices], max(last[index] for index in indices)
            logits, state = self._advance_state(state, rows, batch, output_count)
            for row, index in enumerate(indices):
                results[index] = logits[row, -last[index] :]
                if is_decoding and state.length:
                    self._rows[tuple(sequences[index])] = (state, row)
        return [results[index] for index in range(len(sequences))]

    def _compute_prefix(self, prompts: list[tuple[int, ...]]) -> _State:
        """Return the state after a prefix of all `prompts`. A single prompt is compared with the previous one."""
        if not prompts or not self._shares_prefix:
            return _State()
        compared = prompts if len(prompts) > 1 else [*prompts, self._last_prompt]
        shared, self._last_prompt = prompts[0][: count_shared_tokens(compared)], prompts[-1]
        is_reusable = all(prompt[: len(self._prefix)] == self._prefix for prompt in prompts)
        reused_length = len(self._prefix) if is_reusable else 0
        if len(shared) >= reused_length + MIN_SHARED_TOKENS and len(shared) > self._min_length:
            self._prefix_state, self._prefix = self._advance_state(_State(), [0], [shared], 1)[1], shared
        elif not is_reusable:
            return _State()
        return self._prefix_state

    def _advance_state(
        self, state: _State, rows: Sequence[int], sequences: Sequence[Tokens], output_count: int
    ) -> tuple[torch.Tensor, _State]:
        """Continue `rows` of `state` with the rest of `sequences`. This overwrites `state`."""
        device, length = self._model.get_input_embeddings().weight.device, len(sequences[0])
        if state.length and list(rows) != list(range(state.row_count)):
            state.cache.reorder_cache(torch.tensor(rows, device=device))
        output = self._model(
            input_ids=torch.tensor([tokens[state.length :] for tokens in sequences], device=device),
            use_cache=length > self._min_length,
            logits_to_keep=output_count,
            **({"cache": state.cache} if state.length else {}),
        )
        cache = output.get("cache")
        return output.logits.float(), _State() if cache is None else _State(cache, length, len(sequences))


def count_shared_tokens(sequences: Sequence[tuple[int, ...]]) -> int:
    """Return the length of the longest common prefix, which is that of the first and the last in sorted order."""
    return sum(takewhile(bool, map(eq, min(sequences), max(sequences))))
