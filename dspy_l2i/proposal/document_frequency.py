"""Counting of the examples that contain a term."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice

from dspy_l2i.proposal.tokenization import LETTER, TOKEN, fold_case

_MAX_COMPARED_DOCUMENTS = 300
_MIN_DUPLICATE_SIMILARITY = 0.85  # Jaccard index of the token sets
_MAX_DUPLICATE_DIFFERENCE = 8  # tokens; examples that share only a long template or context are distinct
_WORD_INTERIOR = re.compile(f"(?<={LETTER}){LETTER}")


class DocumentFrequency:
    """Searches the documents on demand, because few terms are queried and an index of long documents is slow."""

    def __init__(self, documents: Iterable[str]) -> None:
        self.documents = list(dict.fromkeys(map(fold_case, documents)))
        self._get_token_set = cache(lambda document: frozenset(TOKEN.findall(document)))
        self._results: dict[tuple[int, tuple[str, ...]], bool] = {}

    def is_recurring(self, tokens: Sequence[str], min_count: int) -> bool:
        """Return whether at least `min_count` documents contain `tokens` in sequence. Near-duplicates count once."""
        if (key := (min_count, tuple(tokens))) not in self._results:
            term = re.compile(r"[\W_]{0,3}".join(map(re.escape, tokens)))
            longest = max(tokens, key=len)
            matching = (each for each in self.documents if longest in each and _contains_term(each, term))
            self._results[key] = self._has_distinct(matching, min_count)
        return self._results[key]

    def _has_distinct(self, documents: Iterable[str], min_count: int) -> bool:
        """Return whether `documents` has at least `min_count` members that are not near-duplicates."""
        distinct: list[frozenset[str]] = []
        for tokens in map(self._get_token_set, islice(documents, _MAX_COMPARED_DOCUMENTS)):
            if not any(_is_near_duplicate(tokens, other) for other in distinct):
                distinct.append(tokens)
            if len(distinct) >= min_count:
                return True
        return False


def _contains_term(document: str, term: re.Pattern[str]) -> bool:
    """Boundaries are checked separately, because a pattern that starts with a literal is searched much faster."""
    return any(not any(_WORD_INTERIOR.match(document, i) for i in match.span()) for match in term.finditer(document))


def _is_near_duplicate(first: frozenset[str], second: frozenset[str]) -> bool:
    shared_count = len(first & second)
    difference = len(first) + len(second) - 2 * shared_count
    is_similar = shared_count >= _MIN_DUPLICATE_SIMILARITY * (shared_count + difference)
    return is_similar and difference <= _MAX_DUPLICATE_DIFFERENCE
