"""Composition of a predictor's instruction with learned guidance."""

import re

LEARNED_HEADING = "Rules learned from examples:"  # saved programs contain it, so it must not change
_LEARNED_HEADING_LINE = re.compile(rf"^[ \t]*{LEARNED_HEADING}[ \t]*(?:\r?\n|\Z)", re.MULTILINE)
_GENERATED = re.compile(r"Given the fields (?:`\w+`(?:, )?)*, produce the fields (?:`\w+`(?:, )?)*\.")
_TOOL_PROTOCOL = re.compile(r"^You are an Agent\. Use the supplied tools ", re.MULTILINE)  # appended by dspy.ReAct


def split_instruction(instruction: str) -> tuple[str, str]:
    """Return the text that the user wrote, and an agent's tool protocol. Either may be empty."""
    end = match.start() if (match := _TOOL_PROTOCOL.search(instruction)) else len(instruction)
    task = instruction[:end].strip()
    return "" if _GENERATED.fullmatch(task) else task, instruction[end:]


def compose_instruction(instruction: str, guidance: str, *, rewrite: bool = False) -> str:
    """Add `guidance` to `instruction`. It replaces DSPy's generated sentence and, if `rewrite`, the user's text."""
    if not guidance:
        return instruction
    user_text, protocol = split_instruction(instruction)
    task = f"{user_text}\n\n{guidance}" if user_text and not rewrite else guidance
    return f"{task}\n{protocol}" if protocol else task


def compose_marked_instruction(instruction: str, guidance: str, *, rewrite: bool = False) -> str:
    """Add `guidance` under the heading by which a later compile tells it from the user's text.

    A rewrite of the user's text contains lines of the user's, so it gets no heading. An existing one is reused.
    """
    if not guidance or (rewrite and split_instruction(instruction)[0]) or _LEARNED_HEADING_LINE.search(instruction):
        return compose_instruction(instruction, guidance, rewrite=rewrite)
    return compose_instruction(instruction, f"{LEARNED_HEADING}\n{guidance}")


def remove_heading(instruction: str) -> str:
    return _LEARNED_HEADING_LINE.sub("", instruction)


def split_learned(instruction: str) -> tuple[str, str]:
    """Return `instruction` without its learned guidance, and that guidance. Either may be empty."""
    task, protocol = split_instruction(instruction)
    user_text, *sections = _LEARNED_HEADING_LINE.split(task)
    if not (guidance := "".join(sections).strip()):
        return instruction, ""
    return "\n".join(filter(None, [user_text.strip(), protocol])), guidance
