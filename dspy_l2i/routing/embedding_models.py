"""Loading of embedding models by name: model2vec models without torch, and any other through sentence-transformers."""

import json
from pathlib import Path
from typing import Any

from dspy_l2i.errors import SetupError

_CONFIG_FILE = "config.json"


def load_model(name: str) -> Any:
    """Return the model with the Hugging Face id or in the directory `name`."""
    try:
        return _load_model2vec(name) if _is_model2vec(name) else _load_sentence_transformer(name)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Can't load the embedder {name!r}. Give a sentence-transformers or model2vec id or directory: {error}"
        ) from error
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Can't load the embedder {name!r}: no model2vec model was found under that name, and {error.name} is not "
            "installed. Install dspy-l2i instead of dspy-l2i-serve, or compile with a model2vec embedder."
        ) from error


def is_static_model(model: Any) -> bool:
    """Return whether `model` is of a model2vec class, without importing that package."""
    return any(base.__module__.startswith("model2vec.") for base in type(model).__mro__)


def _is_model2vec(name: str) -> bool:
    """Decide by the model's config file. A cached one is read without a request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if Path(name).is_dir():
            path = Path(name, _CONFIG_FILE)
        else:
            cached_path = try_to_load_from_cache(name, _CONFIG_FILE)
            path = Path(cached_path if isinstance(cached_path, str) else _download_config(name))
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):  # sentence-transformers needs no such file, and also accepts ids without an owner
        return False
    # Published models have the type. `StaticModel.save_pretrained` always writes the dtype.
    return isinstance(config, dict) and (config.get("model_type") == "model2vec" or "embedding_dtype" in config)


def _download_config(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, _CONFIG_FILE)


def _load_model2vec(name: str) -> Any:
    from model2vec import StaticModel

    return StaticModel.from_pretrained(name, force_download=False)


def _load_sentence_transformer(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    from dspy_l2i.local.loading import SAFE_LOADING_OPTIONS, block_kernel_lookups
    from dspy_l2i.local.packed import is_packing_available, pack_linears
    from dspy_l2i.local.progress_hooks import hide_progress_bars

    with hide_progress_bars(), block_kernel_lookups():
        model = SentenceTransformer(name, trust_remote_code=False, model_kwargs=dict(SAFE_LOADING_OPTIONS))
    if model.device.type == "cpu" and is_packing_available():
        pack_linears(model.requires_grad_(False))
    return model
