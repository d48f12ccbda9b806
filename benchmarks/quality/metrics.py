"""The suites' own metrics. Each takes an answer and one accepted answer, and returns a score from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

_NO_PUNCTUATION = str.maketrans("-", " ", string.punctuation.replace("-", ""))
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def normalize_answer(text: str) -> str:
    """Apply Instruction Induction's normalization: the first sentence, in lower case, without punctuation or "and"."""
    text = re.sub(r"Sentence \d:", " ", text.replace(" and ", " ")).strip()
    return " ".join(re.split(r"[.\n]", text)[0].lower().translate(_NO_PUNCTUATION).split())


def score_exact_match(answer: str, gold: str) -> float:
    return float(normalize_answer(answer) == normalize_answer(gold))


def score_contains(answer: str, gold: str) -> float:
    return float(f" {normalize_answer(gold)} " in f" {normalize_answer(answer)} ")


def score_set_match(answer: str, gold: str) -> float:
    return float(set(normalize_answer(answer).split()) == set(normalize_answer(gold).split()))


def compute_multiset_f1(predicted: Counter, expected: Counter) -> float:
    return 2 * (predicted & expected).total() / total if (total := predicted.total() + expected.total()) else 1.0


def score_f1(answer: str, gold: str) -> float:
    return compute_multiset_f1(Counter(normalize_answer(answer).split()), Counter(normalize_answer(gold).split()))


def score_numeric(answer: str, gold: str) -> float:
    """Compare the last number in `answer` with the last in `gold`."""
    predicted, expected = (
        [float(number.replace(",", "")) for number in _NUMBER.findall(text)] for text in (answer, gold)
    )
    return float(bool(predicted) and abs(predicted[-1] - expected[-1]) < 1e-6)


def score_choice(answer: str, gold: str) -> float:
    """Accept the option's text or letter. Unlike exact match, this distinguishes 1.5 from 1.25, and 2 from -2."""
    line = answer.strip().partition("\n")[0].removeprefix("- ")
    letter = re.match(r"\(?([A-Z])\)", line)
    return float(line.casefold().rstrip(" .") == gold.casefold().rstrip(" .") or bool(letter and letter[1] == gold))


def score_rouge_l(answer: str, gold: str) -> float:
    return _load_rouge_scorer().score(gold, answer)["rougeL"].fmeasure


@cache
def _load_rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], use_stemmer=True)


METRICS: dict[str, Callable[[str, str], float]] = {
    "exact_match": score_exact_match,
    "contains": score_contains,
    "set_match": score_set_match,
    "f1": score_f1,
    "numeric": score_numeric,
    "choice": score_choice,
    "rouge_l": score_rouge_l,
}
