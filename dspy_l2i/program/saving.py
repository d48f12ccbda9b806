"""Instance hooks that make `program.save` atomic and free of credentials, without changing the program's class."""

import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dspy

from dspy_l2i.atomic import stage_directory, stage_file
from dspy_l2i.errors import SetupError
from dspy_l2i.program.copying import InstanceHook, create_view, exclude_hooks
from dspy_l2i.program.pickling import PROMPT_KEYS, ROUTER_STATE_KEY, SanitizedPickle
from dspy_l2i.program.state import annotate_signatures, dump_state


def install_safe_saving(program: dspy.Module) -> dspy.Module:
    """Install the hooks on every module of `program`, in place. Copies inherit them, and pickles omit them."""
    for _, module in program.named_sub_modules(dspy.Module):
        _install_hooks(module)
    return program


def check_saveable(program: dspy.Module) -> None:
    """Check that the state of a program can be saved as JSON. No file is written and no LM is called.

    Args:
        program: Any DSPy program. It is not modified.

    Raises:
        SetupError: A `dump_state` method fails, or a parameter has the name that DSPy reserves for metadata.
    """
    if "metadata" in dict(program.named_parameters()):
        raise SetupError("Cannot save the program: DSPy overwrites the state of the attribute 'metadata'. Rename it.")
    for name, owner in [*program.named_parameters(), (type(program).__name__, program)]:
        try:
            json.dumps(dump_state(owner, warn=False))
        except Exception as error:
            raise SetupError(f"Cannot save the program: dump_state of {name!r} raised {error!r}.") from error


def _install_hooks(module: dspy.Module) -> dspy.Module:
    hooks: dict[str, Callable[..., Any]] = {"dump_state": dump_state, "deepcopy": _deepcopy, "__reduce_ex__": _reduce}
    if type(module).save is dspy.Module.save or list(inspect.signature(type(module).save).parameters)[1:2] == ["path"]:
        hooks["save"] = _save
    user_attributes = exclude_hooks(vars(module))
    vars(module).update(
        {name: InstanceHook(hook, module) for name, hook in hooks.items() if name not in user_attributes}
    )
    return module


def _save(module: dspy.Module, path: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
    """Run the `save` method of the module's class on a sanitizing view, with a staging path."""

    def dump_sanitized_state(json_mode: bool = True) -> Any:
        state = module.dump_state(json_mode=json_mode)
        annotate_signatures(module, state)
        if json_mode:
            return state
        prompt_keys = (*PROMPT_KEYS, ROUTER_STATE_KEY) if isinstance(module, dspy.Predict) else ()
        return {name: value if name in prompt_keys else SanitizedPickle(value) for name, value in state.items()}

    view = create_view(
        module, dump_state=dump_sanitized_state, __reduce_ex__=lambda _: SanitizedPickle(module).__reduce__()
    )
    is_directory = options.get("save_program", args[0] if args else False) is True or Path(path).is_dir()
    with (stage_directory if is_directory else stage_file)(Path(path)) as staged_path:
        return type(module).save(view, str(staged_path) if isinstance(path, str) else staged_path, *args, **options)


def _deepcopy(module: dspy.Module) -> dspy.Module:
    """Rebind the hooks. If an attribute cannot be copied, DSPy's fallback leaves them bound to `module`."""
    return _install_hooks(type(module).deepcopy(module))


def _reduce(module: dspy.Module, protocol: int) -> tuple[Any, ...]:
    """Omit the hooks from the state that `copy` and `pickle` use."""
    module_class: Any = type(module)
    constructor, arguments, *rest = module_class.__reduce_ex__(module, protocol)
    if rest and isinstance(rest[0], dict):
        rest[0] = exclude_hooks(rest[0])
    return (_HookingConstructor(constructor), arguments, *rest)


class _HookingConstructor:
    """Creates a copy with hooks of its own. It pickles as the plain constructor, which needs only DSPy."""

    def __init__(self, constructor: Callable[..., dspy.Module]) -> None:
        self._constructor = constructor

    def __call__(self, *arguments: Any) -> dspy.Module:
        return _install_hooks(self._constructor(*arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._constructor,)
