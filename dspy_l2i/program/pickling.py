"""Pickles without credentials or LM histories, wherever in the object graph those are."""

import _thread
import io
import logging
import os
import pickle
import pickletools
import threading
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import dspy
import pydantic

from dspy_l2i.program.credentials import find_credential_attributes, find_secrets, mask_secrets, sanitize_settings

logger = logging.getLogger(__name__)
_SETTINGS_ATTRIBUTES = ("kwargs", "default_kwargs", "launch_kwargs", "train_kwargs")
_LOCK_FACTORIES: dict[type, Any] = {_thread.LockType: _thread.allocate_lock, type(threading.RLock()): threading.RLock}
PROMPT_KEYS = ("signature", "demos")  # of a predictor's attributes or state
ROUTER_STATE_KEY = "l2i_router"
_ROUTER_PROMPT_KEYS = ("instructions", "replaces", "examples")  # of the state under `ROUTER_STATE_KEY`


class SanitizedPickle:
    """Pickles as a sanitized copy of `value`. The result refers to nothing in this package."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (_dump_sanitized(self._value),)
        except Exception as error:  # a `__reduce__` method may raise any type
            if path := _find_unpicklable_attribute(self._value):
                raise pickle.PicklingError(
                    f"Cannot pickle the attribute {path!r} ({error}). Save as JSON instead: program.save('x.json')"
                ) from error
            raise


def _dump_sanitized(value: Any) -> bytes:
    """Pickle `value`, then mask the secrets in each string that is not part of a signature or demo."""
    pickler = _SanitizingPickler(stream := io.BytesIO())
    pickler.dump(value)
    data, secrets = bytearray(stream.getvalue()), sorted(pickler.secrets, key=len, reverse=True)
    stream.seek(0)
    for _, literal, _ in pickletools.genops(stream):
        if isinstance(literal, str | bytes) and literal not in pickler.prompt_data.literals:
            content = literal.encode(errors="surrogatepass") if isinstance(literal, str) else literal
            # The literal ends at the stream's position. A mask of equal length keeps the pickle valid.
            if (masked := mask_secrets(content, secrets)) != content:
                data[stream.tell() - len(content) : stream.tell()] = masked
    return bytes(data)


def _find_unpicklable_attribute(program: Any) -> str | None:
    """Return the path of an attribute that cannot be pickled, searching the innermost modules first."""
    modules = list(program.named_sub_modules()) if isinstance(program, dspy.Module) else []
    for path, module in reversed(modules):
        for name, value in module.__getstate__().items():
            if isinstance(value, MethodType) or (callable(value) and hasattr(type(module), name)):
                continue  # a bound method or an instance hook fails only because its module does
            try:
                _SanitizingPickler(io.BytesIO()).dump(value)
            except Exception:
                return f"{path}.{name}".removeprefix("self.")
    return None


class _PromptDataCollector(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the strings and objects in the signatures and demos passed to `dump`, which a save must not alter."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.literals: set[str | bytes] = set()
        self.objects: dict[int, Any] = {}  # by id; the reference prevents the id from being reused

    def persistent_id(self, obj: Any) -> int | None:
        """Record `obj`. Return an id to skip its content, as for code and LMs, which may refer to real credentials."""
        if isinstance(obj, str | bytes):
            self.literals.add(obj)
            return 0
        if isinstance(obj, (FunctionType, MethodType, dspy.Module, dspy.BaseLM, dspy.Embedder, *_LOCK_FACTORIES)):
            return 0
        self.objects[id(obj)] = obj
        return None


class _SanitizingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.secrets = find_secrets(os.environ, is_settings=True)
        self.prompt_data = _PromptDataCollector()
        self._engine_ids: set[int] = set()

    def persistent_id(self, obj: Any) -> None:
        """Collect prompt data and secrets. Unlike `reducer_override`, this method also receives dicts."""
        if isinstance(obj, dspy.Example) or (type(obj) is type(dspy.Signature)):
            self.prompt_data.dump(obj)
        elif isinstance(obj, dict) and id(obj) not in self.prompt_data.objects:
            self._collect_prompt_data(obj)
            self.secrets |= find_secrets(obj)

    def _collect_prompt_data(self, state: dict[Any, Any]) -> None:
        """Record the prompt data in `state`, if it is the attributes or the dumped state of a predictor or router."""
        for keys in (PROMPT_KEYS, _ROUTER_PROMPT_KEYS):
            if all(key in state for key in keys):
                self.prompt_data.dump([state[key] for key in keys])

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[type(obj)], ()
        if isinstance(obj, type | FunctionType | ModuleType | pydantic.BaseModel):
            return super().reducer_override(obj)
        if id(obj) in self._engine_ids:
            return type(obj).load_state, (obj.dump_state(),)
        if isinstance(obj, dspy.BaseLM) and not self._register_engines(obj):
            return type(None), ()
        attributes = getattr(obj, "__dict__", None)
        if type(attributes) is not dict or id(obj) in self.prompt_data.objects:
            return NotImplemented
        if not (changes := self._compute_changes(obj, attributes)):
            return NotImplemented
        reduction = obj.__reduce_ex__(self.proto)
        if len(reduction) < 3 or not isinstance(state := reduction[2], dict):
            return reduction
        return (*reduction[:2], {name: changes.get(name, value) for name, value in state.items()}, *reduction[3:])

    def _compute_changes(self, obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes of `obj` that must be saved with other values."""
        is_model = isinstance(obj, dspy.BaseLM | dspy.Embedder)
        is_client = is_model or "client" in type(obj).__name__.lower()
        changes: dict[str, Any] = dict.fromkeys(find_credential_attributes(attributes, is_client))
        self.secrets |= find_secrets(attributes) | find_secrets({key: attributes[key] for key in changes}, True)
        if is_model or isinstance(obj, dspy.Module):
            changes |= {"history": [], "callbacks": []}
        for name in _SETTINGS_ATTRIBUTES if is_model else ("config",) if isinstance(obj, dspy.Predict) else ():
            if isinstance(settings := attributes.get(name), dict):
                self.secrets |= find_secrets(settings, is_settings=True)
                changes[name] = sanitize_settings(settings)
        return changes

    def _register_engines(self, lm: dspy.BaseLM) -> bool:
        """Return whether the engines of `lm` can be saved, through DSPy's `dump_state` protocol or else whole."""
        for engine in (lm.engine, lm.async_engine):
            if hasattr(engine, "dump_state") and hasattr(engine, "load_state"):
                self._engine_ids.add(id(engine))
                continue
            try:
                cloudpickle.dumps(engine)
            except (TypeError, pickle.PicklingError) as error:
                logger.warning("The LM %r is omitted from the saved program: %s", lm.model, error)
                return False
        return True
