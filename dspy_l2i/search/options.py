"""The options that both optimizers take."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic import InstanceOf, NonNegativeInt, PositiveInt

from dspy_l2i.errors import SetupError
from dspy_l2i.evaluation.metric import get_signature
from dspy_l2i.program.predictors import has_prefix
from dspy_l2i.runtime.budget import Budget
from dspy_l2i.search.splitting import MAX_EXAMPLES
from dspy_l2i.validation import validate_fields

Strings = list[str] | tuple[str, ...] | set[str]
_CALLBACK_REQUIREMENT = "should be a synchronous function that takes one event"


@dataclass
class Options:
    """The keyword arguments of both optimizers. docs/api.md describes each."""

    budget: InstanceOf[Budget] = field(
        default_factory=Budget, metadata={"requirement": "should be a Budget, such as Budget(calls=600)"}
    )
    trainset: Any = field(default=None, repr=False)
    num_threads: PositiveInt | None = None
    seed: NonNegativeInt = 0
    run_dir: str | InstanceOf[os.PathLike[str]] | None = None
    rewrite: bool = False
    predictors: Strings | None = field(default=None, metadata={"requirement": "should be a list of predictor names"})
    task_description: str = ""
    candidates: Strings | Mapping[str, Strings] = field(
        default=(), metadata={"requirement": "should be a list of instructions, or a dict of such lists by predictor"}
    )
    review: Callable[[str, str], bool] | None = None
    progress: bool | None = None
    on_event: Callable[[Any], object] | None = field(default=None, metadata={"requirement": _CALLBACK_REQUIREMENT})

    def __post_init__(self) -> None:
        if isinstance(self.trainset, Iterator):  # both estimate and compile read it
            self.trainset = list(islice(self.trainset, MAX_EXAMPLES + 1))  # one more, so that the limit is reported
        self.predictors = [self.predictors] if isinstance(self.predictors, str) else self.predictors
        validate_fields(self)
        if self.on_event is not None and not _accepts_event(self.on_event):
            raise SetupError(f"Invalid on_event={self.on_event!r}: it {_CALLBACK_REQUIREMENT}.")

    def assign_candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Return the user's candidates for each of the predictors `names`."""
        if not isinstance(self.candidates, Mapping):
            if self.candidates and len(names) > 1:
                raise SetupError(
                    f"With several predictors, candidates must be a dict: candidates={{{names[0]!r}: [...]}}."
                )
            return {name: _to_list(self.candidates) for name in names}
        if unknown := [key for key in self.candidates if not any(has_prefix(name, key) for name in names)]:
            raise SetupError(f"candidates names {unknown}, but the predictors being tuned are {list(names)}.")
        pairs = [(key, text) for key, texts in self.candidates.items() for text in _to_list(texts)]
        return {name: [text for key, text in pairs if has_prefix(name, key)] for name in names}


def _accepts_event(callback: Callable[..., object]) -> bool:
    """A compile only logs the errors of a callback, so one that can never work is rejected before any paid call."""
    try:
        get_signature(callback).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in function
        pass
    return not any(map(inspect.iscoroutinefunction, (callback, type(callback).__call__)))


def _to_list(strings: Strings) -> list[str]:
    return sorted(strings) if isinstance(strings, set) else list(strings)  # a set's order differs between processes
