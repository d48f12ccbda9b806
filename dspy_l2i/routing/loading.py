"""Loading of saved programs, and conversion of routed programs to plain DSPy."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dspy

from dspy_l2i.dspy_compat import UNSAFE_LM_STATE_KEYS
from dspy_l2i.errors import LoadError
from dspy_l2i.program.copying import copy_containers, copy_program
from dspy_l2i.program.predictors import select_predictor_names
from dspy_l2i.program.saving import install_safe_saving
from dspy_l2i.routing.embedding import EmbedderSpec
from dspy_l2i.routing.router import STATE_KEY, InstructionRouter, extract_predictor_state
from dspy_l2i.routing.routes import restore_routes
from dspy_l2i.routing.schema import SavedPredictor, SavedRetriever, parse_state


def load(
    program: dspy.Module,
    path: str | os.PathLike[str],
    *,
    embedder: EmbedderSpec | dict[str, EmbedderSpec] | None = None,
    allow_unsafe_lm_state: bool = False,
) -> dspy.Module:
    """Load the state that `compiled.save("x.json")` wrote, including routers.

    Args:
        program: An instance of the program. It is not modified, and a predictor that has an LM keeps it.
        path: The JSON file.
        embedder: Required if the program was compiled with your own embedding function, or if the model has moved.
            A dict gives one for each predictor name.
        allow_unsafe_lm_state: Whether to restore a saved `api_base`, `LocalLM` or custom engine.

    Returns:
        A copy of `program` with the saved state.

    Raises:
        LoadError: The file is damaged or belongs to another program, the fields of a signature or their types have
            changed, the embedder is missing or has changed, or a saved LM needs `allow_unsafe_lm_state`.
        OSError: `path` does not exist or cannot be read.
    """
    names = select_predictor_names(program)
    restored = _replace_routers(program, program.predictors(), guided=False)
    saved = _read_state(path, restored, names)
    # `copy_containers` shares a parameter that is not a module, so it is copied before its state is set.
    others = [(each, copy.copy(each)) for each in restored.parameters() if not isinstance(each, dspy.Module)]
    restored = copy_containers(restored, others)
    parameters = dict(restored.named_parameters())
    for name, parameter in parameters.items():
        with _translate_errors(name, path):
            _restore_parameter(parameter, saved[name], allow_unsafe_lm_state)
    states = {name: saved[name][STATE_KEY] for name in names if STATE_KEY in saved[name]}
    embedders = _assign_embedders(states, embedder)
    routers = {}
    for name, state in states.items():
        with _translate_errors(name, path):
            routers[name] = InstructionRouter(parameters[name], restore_routes(state, embedders.get(name)))
    return install_safe_saving(copy_program(restored, routers))


def to_plain(program: dspy.Module) -> dspy.Module:
    """Replace each router with a `dspy.Predict` that has its best single instruction.

    Args:
        program: Any DSPy program. It is not modified.

    Returns:
        A copy that DSPy can load without this package.
    """
    modules = [module for _, module in program.named_sub_modules()]  # frozen ones too
    return install_safe_saving(_replace_routers(program, modules, guided=True))


def _replace_routers(program: dspy.Module, modules: list[dspy.Module], *, guided: bool) -> dspy.Module:
    pairs = [(module, module.unrouted(guided=guided)) for module in modules if isinstance(module, InstructionRouter)]
    plain = copy_containers(program, pairs)
    if pairs or not guided:
        vars(plain).pop("l2i_report", None)  # it measured another program
    return plain


def _assign_embedders(routers: dict[str, Any], embedders: Any) -> dict[str, EmbedderSpec | None]:
    """Return embedders by router name. A single one applies to the routers that name no model, or else to all."""
    if not isinstance(embedders, dict):
        return dict.fromkeys(
            [name for name, state in routers.items() if not state.get("embedder")] or routers, embedders
        )
    if unknown := [name for name in embedders if name not in routers]:
        raise LoadError(f"embedder= names {unknown}, but the file's routers are {list(routers)}.")
    return embedders


def _read_state(path: str | os.PathLike[str], program: dspy.Module, names: list[str]) -> dict[str, Any]:
    if Path(path).is_dir():
        raise LoadError(f"{path} is a directory. Open a whole saved program with dspy.load(path, allow_pickle=True).")
    try:
        state = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not a JSON file written by compiled.save('x.json'): {error}") from error
    if not isinstance(state, dict):
        raise LoadError(f"{path} is not a saved DSPy program.")
    if isinstance(program, dspy.Predict) and "signature" in state:
        return {"self": state}
    saved = [name for name, entry in state.items() if isinstance(entry, dict) and "signature" in entry]
    if set(saved) != set(names):
        contents = saved or ("one bare predictor" if "signature" in state else "no predictor")
        raise LoadError(f"{path} was saved from another program. It holds {contents}, and this one has {names}.")
    return state


@contextmanager
def _translate_errors(name: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # DSPy, LM classes and user-defined parameters raise many types
        cause = error if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"Can't restore {name!r} from {path}. {cause}") from error


def _restore_parameter(predictor: Any, state: dict[str, Any], is_trusted: bool) -> None:
    if not isinstance(predictor, dspy.Predict):  # another type of parameter, such as a retriever
        if type(predictor) is dspy.Retrieve:
            state = parse_state(SavedRetriever, state, "retriever").model_dump()
        if hasattr(predictor, "dump_state"):
            options = {"allow_unsafe_lm_state": is_trusted} if isinstance(predictor, dspy.Module) else {}
            predictor.load_state(state, **options)
        return
    state = extract_predictor_state(state, predictor.signature)
    if type(predictor) is dspy.Predict:  # DSPy would set any other key as an attribute
        state = {name: value for name, value in state.items() if name in SavedPredictor.model_fields}
    current_lm, saved = predictor.lm, state["lm"] or {}
    if current_lm is None and not is_trusted and saved.keys() & UNSAFE_LM_STATE_KEYS:
        raise LoadError(  # DSPy would drop the address, and send the inputs to the provider's public host
            "It was saved with an LM with a custom api_base. Set that LM on the program before loading or, for a "
            "file you trust, pass allow_unsafe_lm_state=True."
        )
    predictor.load_state(state | {"lm": None} if current_lm else state, allow_unsafe_lm_state=is_trusted)
    predictor.lm = current_lm or predictor.lm
