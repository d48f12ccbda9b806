"""Parsing of a writer's reply into an instruction."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.proposal.parsing import Reply, UnusableReplyError, parse_instruction
from tests.support.replies import UNUSABLE_REPLIES

INSTRUCTION = 'Reply with the "plural" of the word.'
WRAPPERS = ["{}", "```\n{}\n```", "```text\n{}\n```", "“{}”", '"{}"', "Instruction: {}", "**Instruction:** {}"]
PREFACES = [
    "",
    "Sure! Here is the instruction:\n\n",
    "<think>Hm.</think>\n",
    "Here's one that fits: ",
    "Based on the examples, here is one: ",
]


@given(
    st.sampled_from(PREFACES),
    st.sampled_from(WRAPPERS),
    st.sampled_from(["", "\n\nLet me know if that helps!", "\n\n---\n\n**Why this works:** a\n\nb"]),
)
def test_fenced_quoted_and_prefaced_replies_parse_to_the_same_instruction(preface, wrapper, suffix):
    assert parse_instruction(Reply(preface + wrapper.format(INSTRUCTION) + suffix)) == INSTRUCTION


@pytest.mark.parametrize(
    "text",
    [
        "Classify the ticket.\n\nRules:\n"
        + "".join(f"{n}. If it is of kind {n}, answer label_{n}.\n" for n in range(30))
        + "Be brief.",
        'Answer in this form:\n```json\n{"city": "..."}\n```',
        '"Yes" or "no" is the whole answer; never write "maybe"',
        "将每个单词翻译成法语并输出。",
        "Pad the number with zeros, as in 0000001.",
        "Name the queue.\n\nThis instruction applies to all languages.\n\n## Rules\nBe brief.",
        "Mask the card as XXXXXXXXXXXX1234, and leave ______ for what is unknown.",
        "First think inside <think></think> tags, then give only the number.",
        "Follow the text between <instructions> and </instructions> tags.",
    ],
)
def test_valid_instruction_is_returned_unchanged(text):
    assert parse_instruction(Reply(text)) == text


@pytest.mark.parametrize(("reply", "reason"), UNUSABLE_REPLIES)
def test_unusable_reply_raises_with_its_reason(reply, reason):
    with pytest.raises(UnusableReplyError, match=reason):
        parse_instruction(reply)
