"""Word frequencies from wordfreq, on the Zipf scale: 3 is once per million words, and 6 once per thousand."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

MIN_ZIPF = 2.5  # a word below this frequency is rare
_DETECTION_ZIPF = 4.2  # about 5,000 words; fewer do not separate related languages in a short text
_MIN_COMPOUND_PART_CHARS, _MAX_WORD_CHARS = 4, 40
_FORMAT_PLACEHOLDER = re.compile("[ymdhsx]+")  # as in YYYY-MM-DD


@cache
def load_frequencies(language: str, min_zipf: float = MIN_ZIPF) -> dict[str, float]:
    """Return the frequency of each word of `language` that reaches `min_zipf`."""
    import wordfreq

    # `get_frequency_dict` would keep the whole list in memory. Bucket `index` has a frequency of -index centibels.
    buckets = wordfreq.read_cBpack(wordfreq.available_languages("small" if min_zipf >= 3 else "best")[language])
    return {word: 9 - index / 100 for index, words in enumerate(buckets[: int(901 - 100 * min_zipf)]) for word in words}


@cache
def _list_languages() -> list[str]:
    import wordfreq

    return sorted(wordfreq.available_languages("small"))


def detect_language(tokens: Sequence[str]) -> str:
    """Return the language whose frequent words best cover `tokens`. English wins a tie."""

    def compute_coverage(language: str) -> float:
        frequencies = load_frequencies(language, _DETECTION_ZIPF)
        return sum(frequencies.get(token, 0) for token in tokens)

    return max(["en", *_list_languages()], key=compute_coverage)


def get_zipf(word: str, languages: Iterable[str]) -> float:
    """Return the highest frequency of `word` in `languages`, or 0 if it is rare in all."""
    return max(load_frequencies(language).get(word, 0) for language in languages)


def is_rare(word: str, languages: Sequence[str]) -> bool:
    """Return whether `word` is neither frequent nor a compound of two frequent words, such as `chargeback`."""
    if get_zipf(word, languages) or _FORMAT_PLACEHOLDER.fullmatch(word):
        return False
    splits = range(_MIN_COMPOUND_PART_CHARS, min(len(word), _MAX_WORD_CHARS) - _MIN_COMPOUND_PART_CHARS + 1)
    return not any(
        max(get_zipf(word[:index], [language]), get_zipf(word[:index].removesuffix("s"), [language])) >= 3.5
        and get_zipf(word[index:], [language]) >= 3.5
        for index in splits
        for language in languages
    )
