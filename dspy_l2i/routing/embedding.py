"""Embedding of texts as unit vectors, with a sentence-transformers or model2vec model, or the user's function."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

import dspy
import numpy as np

from dspy_l2i.errors import SetupError
from dspy_l2i.program.rendering import render_fields, render_value
from dspy_l2i.routing.embedding_models import is_static_model, load_model

DEFAULT_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
WINDOW_CHARS = 200  # `DEFAULT_EMBEDDER` reads 128 tokens, which Chinese or Japanese reaches at this length
MAX_WINDOWS = 5
PROBE = "Which of these instructions suits this input best?"  # its vector identifies the embedder in saved routers

Encode = Callable[[list[str]], Any]
EmbedderSpec = str | os.PathLike[str] | Encode
_encoding_lock = Lock()  # a fast tokenizer can't be shared between threads
_load_model = lru_cache(maxsize=4)(load_model)


class Embedder:
    def __init__(self, spec: EmbedderSpec) -> None:
        if not (isinstance(spec, str | os.PathLike) or callable(spec) or hasattr(spec, "encode")) or spec == "":
            raise SetupError(f"embedder must be a model name or a function from texts to vectors, not {spec!r}.")
        self.spec = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
        self._is_model = isinstance(self.spec, str) or hasattr(self.spec, "encode")

    @property
    def name(self) -> str | None:
        return self.spec if isinstance(self.spec, str) else None

    @cached_property
    def is_static(self) -> bool:
        """Whether this is a model2vec model, which is thread-safe and takes microseconds."""
        with _encoding_lock:
            return is_static_model(self._get_model())

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return [texts, dimensions]. A long text is the mean of windows spread from its start to its end."""
        windows = [_split_windows(text) for text in texts]
        flat = [window for group in windows for window in group]
        encoded = self._encode(flat)
        try:
            vectors = np.asarray(encoded, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise SetupError(f"The embedder must give a list of vectors of one length: {error}") from error
        if vectors.ndim != 2 or len(vectors) != len(flat) or not np.isfinite(vectors).all():
            raise SetupError(f"The embedder must give one finite vector per text; {len(flat)} gave {vectors.shape}.")
        embeddings = _normalize_rows(vectors)
        if len(flat) > len(windows):
            embeddings = np.add.reduceat(embeddings, np.cumsum([0, *map(len, windows[:-1])]))
        embeddings = _normalize_rows(embeddings)
        if not self._is_model:  # the vectors of a user's function are not extended
            return embeddings
        features = np.array([_embed_surface_features("".join(group)) for group in windows], dtype=np.float32)
        return _normalize_rows(np.concatenate([embeddings, features], axis=1))

    def embed_probe(self) -> np.ndarray:
        return np.asarray(self([PROBE])[0])

    def _encode(self, texts: list[str]) -> Any:
        if isinstance(self.spec, dspy.Embedder):
            return self.spec(texts, caching=False)  # its cache does not distinguish functions
        if not self._is_model:
            return self.spec(texts)  # type: ignore[operator]
        if self.is_static:
            return self._get_model().encode(texts)  # it has no progress bar, and warns about that option
        with _encoding_lock:
            return self._get_model().encode(texts, show_progress_bar=False)

    def _get_model(self) -> Any:
        return _load_model(self.spec) if isinstance(self.spec, str) else self.spec


def render_input(inputs: Mapping[str, Any]) -> str:
    """Return the text to embed. Short fields come first, so that the first window contains them."""
    texts = {name: render_value(value) for name, value in inputs.items()}
    return render_fields(dict(sorted(texts.items(), key=lambda pair: len(pair[1]) > WINDOW_CHARS)))


def _split_windows(text: str) -> list[str]:
    if len(text) <= WINDOW_CHARS:
        return [text or " "]
    count = min(math.ceil(len(text) / WINDOW_CHARS), MAX_WINDOWS)
    starts = (index * (len(text) - WINDOW_CHARS) // (count - 1) for index in range(count))
    return [text[start : start + WINDOW_CHARS] for start in starts]


def _embed_surface_features(text: str) -> list[float]:
    """Return a unit vector of the length and character classes of `text`.

    By semantic similarity alone, a single word is often nearer to a number or a sentence than to other words.
    """
    size = min(math.log(max(len(text.encode()), 4) / 4, 16), 1) * math.pi / 2  # from 4 bytes to 64
    digits, letters = (sum(map(is_member, text)) for is_member in (str.isdigit, str.isalpha))
    shares = (count / len(text) for count in (digits, letters, len(text) - digits - letters))
    return [value / math.sqrt(2) for value in (math.cos(size), math.sin(size), *map(math.sqrt, shares))]


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.add.reduce(vectors * vectors, axis=1, keepdims=True))  # `np.linalg.norm` has more overhead
    return np.asarray(vectors / np.maximum(norms, 1e-12))
