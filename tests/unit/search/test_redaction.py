"""The redaction of writer prompts, replies and feedback."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.search.redaction import redact_texts

SECRETS = ["sk-proj-Ab3dEf6hIj9kLm2nOp5q", "z.blatt@example.org", "4111 1111 1111 1111", "https://example.org/a?b=c"]
prose = st.lists(st.sampled_from(["Send", "the", "refund", "to", "12", "日本語", "\n", "<b>", "."])).map(" ".join)


@given(prose, st.sampled_from(SECRETS), prose)
def test_only_the_secret_is_replaced(start, secret, end):
    assert redact_texts([f"{start} is {secret} and {end}"], str) == [f"{start} is [redacted] and {end}"]


@given(st.text() | prose)
def test_redaction_keeps_the_lines_of_any_text(text):
    assert redact_texts([text], str)[0].count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["my password is Hunter2!x", "Try hunter2!x."], ["my password is [redacted]", "Try [redacted]."]),
        (["my PIN is useless\nA useless card"], ["my PIN is [redacted]\nA useless card"]),
        (['{"api_key": "abc123def"}'], ['{"api_key": "[redacted]"}']),
        ([f"token: {SECRETS[0]}, then"], ["token: [redacted], then"]),
    ],
)
def test_values_introduced_as_secrets_are_redacted(texts, expected):
    assert redact_texts(texts, str) == expected
