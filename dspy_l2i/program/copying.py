"""Copying of programs. Objects that a compile never modifies are shared with the original."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import dspy


class InstanceHook(partial[Any]):
    """A function that is bound to one module, and stored on it to override a method of its class."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "InstanceHook":
        return InstanceHook(self.func, memo.get(id(self.args[0]), self.args[0]))


def exclude_hooks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not isinstance(value, InstanceHook)}


def create_view(original: Any, **overrides: Any) -> Any:
    """Return an object of the same class that shares the attributes of `original`, except for `overrides`."""
    view = object.__new__(type(original))
    vars(view).update(vars(original) | overrides)
    return view


def copy_as_predict(predictor: dspy.Predict) -> dspy.Predict:
    """Return a copy of class `dspy.Predict`, without the report and methods that optimizers set on an instance."""
    result = dspy.Predict.__new__(dspy.Predict)
    attributes, excluded = exclude_hooks(vars(copy_program(predictor))), ("forward", "dump_state", "l2i_report")
    vars(result).update({name: value for name, value in attributes.items() if name not in excluded})
    return result


def copy_program(program: dspy.Module, replacements: Mapping[str, dspy.Predict] | None = None) -> dspy.Module:
    """Return a copy of `program` in which every reference to a predictor named in `replacements` is replaced."""
    predictors = dict(program.named_predictors())
    return copy_containers(program, [(predictors[name], new) for name, new in (replacements or {}).items()])


def copy_containers(root: Any, replacements: Sequence[tuple[dspy.Module, dspy.Module]] = ()) -> Any:
    """Copy the modules, containers and chat histories under `root`, applying the (old, new) `replacements`.

    Other objects, such as LMs, clients, indexes and images, are shared, because they may be large or hold locks.
    """
    nodes = list(_walk(root, set()))
    memo: dict[int, Any] = {id(node): node for node in nodes if _get_children(node) is None}
    memo |= {id(old): new for old, new in replacements}
    result = copy.deepcopy(root, memo)
    for node in nodes:  # deepcopy drops a module's callbacks
        if isinstance(node, dspy.Module) and id(node) in memo:
            memo[id(node)].callbacks = list(node.callbacks)
    return result


def _get_children(node: Any) -> list[Any] | None:
    """Return the objects that `node` references, or None if `node` is shared instead of copied."""
    if isinstance(node, dspy.Module):
        return [value for name, value in exclude_hooks(vars(node)).items() if name not in ("history", "callbacks")]
    if isinstance(node, dspy.History):
        return [node.messages]
    if isinstance(node, dspy.Tool):
        return [node.func]
    if isinstance(node, MethodType):
        return [node.__self__]
    if isinstance(node, partial):
        return [node.func, node.args, node.keywords]
    if isinstance(node, dict | dspy.Example):
        return [item for pair in node.items() for item in pair]
    return list(node) if isinstance(node, list | tuple | set) else None


def _walk(node: Any, visited_ids: set[int]) -> Iterator[Any]:
    if isinstance(node, str | int | float) or id(node) in visited_ids:
        return
    visited_ids.add(id(node))
    yield node
    for child in _get_children(node) or ():
        yield from _walk(child, visited_ids)
