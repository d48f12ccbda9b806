"""Edits of a router's instructions by assignment."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from dspy_l2i.errors import SetupError

_PLACEHOLDER = "\0guidance\0"


class InstructionList(list[str]):
    """The instructions of `router`. Assigning to an item edits the router, and any other mutation raises."""

    def __init__(self, instructions: Iterable[str], router: Any) -> None:
        super().__init__(instructions)
        self._router = router

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = list(self._router.instructions)  # with any edit that was made since this list was created
        changed[index] = value
        self._router.instructions = changed
        super().__setitem__(slice(None), changed)

    def _reject_mutation(self, *args: Any, **options: Any) -> NoReturn:
        raise SetupError(
            "A router's instructions cannot be added, removed or reordered, because each has its own scores. Assign "
            "to an item, or change a copy: list(router.instructions)."
        )

    append = extend = insert = remove = pop = clear = sort = reverse = _reject_mutation
    __delitem__ = __iadd__ = __imul__ = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list, without the router."""
        return list, (list(self),)


def extract_guidance(instruction: str, compose: Callable[[str], str]) -> str:
    """Return the guidance for which `compose` gives `instruction`."""
    if not isinstance(instruction, str):
        raise SetupError(f"A router's instruction must be a str, not {type(instruction).__name__}.")
    if instruction == compose(""):
        return ""
    prefix, _, suffix = compose(_PLACEHOLDER).partition(_PLACEHOLDER)
    if instruction.startswith(f"{compose('')}\n") and not suffix and not instruction.startswith(prefix):
        instruction = prefix + instruction[len(prefix) - 1 :]  # the first rule, appended after a single line break
    middle = instruction.removeprefix(prefix).removesuffix(suffix)
    if compose(middle) != instruction:
        raise SetupError(
            f"The edited instruction must have the form {prefix + '<rules>' + suffix!r}, because the text around the "
            "rules is shared by all routes. To change that text, assign router.signature.with_instructions(...) to "
            "router.signature."
        )
    return middle
