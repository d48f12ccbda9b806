"""Splitting of text in any script into tokens that ignore case and punctuation."""

import re
import unicodedata
from collections.abc import Iterable

HAN, KANA, THAI, HANGUL = "\u3400-\u9fff", "\u3041-\u30fa\u30fc", "\u0e01-\u0e4e", "\uac00-\ud7a3"
# Each character of these scripts is one token. Korean has spaces, but attaches particles to its words.
UNSEGMENTED = HAN + KANA + THAI + HANGUL
LETTER = rf"[^\W_{UNSEGMENTED}]"
_COMBINING_MARK = "[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0981-\u0dff]"
TOKEN = re.compile(rf"{LETTER}+(?:{_COMBINING_MARK}+{LETTER}*)*|[{UNSEGMENTED}]")
_WORDS_PER_CHARACTER = {
    re.compile(f"[{HAN}]"): 0.5,
    re.compile(f"[{KANA}{HANGUL}]"): 0.375,
    re.compile(f"[{THAI}]"): 0.25,
}

type Span = tuple[int, int]


def fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def tokenize(text: str) -> list[str]:
    return TOKEN.findall(fold_case(text))


def count_words(tokens: Iterable[str]) -> float:
    """Return the number of words in `tokens`, which is an estimate for unsegmented scripts."""
    return sum(next((share for script, share in _WORDS_PER_CHARACTER.items() if script.match(t)), 1) for t in tokens)
