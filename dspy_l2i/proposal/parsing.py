"""Extraction of the instruction from a writer's reply."""

import re
from dataclasses import dataclass, field

# Some chat templates open the <think> block themselves, so that the reply holds only its closing tag.
_REASONING_BLOCK = re.compile(
    r"\A\s*<think(?:ing)?>.*?</think(?:ing)?>|\A(?:(?!<think).)*</think(?:ing)?>(?=\n|\Z)", re.DOTALL
)
_UNCLOSED_REASONING = re.compile(r"<think(?:ing)?>(?!`| tag|.*</think)", re.DOTALL)  # an instruction may name the tag
_TAGGED = re.compile(r"(?:^|: *)<(instructions?)>(.*?)</\1>", re.DOTALL | re.IGNORECASE | re.MULTILINE)
_PREFACE = re.compile(
    r"\A(?:(?:sure|certainly|of course|okay)[!,.]\s*)?(?:based on (?:the|these) examples[^,:\n]{0,30}, )?"
    r"(?:(?:here(?: is|'s|’s)|the instruction (?:is|was))[^:\n]{0,100}:)?",  # noqa: RUF001
    re.IGNORECASE,
)
_LABEL = re.compile(r"\A[#* ]*(?:(?:new|final|revised|improved|rewritten) )?instruction\**(?::\**|\n)", re.IGNORECASE)
_FENCED = re.compile(r"\A```(?:\w*\n)?(.*)```", re.DOTALL)
_SIGN_OFF = re.compile(
    r"\n\s*(?:---\s+)?\**"
    r"(?:(?:let me know|i hope|hope this|would you like|this instruction)\b[^\n]*\Z|why this works\b.*)",
    re.DOTALL | re.IGNORECASE,
)
_WRAPPED = re.compile(r"""\A(?:"((?:[^"]|(?<=[\s(])"[^"]*")*)"|“([^”]*)”|'([^']*)'|`([^`]*)`|\*\*([^*]*)\*\*)\Z""")
_REFUSAL = re.compile(
    r"\A(?:i(?:'m| am) (?:sorry|unable)|sorry\b(?!:)|i (?:cannot|can't|apologi[sz]e)|as an ai)", re.IGNORECASE
)
MIN_LETTERS = 8
PROVIDER_REFUSAL = "refused by the provider"


@dataclass(frozen=True)
class Reply:
    text: str
    is_complete: bool = True  # False if it reached a token limit
    error: Exception | None = None  # set if the provider refused the request
    fitted_chars: int | None = None  # the prompt's size limit, if it had to be lowered to fit the context
    question: str = field(default="", compare=False)  # the prompt that it answers


class UnusableReplyError(Exception):
    """The message is the reason under which the report counts the reply."""


def strip_reasoning(reply: Reply) -> str:
    if reply.error:
        raise UnusableReplyError(PROVIDER_REFUSAL)
    text = _REASONING_BLOCK.sub("", reply.text)
    if _UNCLOSED_REASONING.search(text):
        raise UnusableReplyError("unclosed thought")
    if not reply.is_complete:
        raise UnusableReplyError("cut off")
    return text.strip()


def parse_instruction(reply: Reply) -> str:
    text = unwrap_reply(strip_reasoning(reply))
    if sum(map(str.isalpha, text)) < MIN_LETTERS:
        raise UnusableReplyError("empty")
    if text.endswith(":"):
        raise UnusableReplyError("cut off")
    if _is_repetitive(text):
        raise UnusableReplyError("repetitive")
    return text


def unwrap_reply(text: str) -> str:
    """Return `text` without a preface, a sign-off or enclosing markup."""
    previous = None
    while text != previous:
        text, previous = _unwrap_text(text), text
    if _REFUSAL.match(text):
        raise UnusableReplyError("refusal")
    return text


def _unwrap_text(text: str) -> str:
    if tagged := _TAGGED.search(text):
        return tagged[2].strip()
    text = _SIGN_OFF.sub("", _LABEL.sub("", _PREFACE.sub("", text).strip())).strip()
    if inner := _FENCED.match(text) or _WRAPPED.match(text):
        return inner[inner.lastindex or 0].strip()
    return text


def _is_repetitive(text: str) -> bool:
    words = text.casefold().split()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    repeats = (len(run[0]) for run in re.finditer(r"([^\W\d_].{0,19}?)\1{5,}", text))  # a short one is a format mask
    return len(set(triples)) < 0.5 * len(triples) or max(repeats, default=0) > min(30, len(text) / 2)
