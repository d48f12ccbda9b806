"""`PlainAdapter`: the papers' Instruction / Input / Output format, for models too small to write XML."""

import re
from dataclasses import replace
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Message, TextPart
from pydantic.fields import FieldInfo

from dspy_l2i.dspy_compat import apply_output_field_defaults, format_field_value, parse_value
from dspy_l2i.program.instructions import remove_heading
from dspy_l2i.program.rendering import describe_fields, get_choices

_PREFIX = re.compile(r"\A\s*(?:<think>.*?</think>)?\s*(?:Output:)?\s*", re.DOTALL)
_NEXT_EXAMPLE = re.compile(r"\n\s*Input:")  # a small model may continue with another example
_FENCE = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


class PlainAdapter(dspy.Adapter):  # type: ignore[misc]
    """A `dspy.Adapter` for the Instruction / Input / Output format.

    A single field is written as its value, and several as `name: value` lines. An unparsable reply raises
    `dspy.AdapterParseError` and is not retried. The constructor takes the arguments of `dspy.Adapter`.
    """

    def format(self, signature: type[dspy.Signature], demos: list[dict[str, Any]], inputs: dict[str, Any]) -> Prompt:
        """The instruction opens the first user turn, as in the papers."""
        prompt = super().format(signature, demos, inputs)
        prefix_text = f"{prompt.system}\n\n"
        if not prompt.messages or prompt.messages[0].role != "user":
            return Prompt(messages=(Message.user(prefix_text), *prompt.messages))
        first, *rest = prompt.messages
        parts = (TextPart(prefix_text + first.parts[0].text), *first.parts[1:])
        return Prompt(messages=(replace(first, parts=parts), *rest))

    def format_system_message(self, signature: type[dspy.Signature]) -> str:
        """The instruction's later paragraphs follow the fields, because a router varies them by input.

        The heading of learned rules is omitted, so that an induced instruction directly follows "Instruction:".
        """
        first_paragraph, _, later_paragraphs = remove_heading(signature.instructions).partition("\n\n")
        lines = [f"Instruction: {first_paragraph}", *describe_fields(signature)]
        if later_paragraphs:
            lines += ["", later_paragraphs]
        if len(signature.output_fields) > 1:
            lines += ["Reply with these lines:", *(f"{name}: ..." for name in signature.output_fields)]
        return "\n".join(lines)

    def format_user_message_content(
        self,
        signature: type[dspy.Signature],
        inputs: dict[str, Any],
        prefix: str = "",
        suffix: str = "",
        main_request: bool = False,
    ) -> str:
        """The cue for several outputs is the first one's name, or a small model answers before it reasons."""
        first, *others = signature.output_fields
        return (
            f"Input: {_format_fields(signature.input_fields, inputs)}"
            + f"\n{first if others else 'Output'}:" * main_request
        )

    def format_assistant_message_content(
        self, signature: type[dspy.Signature], outputs: dict[str, Any], missing_field_message: str | None = None
    ) -> str:
        return "Output: " * (len(signature.output_fields) == 1) + _format_fields(signature.output_fields, outputs)

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        fields = signature.output_fields
        texts = _split_fields(list(fields), _NEXT_EXAMPLE.split(_PREFIX.sub("", completion))[0].strip())
        try:
            values = {name: _parse_field(text, fields[name].annotation) for name, text in texts.items()}
        except ValueError as error:
            raise dspy.AdapterParseError(type(self).__name__, signature, completion, str(error)) from error
        values = apply_output_field_defaults(signature, values)
        if values.keys() != fields.keys():
            raise dspy.AdapterParseError(type(self).__name__, signature, completion, parsed_result=values)
        return dict(values)


def _format_fields(fields: dict[str, FieldInfo], values: dict[str, Any]) -> str:
    texts = {name: format_field_value(field, values[name]) for name, field in fields.items() if name in values}
    return "\n".join(text if len(fields) == 1 else f"{name}: {text}" for name, text in texts.items())


def _split_fields(names: list[str], reply: str) -> dict[str, str]:
    """Return each field's text. The first field may lack its label, and may then be empty."""
    labels = "|".join(re.escape(name).replace("_", "[_ ]") for name in names)
    start = r"\A" if len(names) == 1 else r"^[ \t*#-]*"
    unlabelled, *labelled = re.split(rf"{start}({labels})\**:\**[ \t]*", reply, flags=re.IGNORECASE | re.MULTILINE)
    known = {name.lower(): name for name in names}
    texts: dict[str, str] = {}
    for label, text in zip(labelled[::2], labelled[1::2], strict=True):
        texts.setdefault(known[label.lower().replace(" ", "_")], text.strip())
    if unlabelled.strip() or len(texts) == len(names) - 1 > 0:
        texts.setdefault(names[0], unlabelled.strip())
    return texts


def _parse_field(text: str, annotation: Any) -> Any:
    """Parse strictly, then accept a reply that names exactly one choice or one number."""
    if annotation is not str and (fenced := _FENCE.search(text)):
        text = fenced[1].strip()
    try:
        return parse_value(text, annotation)
    except ValueError:
        if annotation in (int, float):
            found: list[Any] = [number.replace(",", "") for number in _NUMBER.findall(text)]
        else:
            options = (True, False) if annotation is bool else get_choices(annotation)
            found = [option for option in options if _mentions_option(text, option)]
        if len(found) != 1:
            raise
        return parse_value(found[0], annotation)


def _mentions_option(text: str, option: Any) -> bool:
    words = re.split(r"[\s_]+", str(option))
    pattern = r"[\s_]+".join(map(re.escape, words))
    return bool(re.search(rf"(?<!\w)(?<!not ){pattern}(?!\w)", text, re.IGNORECASE))
