"""Redaction of the texts that can hold more than the user's examples: writer prompts, replies and feedback."""

import re
from collections.abc import Callable, Collection, Sequence

from dspy_l2i.proposal.tokenization import LETTER
from dspy_l2i.proposal.value_patterns import find_assigned_secrets, find_confidential_values

PLACEHOLDER = "[redacted]"


def redact_texts(texts: Sequence[str], hide_credentials: Callable[[str], str]) -> list[str]:
    """Return `texts` without credentials, secrets and contact details.

    A value that one text introduces as a secret is redacted in all of them. One that has only letters may be an
    ordinary word, as in "my PIN is useless", so it is redacted only in the line that introduces it.
    """
    texts = [_redact_confidential_values(hide_credentials(text)) for text in texts]
    lines_by_text = [[(line, _find_secrets(line)) for line in text.split("\n")] for text in texts]
    secrets = {value for lines in lines_by_text for _, values in lines for value in values if not value.isalpha()}
    return [
        _redact_values("\n".join(_redact_values(line, values) for line, values in lines), secrets)
        for lines in lines_by_text
    ]


def _find_secrets(line: str) -> set[str]:
    return {value for value in find_assigned_secrets(line) if not value.startswith((PLACEHOLDER, "[hidden]"))}


def _redact_confidential_values(text: str) -> str:
    parts, position = [], 0
    for start, end in sorted(find_confidential_values(text)):
        if start >= position:  # otherwise the span overlaps the previous one
            parts += [text[position:start], PLACEHOLDER]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _redact_values(text: str, values: Collection[str]) -> str:
    if not values:
        return text
    alternatives = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(f"(?<!{LETTER})(?:{alternatives})(?!{LETTER})", PLACEHOLDER, text, flags=re.IGNORECASE)
