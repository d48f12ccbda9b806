"""A saved instruction as a list of lines, which a diff shows one by one.

DSPy loads an instruction only from one JSON string, so the lines are a copy of that string. A hash of the saved text
shows which of the two was edited since.
"""

import logging
from typing import Any

from dspy_l2i.errors import LoadError
from dspy_l2i.program.rendering import compute_hash

logger = logging.getLogger(__name__)
_COMMENT = "instruction_lines is a copy for review. Make edits in instructions, as DSPy's own load reads only that."


def add_instruction_lines(signature_state: dict[str, Any]) -> dict[str, Any]:
    """Return `signature_state` with a leading copy of its instruction, if that has several lines."""
    instruction = signature_state["instructions"]
    if "\n" not in instruction:
        return signature_state
    lines = instruction.split("\n")
    copy = {"comment": _COMMENT, "instruction_lines": lines, "instruction_hash": compute_hash(instruction)}
    return copy | signature_state


def select_edited_instruction(instruction: str, lines: list[str] | None, saved_hash: str | None) -> str:
    """Return whichever of `instruction` and its copy `lines` was edited after the save that wrote `saved_hash`."""
    if lines is None or (copy := "\n".join(lines)) == instruction or compute_hash(copy) == saved_hash:
        return instruction
    if compute_hash(instruction) != saved_hash:
        raise LoadError(
            "signature.instructions and signature.instruction_lines have different edits. Make them equal, or delete "
            "instruction_lines."
        )
    logger.warning(
        "Applied an edit of instruction_lines. DSPy's own load ignores that key, so save the program again before you "
        "open it without dspy_l2i."
    )
    return copy
