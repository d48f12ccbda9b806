"""Lookup of terms in a growing collection of texts, whatever their case and punctuation."""

import re
from collections.abc import Sequence
from itertools import pairwise

from dspy_l2i.proposal.tokenization import tokenize
from dspy_l2i.proposal.value_patterns import DateKey, find_dates

_SUBSCRIBER_DIGITS = 9  # the suffix that a phone number keeps with and without its country code
_URL_PREFIX = re.compile(r"\A(?:[a-z]+://)?(?:www\.)?", re.IGNORECASE)


class TextIndex:
    """The tokens and dates of the texts that were added."""

    def __init__(self) -> None:
        self.dates: dict[DateKey, list[str]] = {}  # the tokens of the first notation of each date
        self._texts: set[str] = set()
        self._bigrams: set[tuple[str, str]] = set()
        self._vocabulary: set[str] = set()
        self._spaced: list[str] = []
        self._unspaced: list[str] = []

    def add_text(self, text: str) -> None:
        if text in self._texts:
            return
        tokens = tokenize(text)
        self._texts.add(text)
        self._vocabulary.update(tokens)
        self._bigrams.update(pairwise(tokens))
        self._spaced.append(f" {' '.join(tokens)} ")
        self._unspaced.append("".join(tokens))
        for (start, end), key in find_dates(text):
            self.dates.setdefault(key, tokenize(text[start:end]))

    def has_tokens(self, tokens: Sequence[str]) -> bool:
        """Return whether one text contains `tokens` in sequence."""
        if len(tokens) == 1:
            return tokens[0] in self._vocabulary
        term = f" {' '.join(tokens)} "
        return (
            bool(tokens) and self._bigrams.issuperset(pairwise(tokens)) and any(term in each for each in self._spaced)
        )

    def has_value(self, value: str) -> bool:
        """Return whether one text contains `value`, also with other separators, URL scheme or country code."""
        term = "".join(tokenize(_URL_PREFIX.sub("", value)))
        term = term[-_SUBSCRIBER_DIGITS:] if term.isdigit() else term
        return any(term in each for each in self._unspaced)
