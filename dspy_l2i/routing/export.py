"""Export of a predictor's prompt as chat messages, for use without DSPy."""

import json
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

import dspy
from dspy import lm15

from dspy_l2i.dspy_compat import convert_to_chat_messages
from dspy_l2i.errors import SetupError
from dspy_l2i.program.copying import create_view
from dspy_l2i.program.predictors import is_agent, select_predictor_names
from dspy_l2i.program.rendering import contains_media
from dspy_l2i.routing.router import InstructionRouter


def export_messages(
    program: dspy.Module,
    inputs: Mapping[str, Any] | None = None,
    *,
    predictor: str | None = None,
    adapter: dspy.Adapter | None = None,
) -> list[dict[str, Any]]:
    """Return the messages that a predictor sends, with its instruction and demos. No LM is called.

    Args:
        program: A predictor, or a program that contains one.
        inputs: The predictor's inputs by name. Without them the result is a template, in which `{{name}}` stands for
            each input. A router needs them, and gives the messages of its first voter if it votes.
        predictor: The predictor's name in `program.named_predictors()`. Required if there are several.
        adapter: The format of the prompt and the reply. Default: the configured one.

    Returns:
        JSON data: a dict with `role` and `content` for each message. A `content` with media is a list of parts.

    Raises:
        SetupError: `predictor` or `inputs` do not match the program, the predictor is an agent, or it has no template.
    """
    selected = _select_predictor(program, predictor)
    if not isinstance(adapter, dspy.Adapter | None):
        raise SetupError(f"adapter must be an instance such as dspy.JSONAdapter(), not {adapter!r}.")
    if is_agent(selected.signature):
        raise SetupError("Cannot export an agent's prompt: it depends on the tools and turns that dspy.ReAct manages.")
    if inputs is None:
        return _render_template(selected, adapter)
    _check_inputs(selected.signature, inputs)
    return _capture_messages(selected, inputs, adapter)


def _select_predictor(program: dspy.Module, name: str | None) -> dspy.Predict:
    names = select_predictor_names(program)
    if name not in names and (name is not None or len(names) > 1):
        raise SetupError(f"predictor={name!r} must be one of this program's predictors: {names}.")
    return dict(program.named_predictors())[name or names[0]]


def _check_inputs(signature: type[dspy.Signature], inputs: Any) -> None:
    fields = signature.input_fields
    if not isinstance(inputs, Mapping | dspy.Example):
        raise SetupError(f"inputs must be a dict of the fields {list(fields)}, not {type(inputs).__name__}.")
    missing = [name for name, field in fields.items() if name not in inputs and field.is_required()]
    unknown = [name for name in inputs if name not in fields]
    if missing or unknown:
        raise SetupError(f"inputs must have the fields {list(fields)}. Missing: {missing}. Unknown: {unknown}.")


def _render_template(predictor: dspy.Predict, adapter: dspy.Adapter | None) -> list[dict[str, Any]]:
    if isinstance(predictor, InstructionRouter):
        raise SetupError(
            "A router's prompt depends on the input, so it has no template. Pass inputs, or export to_plain(program) "
            "for its best single instruction."
        )
    fields = predictor.signature.input_fields
    if media_names := [name for name, field in fields.items() if contains_media(field.annotation)]:
        raise SetupError(f"A text template cannot hold the media inputs {media_names}. Pass inputs.")
    # Random markers go through the adapter, so that text that resembles a placeholder can be told from one.
    markers = {name: uuid4().hex for name, field in fields.items() if field.annotation is not dspy.History}
    text = json.dumps(_capture_messages(predictor, dict.fromkeys(fields, dspy.History(messages=[])) | markers, adapter))
    for name, marker in markers.items():
        placeholder = json.dumps("{{" + name + "}}")[1:-1]
        if placeholder in text:
            raise SetupError(f"The prompt's own text contains the placeholder {{{{{name}}}}}. Pass inputs.")
        text = text.replace(marker, placeholder)
    return json.loads(text)  # type: ignore[no-any-return]


class _RequestCaptured(BaseException):
    """Not an `Exception`, which DSPy would translate or retry."""


class _CapturingEngine:
    def complete(self, request: lm15.Request) -> lm15.Response:
        raise _RequestCaptured(request)


def _capture_messages(
    predictor: dspy.Predict, inputs: Mapping[str, Any], adapter: dspy.Adapter | None
) -> list[dict[str, Any]]:
    """Run `predictor` up to its first request, so that routing, defaults and formatting are those of a real call."""
    lm = dspy.LM("export/messages", engine=_CapturingEngine(), cache=False)
    adapter = adapter or dspy.settings.adapter
    try:
        with dspy.context(lm=lm, adapter=adapter, callbacks=[], send_stream=None, warn_on_type_mismatch=False):
            type(predictor).forward(create_view(predictor, lm=lm, config={}), **inputs)
    except _RequestCaptured as captured:
        return convert_to_chat_messages(captured.args[0])
    raise SetupError(f"Cannot export the prompt: {type(predictor).__name__}.forward sent no request.")
