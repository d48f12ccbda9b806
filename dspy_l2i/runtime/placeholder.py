"""The reply to an aborted call whose thread might not handle an exception."""

from contextlib import suppress
from typing import Any

import dspy
import pydantic

from dspy_l2i.dspy_compat import get_caller_modules
from dspy_l2i.program.rendering import get_choices


def create_placeholder_reply() -> str:
    """Return a reply that the calling predictor can parse, as far as its output types allow."""
    caller = [None, *get_caller_modules()][-1]
    if not isinstance(caller, dspy.Predict):
        return "0"
    outputs = {name: _create_value(field.annotation) for name, field in caller.signature.output_fields.items()}
    return str((dspy.settings.adapter or dspy.XMLAdapter()).format_assistant_message_content(caller.signature, outputs))


def _create_value(annotation: Any) -> Any:
    values: list[Any] = [*get_choices(annotation)[:1], "0", [], {}, None]
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        required = {name: field for name, field in annotation.model_fields.items() if field.is_required()}
        values.insert(0, {name: _create_value(field.annotation) for name, field in required.items()})
    for value in values:
        with suppress(pydantic.ValidationError, pydantic.PydanticUserError):
            return pydantic.TypeAdapter(annotation).validate_python(value)
    return "0"
