"""Validation of settings against their type annotations."""

from functools import cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dspy_l2i.errors import SetupError
from dspy_l2i.program.rendering import truncate


def validate_fields(settings: Any, error_class: type[SetupError] = SetupError) -> None:
    """Raise `error_class` for the first field of the dataclass `settings` that does not match its annotation.

    A field's `metadata["requirement"]` replaces pydantic's wording. Values are not coerced, because a run directory
    stores a hash of them.
    """
    for name, adapter in _create_adapters(settings.__class__).items():
        value = getattr(settings, name)
        try:
            adapter.validate_python(value.item() if isinstance(value, np.generic) else value, strict=True)
        except ValidationError as error:
            causes = "; or ".join(dict.fromkeys(detail["msg"].removeprefix("Input ") for detail in error.errors()))
            causes = settings.__dataclass_fields__[name].metadata.get("requirement", causes)
            raise error_class(f"Invalid {name}={truncate(repr(value), 200)}: it {causes}.") from None


@cache
def _create_adapters(settings_class: type) -> dict[str, TypeAdapter[Any]]:
    return {name: TypeAdapter(hint) for name, hint in get_type_hints(settings_class, include_extras=True).items()}
