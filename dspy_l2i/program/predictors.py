"""Selection of a program's predictors, and inspection of their signatures."""

from collections.abc import Collection, Mapping
from typing import Any

import dspy

from dspy_l2i.errors import SetupError

_AGENT_FIELDS = ("history", "tools", "turn_budget", "next_thought", "tool_calls")  # added by dspy.ReAct


def select_predictor_names(program: Any, prefixes: Collection[str] | None = None) -> list[str]:
    """Return the names of the predictors to tune. A sub-module's name in `prefixes` selects all its predictors."""
    if not isinstance(program, dspy.Module):
        hint = " Pass an instance, not the class." if isinstance(program, type) else ""
        raise SetupError(f"The program must be a dspy.Module, not {type(program).__name__}.{hint}")
    names = [name for name, _ in program.named_predictors()]
    if not names:
        raise SetupError("The program has no predictor to tune. Sub-modules with `_compiled = True` are frozen.")
    if prefixes is None:
        return names
    if not prefixes or not all(any(has_prefix(name, prefix) for name in names) for prefix in prefixes):
        raise SetupError(f"predictors={list(prefixes)} must name some of this program's tunable predictors: {names}.")
    return [name for name in names if any(has_prefix(name, prefix) for prefix in prefixes)]


def get_predictor(program: dspy.Module, name: str) -> dspy.Predict:
    return dict(program.named_predictors())[name]


def has_prefix(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def has_single_predictor(program: dspy.Module) -> bool:
    """Return whether `program` has exactly one predictor, counting frozen ones."""
    return len(list(program.named_sub_modules(dspy.Predict))) == 1


def is_agent(signature: type[dspy.Signature]) -> bool:
    return all(name in signature.fields for name in _AGENT_FIELDS)


def is_reasoning(name: str, annotation: Any) -> bool:
    """Return whether an output field is a chain of thought, which `ChainOfThought` may declare as `str`."""
    return annotation is dspy.Reasoning or (name == "reasoning" and annotation is str)


def get_task_signature(program: dspy.Module, name: str) -> type[dspy.Signature]:
    """Return a predictor's signature without reasoning or protocol fields. An agent's is that of its `dspy.ReAct`."""
    predictor = get_predictor(program, name)
    agents = (agent for _, agent in program.named_sub_modules(dspy.ReAct) if agent.react is predictor)
    signature: type[dspy.Signature] = next(agents, predictor).signature
    outputs = signature.output_fields
    reasoning = [key for key, field in outputs.items() if is_reasoning(key, field.annotation) and len(outputs) > 1]
    for field_name in _AGENT_FIELDS if is_agent(signature) else reasoning:
        signature = signature.delete(field_name)
    return signature


def extract_task_inputs(signature: type[dspy.Signature], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's inputs among a call's `kwargs`. After an agent's first turn, they are in its history."""
    excluded = _AGENT_FIELDS if is_agent(signature) else ()
    turns = kwargs["history"].messages if excluded and kwargs.get("history") else []
    for source in (kwargs, *reversed(turns)):
        if inputs := {name: source[name] for name in signature.input_fields if name in source and name not in excluded}:
            return inputs
    return {}
