"""Removal of spans from an instruction, each with the smallest unit of text that leaves the rest readable."""

import re
from collections.abc import Iterable
from itertools import pairwise

from dspy_l2i.proposal.tokenization import Span

# Spans are overwritten with these noncharacters, which keeps all offsets valid.
_MARK, _SECRET = "\ufdd0", "\ufdd1"
_QUOTED = r"""(?:"[^"\n]{1,300}"|“[^”\n]{1,300}”|`[^`\n]{1,300}`|「[^」\n]{1,300}」|(?<!\w)'[^\n]{1,300}?'(?!\w))"""
_VALUE = f"(?<!{_MARK}){_MARK}++"
_SEPARATOR = r"(?:,? (?:or|and) |, |、)"
_SHORT_ITEM = r"\w{1,30}(?: \w{1,30})?"
_INTRODUCER = (
    r"(?:\b(?:such as|e\.g\.|for example|for instance|z\. ?B\.|например)"
    r"|(?<!look )(?<!looks )(?<!sounds )(?<!would )(?<!is )\blike|例如|比如|例えば)[,:]? ?"
)
_EXAMPLE_DATE = re.compile(rf"(?:{_INTRODUCER}|\b(?:as in|format:?) )[\"'`]?({_MARK}{{10}})(?!{_MARK})", re.IGNORECASE)
_SENTENCE_END = r"(?<=[.!?])(?<!^\d\.)(?<!^\d\d\.)(?<!e\.g\.)(?<!i\.e\.)(?<!vs\.)(?<!\b[A-Zz]\.)(?<!\b[DM]r\.)(?=\s)"
_SENTENCE_BOUNDARY = re.compile(rf"{_SENTENCE_END}|(?<=[。\uff01\uff1f।])|(?=\n)|(?<=[ก-๎])(?= [ก-๎])", re.MULTILINE)
# In ascending order of size. A match is removed if it contains a mark.
_UNITS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<=[\"”`」'])(?:{_SEPARATOR}{_VALUE})+(?=[^\w\s]|$|\n| (?:or|and) )",  # list items after a quoted item
        rf"(?<!, )(?<!or )(?<!and )(?<!、)(?:{_VALUE}{_SEPARATOR})+(?=[\"“`「'])",  # list items before a quoted item
        rf", {_VALUE}(?=,? (?:or|and) (?!{_MARK})|, {_SHORT_ITEM},? (?:or|and) )",  # unquoted item inside a list
        rf"{_VALUE}, (?={_SHORT_ITEM},? (?:or|and) )",  # first unquoted item of a list
        r" ?[(\uff08](?:[^()\uff08\uff09]|\([^()]*+\))*+[)\uff09]",  # parenthesis
        rf"[,\uff0c] ?{_INTRODUCER}{_VALUE}(?:{_SEPARATOR}{_VALUE})*+[,\uff0c]",  # examples between commas
        rf"[,\uff0c]? ?{_INTRODUCER}{_VALUE}(?:{_SEPARATOR}{_VALUE})*+(?! (?:or|and) )",  # examples
        rf"[,\uff0c] ?{_INTRODUCER}[^,;.。\n]{{1,300}}+(?=[;。\n]|\.(?!\S)|$)",  # final clause of examples
        r"[;\uff1b](?:[^;\uff1b.!?。\n]|\.(?=\S))++",  # clause after a semicolon
    )
]


def remove_spans(text: str, spans: Iterable[Span], secret_spans: Iterable[Span]) -> tuple[str, list[str]]:
    """Return `text` without the units that contain a span, and those units with `secret_spans` masked."""
    secret_spans = list(secret_spans)
    marked, text = _overwrite(text, [*spans, *secret_spans], _MARK), _overwrite(text, secret_spans, _SECRET)
    removed = []
    for start, end in (match.span(1) for match in _EXAMPLE_DATE.finditer(marked)):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text[start:end]):  # the date illustrates a format
            removed.append(text[start:end])
            marked, text = (f"{each[:start]}YYYY-MM-DD{each[end:]}" for each in (marked, text))
    marked = re.sub(_QUOTED, lambda match: _MARK * len(match[0]) if _MARK in match[0] else match[0], marked)
    for unit in [*_UNITS, None]:
        selected = (
            [each.span() for each in unit.finditer(marked) if _MARK in each[0]] if unit else _select_sentences(marked)
        )
        removed += [re.sub(f"{_SECRET}+", "[redacted]", text[start:end]).strip(" ,\n") for start, end in selected]
        marked, text = _delete(marked, selected), _delete(text, selected)
    return text.strip(), removed


def _select_sentences(text: str) -> list[Span]:
    """Return the spans of the runs of marked sentences. A line keeps its line break if a sentence of it remains."""
    spans: list[Span] = []
    for start, end in pairwise([0, *(match.start() for match in _SENTENCE_BOUNDARY.finditer(text)), len(text)]):
        if _MARK in text[start:end]:
            is_adjacent = bool(spans) and spans[-1][1] == start and text[start] != "\n"
            spans.append((spans.pop()[0] if is_adjacent else start, end))
    return [
        (start + 1, end + (text[end] == " "))
        if text[start] == "\n" and text[end : end + 2].strip(" ")[:1] not in ("", "\n")
        else (start, end)
        for start, end in spans
    ]


def _overwrite(text: str, spans: Iterable[Span], filler: str) -> str:
    characters = list(text)
    for start, end in spans:
        characters[start:end] = filler * (end - start)
    return "".join(characters)


def _delete(text: str, spans: list[Span]) -> str:
    """Return `text` without `spans`, which are ordered and disjoint."""
    starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
