"""Identity of the answers in a vote, and their likelihood under each instruction."""

from collections.abc import Mapping, Sequence
from typing import Any

import dspy
import numpy as np

from dspy_l2i.program.predictors import is_reasoning
from dspy_l2i.program.rendering import compute_hash, normalize, normalize_text, render_value


def compute_answer_key(outputs: Mapping[str, Any]) -> str:
    """Return a hash that is equal for predictions that differ only in notation or reasoning."""
    fields = {name: value for name, value in outputs.items() if name != "logprobs"}
    answer = {name: value for name, value in fields.items() if not is_reasoning(name, type(value))}
    return compute_hash(normalize(answer or fields, merge_numerals=False))


def supports_likelihood(lm: dspy.BaseLM, signature: type[dspy.Signature], vote: dspy.Prediction) -> bool:
    """Return whether the backend that produced `vote` can also give the likelihood of other answers."""
    outputs = signature.output_fields
    if any(is_reasoning(name, info.annotation) for name, info in outputs.items()):
        return False  # the answer's likelihood would be that of the reasoning before it
    return hasattr(lm.engine, "compute_log_likelihoods") or (
        len(outputs) == 1 and bool(_get_alternatives(vote, *outputs))
    )


def compute_log_likelihoods(
    lm: dspy.BaseLM, calls: Sequence[dict[str, Any]], votes: Sequence[dspy.Prediction | None], indices: Sequence[int]
) -> np.ndarray | None:
    """Return log P(answer | call) for the votes at `indices`: [calls, indices], or None if any is unavailable."""
    outputs = calls[0]["signature"].output_fields
    if not all(supports_likelihood(lm, calls[0]["signature"], vote) for vote in votes if vote is not None):
        return None
    answers = [{name: votes[index][name] for name in outputs} for index in indices]  # type: ignore[index]
    if not hasattr(lm.engine, "compute_log_likelihoods"):
        return _read_top_logprobs(votes, answers)
    adapter = dspy.settings.adapter or dspy.XMLAdapter()
    pairs = []
    for call in calls:
        signature = call["signature"]
        prompt = adapter.format(
            signature, call["demos"], {name: call[name] for name in signature.input_fields if name in call}
        )
        pairs += [(prompt, adapter.format_assistant_message_content(signature, answer)) for answer in answers]
    return np.reshape(lm.engine.compute_log_likelihoods(pairs), (len(calls), len(answers)))


def _read_top_logprobs(votes: Sequence[dspy.Prediction | None], answers: list[dict[str, Any]]) -> np.ndarray:
    """An answer that a voter does not list gets that voter's lowest listed value. An abstention is neutral."""
    (name,) = answers[0]
    expected = [_render_answer(answer[name]) for answer in answers]
    listings = [{"": 0.0} if vote is None else _get_alternatives(vote, name) for vote in votes]
    return np.array([[listed.get(answer, min(listed.values())) for answer in expected] for listed in listings])


def _get_alternatives(vote: dspy.Prediction, name: str) -> dict[str, float]:
    """If the answer is one token, return the log probability of each alternative, summed over its spellings."""
    answer = _render_answer(vote[name])
    token = next(
        (token for token in reversed(vote.get("logprobs") or ()) if normalize_text(token.token) == answer), None
    )
    listed: dict[str, float] = {}
    if token is not None and token.top:
        for spelling, logprob in {top.token: top.logprob for top in (*token.top, token)}.items():
            word = normalize_text(spelling)
            listed[word] = float(np.logaddexp(listed.get(word, -np.inf), logprob))
    return listed


def _render_answer(value: Any) -> str:
    """Return the normalized text of the token that would express `value`. The token of the float 3.0 is "3"."""
    return normalize_text(render_value(normalize(value, merge_numerals=False)))
