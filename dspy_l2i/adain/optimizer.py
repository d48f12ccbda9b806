"""`AdaInOptimizer`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dspy

from dspy_l2i.adain.clustered_search import create_search
from dspy_l2i.adain.config import AdaInConfig
from dspy_l2i.errors import SetupError
from dspy_l2i.routing.embedding import DEFAULT_EMBEDDER, Embedder, EmbedderSpec
from dspy_l2i.search.algorithm import SearchFactory
from dspy_l2i.search.optimizer import Optimizer


class AdaInOptimizer(Optimizer):
    """Induces instructions from groups of examples and, if that scores higher, routes each input to one of them.

    Args:
        metric: A DSPy metric. The default is exact match on the labels.
        prompt_model: The LM that writes instructions. The default is the task LM. Its calls count against the budget.
        embedder: A sentence-transformers name, or a function from a list of texts to their vectors.
        config: The settings of the algorithm.
        **options: The options of both optimizers, such as `budget`, `seed` and `run_dir`. See docs/api.md.

    Raises:
        SetupError: An argument is invalid.
        TypeError: An option is unknown.
    """

    def __init__(
        self,
        metric: Callable[..., Any] | None = None,
        *,
        prompt_model: dspy.BaseLM | None = None,
        embedder: EmbedderSpec = DEFAULT_EMBEDDER,
        config: AdaInConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(metric, config, AdaInConfig, **options)
        if not isinstance(prompt_model, dspy.BaseLM | None):
            raise SetupError(f"prompt_model must be a dspy.LM or a LocalLM, not {prompt_model!r}.")
        self.prompt_model, self.embedder = prompt_model, Embedder(embedder)

    def _get_writer(self, task_lm: dspy.BaseLM) -> dspy.BaseLM:
        return self.prompt_model or task_lm

    @contextmanager
    def _load_models(self, task_lm: dspy.BaseLM) -> Iterator[tuple[SearchFactory, Any]]:
        dimensions = len(self.embedder.embed_probe())  # a bad embedder fails here, before any paid call
        factory = partial(create_search, self._get_writer(task_lm), self.embedder, self.config)
        yield factory, (self.embedder.name, dimensions)
