"""Detection of possible personal names, from Faker's name lists and word frequencies."""

import importlib
import pkgutil
import re
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

from dspy_l2i.proposal.common_words import COMMON_WORDS
from dspy_l2i.proposal.tokenization import HAN, HANGUL, KANA, THAI, TOKEN, UNSEGMENTED, Span, fold_case
from dspy_l2i.proposal.word_frequency import get_zipf, load_frequencies

_REFERENCE_LANGUAGES = ("de", "en", "es", "fi", "fr", "id", "it", "nl", "sv", "tr")
_MAX_ZIPF_EXCESS = 0.9
_MAX_NAME_CHARS = 12
_NEGATION = re.compile(r"['\u2019]t\b")  # "don" is a name, but not in "don't"
_CYRILLIC = re.compile("[\u0400-\u04ff]")
_UNSEGMENTED_RUN = re.compile(f"[{UNSEGMENTED}]+")
_UNSEGMENTED_NAME = re.compile(f"[{HAN}]{{2,}}|[{KANA}]{{4,}}|[{THAI}]{{5,}}")
_HAN_PAIR, _HANGUL_TRIPLE = re.compile(f"[{HAN}]{{2}}"), re.compile(f"[{HANGUL}]{{3}}")
_KATAKANA_RUN = re.compile("[\u30a1-\u30fa\u30fc]{3,}")


def find_names(text: str, languages: Sequence[str]) -> Iterator[Span]:
    """Yield the spans of `text` that may be a personal name in a text written in `languages`."""
    words = [match for match in TOKEN.finditer(text) if len(match[0]) > 1 and not _NEGATION.match(text, match.end())]
    for match in words:
        word = fold_case(match[0])
        if word not in COMMON_WORDS and _is_listed(word):
            # Capitalization only decides between the two readings of a listed word: "ask CallUsage" and "the bill".
            is_capitalized = match[0].istitle() and _follows_lower_case(text, match.start()) and "de" not in languages
            if is_capitalized or _is_unambiguous(word, languages):
                yield match.span()
    for first, second in pairwise(words):
        pair = fold_case(first[0]), fold_case(second[0])
        if text[first.end() : second.start()] in (" ", ", ") and not COMMON_WORDS.issuperset(pair):
            is_full_name = _is_listed(pair[0], "first_") and _is_listed(pair[1], "last_")
            is_capitalized = first[0].istitle() and second[0].istitle()
            if is_full_name and (is_capitalized or any(_is_unambiguous(word, languages) for word in pair)):
                yield first.start(), second.end()
    for run in _UNSEGMENTED_RUN.finditer(text):
        yield from ((run.start() + start, run.start() + end) for start, end in _find_unsegmented_names(run[0]))


@cache
def _load_names(prefix: str) -> frozenset[str]:
    """Return the names of all locales. `prefix` is "first_" or "last_"."""
    from faker.providers import person

    modules = (
        importlib.import_module(f"{person.__name__}.{each.name}") for each in pkgutil.iter_modules(person.__path__)
    )
    return frozenset(
        fold_case(name)
        for module in modules
        for attribute, names in vars(module.Provider).items()
        if prefix in attribute and isinstance(names, tuple | list | dict)
        for name in names
        if isinstance(name, str)
    )


def _is_listed(word: str, prefix: str = "") -> bool:
    forms = [word, word[:-1], word[:-2]] if _CYRILLIC.match(word) and len(word) > 5 else [word]  # case endings
    return any(not _load_names(each).isdisjoint(forms) for each in ([prefix] if prefix else ["first_", "last_"]))


def _is_unambiguous(word: str, languages: Sequence[str]) -> bool:
    """A name is about as frequent in other languages, whereas an ordinary word is far more frequent in its own."""
    zipf = get_zipf(word, languages)
    if _CYRILLIC.match(word):
        return zipf < (5 if word in _load_names("first_") or word in _load_names("last_") else 3.7)
    if zipf >= 4 and max(get_zipf(word + suffix, ["en"]) for suffix in ("ed", "ing")) >= 3.3:  # a verb, as "bill"
        return False
    reference_zipf = statistics.median(
        load_frequencies(language, 3).get(word, 2.5) for language in _REFERENCE_LANGUAGES
    )
    return word not in COMMON_WORDS and zipf - reference_zipf <= _MAX_ZIPF_EXCESS


def _follows_lower_case(text: str, index: int) -> bool:
    previous = text[max(0, index - 30) : index].rstrip(" ,(\"'").rpartition(" ")[2]
    return previous.islower() and previous[-1].isalpha()


def _find_unsegmented_names(run: str) -> Iterator[Span]:
    first_names, last_names, languages = _load_names("first_"), _load_names("last_"), ("zh", "ja")

    def is_word(start: int, end: int) -> bool:
        return start >= 0 and end <= len(run) and get_zipf(run[start:end], languages) >= 3.3

    yield from (match.span() for match in _KATAKANA_RUN.finditer(run) if not get_zipf(match[0], languages))
    for start in range(len(run)):
        for end in range(start + 2, min(start + _MAX_NAME_CHARS, len(run)) + 1):
            part = run[start:end]
            is_listed = part in first_names or part in last_names
            if is_listed and _UNSEGMENTED_NAME.fullmatch(part) and get_zipf(part, ["zh"]) < 4:
                yield start, end
        if run[start] not in last_names:
            continue
        if _HANGUL_TRIPLE.match(run, start) and run[start + 1 : start + 3] in first_names:
            yield start, start + 3
        # A Chinese surname and the next character, if neither is a function word or a part of another word.
        if _HAN_PAIR.match(run, start) and max(get_zipf(each, ["zh"]) for each in run[start : start + 2]) < 5.7:
            has_given_name = run[start + 1 : start + 3] in first_names
            if has_given_name or not any(is_word(index, index + 2) for index in range(start - 1, start + 2)):
                yield start, start + 2
