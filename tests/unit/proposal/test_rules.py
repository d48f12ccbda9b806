"""Parsing and application of edits."""

import random

import pytest

from dspy_l2i.candidate import Rule
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError
from dspy_l2i.proposal.rules import Change, apply_edit, parse_edit, split_rules

RULES = [Rule("Keep the case."), Rule("Drop the units."), Rule("Round down.")]


def edit_rules(text, is_complete=True):
    return [rule.text for rule in apply_edit(RULES, parse_edit(Reply(text, is_complete), RULES))]


@pytest.mark.parametrize(
    ("text", "added"),
    [
        ("Use commas.\nUse dots.", ["Use commas.", "Use dots."]),
        (
            "Here are the rules:\n\n1. Use commas.\n2) Use dots.\n\nLet me know if it helps!",
            ["Use commas.", "Use dots."],
        ),
        ("```text\n- ADD: Use commas.\n```", ["Use commas."]),
        ("<think>REMOVE 1</think>\nUse commas.", ["Use commas."]),
        (
            "- **refund**: money back\n- **login:** access\n- `a_b`: other",
            ["refund: money back", "login: access", "a_b: other"],
        ),
        (
            "For dates:\n- Use ISO.\n- Omit times.\n\nUse dots.",
            ["For dates: Use ISO.", "For dates: Omit times.", "Use dots."],
        ),
        ("## refund\n\nMoney back.\n## login\nAccess.", ["refund: Money back.", "login: Access."]),
        (
            "Remove 2 digits.\nADD-ON: extras.\nReplace 2 spaces with a tab.",
            ["Remove 2 digits.", "ADD-ON: extras.", "Replace 2 spaces with a tab."],
        ),
        ("The model ignores a keyword.\n\n**ADD** Use commas.\nThis fixes both failures.", ["Use commas."]),
        ("sorry: apologies.\n### Billing intents\nrefund: money back", ["sorry: apologies.", "refund: money back"]),
        ('```json\n{"refund": "money back"}\n```', ["refund: money back"]),
        ('{"edits": ["ADD: Use commas."]}', ["Use commas."]),
        ("| refund | money back |\n|---|---|", ["refund: money back"]),
        ("No changes needed.\nThe label looks wrong.", []),
        ("REPLACE 9: Use commas.\nREMOVE 9", ["Use commas."]),
        ("keep the case\nUse commas.\nUSE COMMAS", ["Use commas."]),
    ],
)
def test_plain_lines_are_added_without_markup_or_duplicates(text, added):
    assert edit_rules(text) == [rule.text for rule in RULES] + added


@pytest.mark.parametrize(
    "command",
    [
        "REPLACE 2: Keep units.",
        "REPLACE [2] with: Keep units.",
        "**REPLACE 2:** Keep units.",
        "Replace rule #2: Keep units.",
        "`REPLACE 2: Keep units.`",
    ],
)
def test_commands_refer_to_the_original_numbers(command):
    assert edit_rules(f"REMOVE 1\n{command}\nADD: Use dots.") == ["Keep units.", "Round down.", "Use dots."]


@pytest.mark.parametrize("text", ["REMOVE 1, 2\nADD: Merged.", "Remove: 1\nREMOVE 2 - duplicate\nAdd: Merged."])
def test_remove_takes_lists_and_comments(text):
    assert edit_rules(text) == ["Round down.", "Merged."]


def test_replacing_several_rules_merges_them():
    assert edit_rules("REPLACE 1 and 3: Merged.") == ["Merged.", "Drop the units."]


def test_repeated_and_blank_lines_survive_an_edit_of_another_line():
    rules = split_rules("Queue: refund\n\nQueue: refund\n}\n}", "user")
    edited = apply_edit(rules, parse_edit(Reply("REPLACE 3: Queue: login"), rules))
    assert [rule.text for rule in edited] == ["Queue: refund", "", "Queue: login", "}", "}"]


def test_last_line_of_a_truncated_reply_is_dropped():
    assert edit_rules("Use commas.\nNever use", is_complete=False)[3:] == ["Use commas."]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(""),
        Reply("Never use", False),
        Reply("I'm sorry, no.\nUse dots."),
        Reply("Rules:"),
        Reply("---"),
    ],
)
def test_reply_without_a_rule_is_unusable(reply):
    with pytest.raises(UnusableReplyError):
        parse_edit(reply, RULES)


def test_edit_of_a_rule_that_another_edit_changed_does_not_apply():
    assert apply_edit(RULES[1:], [Change(RULES[0], Rule("Lower the case."))]) is None


@pytest.mark.parametrize("seed", range(3))
def test_random_replies_give_distinct_single_line_rules_or_are_unusable(seed):
    pieces = [
        "ADD",
        "REPLACE",
        "REMOVE",
        ":",
        " ",
        " ",
        "\n",
        "\r\n",
        "1",
        "2",
        "9" * 30,
        "- ",
        "#",
        "**",
        "```",
        "[",
        "]",
        "word",
        "语",
    ]
    rng = random.Random(seed)
    for _ in range(500):
        try:
            texts = edit_rules("".join(rng.choices(pieces, k=rng.randint(0, 20))), rng.random() < 0.8)
        except UnusableReplyError:
            continue
        assert len(set(texts)) == len(texts)
        assert all(text.strip() and "\n" not in text for text in texts)


@pytest.mark.parametrize("seed", range(3))
def test_formatted_edit_parses_to_itself(seed):
    rng = random.Random(seed)
    for _ in range(100):
        texts = [" ".join(rng.choices(["use", "3", "a:b", "(x)", "dots", "语"], k=4)) + "." for _ in range(2)]
        lines = {f"ADD: {texts[0]}": Change(None, Rule(texts[0]))}
        replaced, removed = rng.sample(range(3), 2)
        lines[f"REPLACE {replaced + 1}: {texts[1]}"] = Change(RULES[replaced], Rule(texts[1]))
        lines[f"REMOVE {removed + 1}"] = Change(RULES[removed], None)
        order = rng.sample(list(lines), 3)
        assert parse_edit(Reply("\n".join(order)), RULES) == [lines[line] for line in order]
