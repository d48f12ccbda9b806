"""A free estimate of an instruction's score: the engineer's log-likelihood of the labels under it."""

from collections.abc import Sequence

import numpy as np
import torch

from dspy_l2i.local.decoder import Decoder
from dspy_l2i.program.rendering import render_fields
from dspy_l2i.proposal.dataset import Exemplar

MAX_INPUT_CHARS, MAX_OUTPUT_CHARS = 400, 200
MIN_LOGPROB = -12.0  # per token, so that one very unlikely label does not outweigh the others


@torch.no_grad()
def compute_label_likelihood(decoder: Decoder, instruction: str, exemplars: Sequence[Exemplar]) -> float:
    pairs = []
    for exemplar in exemplars:
        question = f"Instruction: {instruction}\n\nInput: {render_fields(exemplar.inputs, MAX_INPUT_CHARS)}"
        prompt = decoder.encode_chat(
            [{"role": "user", "content": question}, {"role": "assistant", "content": "Output:"}]
        )
        answer = decoder.encode_reply(f" {render_fields(exemplar.outputs, MAX_OUTPUT_CHARS)}")
        pairs.append((prompt[len(answer) - decoder.context_length :], answer))
    return float(np.mean([float(tokens.clamp(min=MIN_LOGPROB).sum()) for tokens in decoder.compute_logprobs(pairs)]))
