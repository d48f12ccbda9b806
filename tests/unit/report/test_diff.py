"""The difference between two instructions."""

from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.report.diff import compute_diff

instructions = st.lists(st.sampled_from(["a", "b", "rule", "語", " ", " ", "\t", "\r", "\n", "\n"])).map("".join)


def list_changed_words(before, after):
    return [
        (line.status, text.strip())
        for line in compute_diff(before, after)
        for text, is_changed in line.segments
        if is_changed and text
    ]


@given(instructions, instructions)
def test_diff_reproduces_both_instructions(before, after):
    diff = compute_diff(before, after)
    assert "\n".join(line.text for line in diff if line.status != "added") == before
    assert "\n".join(line.text for line in diff if line.status != "removed") == after


@given(instructions)
def test_equal_instructions_have_only_kept_lines(text):
    assert {line.status for line in compute_diff(text, text)} <= {"kept"}


def test_edited_line_is_compared_with_the_most_similar_new_line():
    changes = list_changed_words("Send refunds to billing", "Something else entirely\nSend refunds to billing first")
    assert changes == [("added", "first")]


def test_unrelated_lines_have_no_changed_words():
    assert list_changed_words("Send refunds to billing.", "Write dates in the order of ISO.") == []


def test_very_long_lines_are_not_compared_by_word():
    text = " ".join(f"word{index % 150}" for index in range(50_000))
    assert list_changed_words(text, f"{text} more") == []
    assert [line.status for line in compute_diff(text, f"{text} more")] == ["removed", "added"]
