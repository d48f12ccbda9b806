"""`AIOOptimizer`. Importing this loads no torch; the engineer does, when `compile` first needs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy

from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.errors import SetupError
from dspy_l2i.search.algorithm import SearchFactory
from dspy_l2i.search.optimizer import Optimizer

if TYPE_CHECKING:
    from dspy_l2i.aio.engineer import InstructionEngineer


class AIOOptimizer(Optimizer):
    """Trains a local model to write your program's instructions. The result is a plain DSPy program.

    Args:
        metric: A DSPy metric. The default is exact match on the labels.
        engineer: A Hugging Face id or a directory, from which each `compile` starts again, or an
            `InstructionEngineer`, which each `compile` trains further.
        config: The settings of the algorithm.
        **options: The options of both optimizers, such as `budget`, `seed` and `run_dir`. See docs/api.md.

    Raises:
        SetupError: An argument is invalid.
        TypeError: An option is unknown.
    """

    _max_holdout_share = 0.4  # picking one instruction needs fewer calls than filling a routing table does

    def __init__(
        self,
        metric: Callable[..., Any] | None = None,
        *,
        engineer: "str | os.PathLike[str] | InstructionEngineer | None" = None,
        config: AIOConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(metric, config, AIOConfig, **options)
        self._source = engineer
        self._engineer: InstructionEngineer | None = None
        self._initial_weights: Any = None
        if not isinstance(engineer, str | os.PathLike | None):
            from dspy_l2i.aio import engineer as module

            if not isinstance(engineer, module.InstructionEngineer):
                raise SetupError(
                    f"engineer must be a Hugging Face id, a directory or an InstructionEngineer, not "
                    f"{type(engineer).__name__}. To have a dspy.LM write the instructions, use AdaInOptimizer."
                )
            self._engineer = engineer

    @property
    def engineer(self) -> "InstructionEngineer":
        """The engineer, which is loaded on first access. After `compile` it is the trained one."""
        if self._engineer is None:
            from dspy_l2i.aio.checkpoint import MANIFEST_FILE
            from dspy_l2i.aio.engineer import InstructionEngineer

            source: Any = self._source
            if source and (Path(source) / MANIFEST_FILE).exists():
                self._engineer = InstructionEngineer.load(source)
            else:
                self._engineer = InstructionEngineer(source, tuning=self.config.tuning, seed=self.options.seed)
            self._initial_weights = self._engineer.copy_weights()
        return self._engineer

    @contextmanager
    def _load_models(self, task_lm: dspy.BaseLM) -> Iterator[tuple[SearchFactory, Any]]:
        from dspy_l2i.aio.search import create_search
        from dspy_l2i.aio.trainer import Trainer

        engineer = self.engineer
        initial_weights = self._initial_weights or engineer.copy_weights()
        engineer.restore_weights(initial_weights)
        trainer = Trainer(engineer, self.config.learning_rate)
        try:
            yield partial(create_search, trainer, self.config), engineer.compute_fingerprint()
        except BaseException:
            engineer.restore_weights(initial_weights)  # so that running again replays the same path
            raise
