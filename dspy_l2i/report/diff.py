"""The difference between two instructions, by line and, within edited lines, by word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

MIN_EDIT_SIMILARITY = 0.5  # of the words; a less similar line is a different one
MAX_COMPARED_WORD_PAIRS = 250_000  # per block of replaced lines; the comparison takes quadratic time

type LineStatus = Literal["kept", "removed", "added"]


@dataclass(frozen=True)
class DiffLine:
    status: LineStatus
    segments: list[tuple[str, bool]]  # each part of the line, and whether an edit within the line changed it

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.segments)


def compute_diff(before: str, after: str) -> list[DiffLine]:
    old_lines, new_lines = (text.split("\n") if text else [] for text in (before, after))
    diff: list[DiffLine] = []
    for operation, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        old, new = old_lines[old_start:old_end], new_lines[new_start:new_end]
        diff += [DiffLine("kept", [(line, False)]) for line in old] if operation == "equal" else _diff_block(old, new)
    return diff


def _diff_block(old_lines: list[str], new_lines: list[str]) -> Iterator[DiffLine]:
    """Yield the removed lines and then the added ones. Each removed line is compared with the most similar added."""
    removed = [DiffLine("removed", [(line, False)]) for line in old_lines]
    added = [DiffLine("added", [(line, False)]) for line in new_lines]
    old_words, new_words = ([re.findall(r"\S+\s*|\s+", line) for line in lines] for lines in (old_lines, new_lines))
    if sum(map(len, old_words)) * sum(map(len, new_words)) <= MAX_COMPARED_WORD_PAIRS:
        unmatched = dict(enumerate(new_words))
        for old_index, words in enumerate(old_words):
            matchers = {index: _match_words(words, others) for index, others in unmatched.items()}
            new_index = max(matchers, key=lambda index: matchers[index].ratio(), default=None)
            if new_index is not None and matchers[new_index].ratio() >= MIN_EDIT_SIMILARITY:
                opcodes, others = matchers[new_index].get_opcodes(), unmatched.pop(new_index)
                old_segments = [("".join(words[start:end]), name != "equal") for name, start, end, _, _ in opcodes]
                new_segments = [("".join(others[start:end]), name != "equal") for name, _, _, start, end in opcodes]
                removed[old_index], added[new_index] = (
                    DiffLine("removed", old_segments),
                    DiffLine("added", new_segments),
                )
    yield from removed + added


def _match_words(old_words: list[str], new_words: list[str]) -> SequenceMatcher[str]:
    return SequenceMatcher(None, [word.rstrip() for word in old_words], [word.rstrip() for word in new_words])
