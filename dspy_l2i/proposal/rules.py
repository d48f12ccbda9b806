"""Edits of a list of rules: their form in a writer's reply, and their application."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dspy_l2i.candidate import Rule
from dspy_l2i.program.rendering import iterate_leaves, normalize
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError, strip_reasoning, unwrap_reply

_MARKUP_LINE = re.compile(r"```\w*|</?\w+>|[-=*_|: ]{3,}")
_NO_CHANGE = re.compile(r"no (?:changes?|edits?)(?: (?:are |is )?(?:needed|required))?[.!]?", re.IGNORECASE)
_BULLET = re.compile(r"\A(?:[-*•]|\d{1,3}[.)]|\[\d{1,3}\])\s+")
_HEADING = re.compile(r"#+ (.*?):?|(.*):")
_LIST_TITLE = re.compile(r"\b(?:rules?|edits?|definitions?|conventions?|labels|following)\b", re.IGNORECASE)
_NAMED_LINE = re.compile(r"[\w.=-]+: ")
_NUMBERS = r"(?:(?i:rules?|numbers?) )?[#\[]?\d{1,4}\]?(?:(?:, ?| and | ?& ?)[#\[]?\d{1,4}\]?)*"
# Without capitals a command needs its exact punctuation, because "Remove 3 digits." is a rule.
_COMMANDS = [
    re.compile(pattern)
    for pattern in (
        r"(?:ADD |(?i:add): ?)(?P<numbers>)\s*(?P<text>.+)",
        rf"(?i:remove):? (?P<numbers>{_NUMBERS})(?P<text>)(?:\.|\s*[:(-] ?\D.*)?",
        rf"(?i:replace) (?P<numbers>{_NUMBERS})(?: (?i:with))?\s*:\s*(?P<text>.+)",
        rf"REPLACE (?P<numbers>{_NUMBERS}) (?:(?i:with) |- )?(?P<text>.+)",
    )
]
_DECORATED_PREFIX = re.compile(r"\A(\*\*|`)([^*`]+)\1")
_TABLE_ROW = re.compile(r"\A\| *([^|]+?) *\| *(.+?) *\|\Z")


@dataclass(frozen=True)
class Change:
    """Without `old` it adds a rule, and without `new` it removes one."""

    old: Rule | None
    new: Rule | None


type Edit = Sequence[Change]


def split_rules(instruction: str, origin: str) -> list[Rule]:
    """Blank lines are included, so that the lines that no edit changes keep their layout."""
    return [Rule(line, origin) for line in instruction.split("\n")] if instruction else []


def parse_edit(reply: Reply, rules: Sequence[Rule] = ()) -> list[Change]:
    """Parse `ADD: text`, `REPLACE number: text` and `REMOVE number`, where `rules` count from 1.

    Beside such commands, other lines are comments. Without any, each line is added. Of a reply that reached the token
    limit, the complete lines are used.
    """
    if not reply.is_complete and "\n" in reply.text.strip():
        reply = replace(reply, text=reply.text.rpartition("\n")[0], is_complete=True)
    lines = list(_split_lines(_flatten_json(unwrap_reply(strip_reasoning(reply)))))
    commands = list(filter(None, map(_match_command, lines)))
    if not commands and any(map(_NO_CHANGE.fullmatch, lines)):
        return []
    changes = [] if commands else [Change(None, Rule(line)) for line in lines]
    for command in commands:
        numbers = map(int, re.findall(r"\d+", command["numbers"]))
        old_rules = [rules[number - 1] for number in numbers if 0 < number <= len(rules)]
        if command["text"]:
            changes.append(Change(old_rules.pop(0) if old_rules else None, Rule(command["text"])))
        changes += [Change(rule, None) for rule in old_rules]
    if not changes:
        raise UnusableReplyError("empty")
    return changes


def _match_command(line: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(line) for pattern in _COMMANDS)), None)


def _flatten_json(text: str) -> str:
    """Return the strings of a JSON reply as lines, those of an object with their keys. Other text is unchanged."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(data, dict) and all(isinstance(value, str) for value in data.values()):
        return "\n".join(f"{key}: {value}" for key, value in data.items())
    return "\n".join(str(value) for _, value in iterate_leaves(data))


def _split_lines(text: str) -> Iterable[str]:
    """Yield the lines without list markup. A heading such as "For refunds:" is joined to each line of its section."""
    heading, has_items = "", False
    for raw_line in text.splitlines():
        line = _BULLET.sub("", raw_line.strip())
        if not line or _MARKUP_LINE.fullmatch(line):
            heading = "" if has_items else heading
            continue
        line = _DECORATED_PREFIX.sub(r"\2", _TABLE_ROW.sub(r"\1: \2", line)).strip()
        if match := _HEADING.fullmatch(line):
            title, has_items = match[1] or match[2] or "", False
            heading = "" if _LIST_TITLE.search(title) or not title else f"{title}: "
        elif line:
            has_items = True
            is_self_contained = _match_command(line) or (_NAMED_LINE.match(line) and not _match_command(heading + line))
            yield line if is_self_contained else heading + line


def apply_edit(rules: Sequence[Rule], edit: Edit) -> list[Rule] | None:
    """Return `rules` after `edit`, or None if a rule that `edit` changes is not among them.

    Rules are matched by identity, because a user's instruction can repeat a line. A duplicate is not added.
    """
    changed_ids = {id(change.old) for change in edit if change.old}
    if not changed_ids <= set(map(id, rules)):
        return None
    known_texts = {normalize(rule.text) for rule in rules if id(rule) not in changed_ids}
    edited: list[Rule] = []
    for rule in [*rules, None]:
        if rule and id(rule) not in changed_ids:
            edited.append(rule)
        for change in edit:
            if change.old is rule and change.new and normalize(change.new.text) not in known_texts:
                known_texts.add(normalize(change.new.text))
                edited.append(change.new)
    return edited
