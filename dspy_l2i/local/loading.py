"""Load a Hugging Face causal model in the form that this hardware runs fastest."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from threading import RLock
from typing import Any
from unittest import mock

import psutil
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, import_utils

from dspy_l2i.errors import SetupError
from dspy_l2i.local.packed import is_packing_available, pack_linears
from dspy_l2i.local.progress_hooks import hide_progress_bars

MEMORY_FACTOR = 1.15  # activations and the key-value cache, as a multiple of the weights
ADAM_COPIES = 4  # a trained weight, its gradient and two moments
# transformers would otherwise download and run kernels from the hub: its own on a GPU, and any that a config names.
SAFE_LOADING_OPTIONS = {"use_safetensors": True, "use_kernels": False, "attn_implementation": None}

_patch_lock = RLock()


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    fingerprint: str  # differs between models, revisions and precisions


def select_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def select_dtype(device: str) -> torch.dtype:
    """Return bfloat16 where the hardware computes in it. Emulated, it is several times slower than float32."""
    if device.startswith("cuda"):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    if device == "mps":
        return torch.bfloat16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def get_free_memory(device: str) -> list[int]:
    """Return the free bytes on each device that `device` selects. Plain "cuda" means every GPU."""
    if not device.startswith("cuda"):
        return [psutil.virtual_memory().available]
    gpus = range(torch.cuda.device_count()) if device == "cuda" else [torch.device(device).index]
    return [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus]


def load_model(
    source: str, *, device: str | None = None, dtype: str | None = None, train_all: bool = False
) -> LoadedModel:
    """Load frozen weights from safetensors. Remote code and pickles are never run.

    With `train_all` the weights are float32, since half precision rounds most updates to zero. `dtype` then applies
    only to the arithmetic.
    """
    device = device or select_device()
    precision = _parse_dtype(dtype) if dtype else torch.float32 if train_all else select_dtype(device)
    pack = device == "cpu" and precision == torch.float32 and not (dtype or train_all) and is_packing_available()
    weight_dtype = torch.float32 if train_all else precision
    with _translate_errors(source), hide_progress_bars(), block_kernel_lookups():
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        device_map = _select_device_map(
            source, config, device, weight_dtype.itemsize * (ADAM_COPIES if train_all else 1)
        )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            source,
            dtype="auto" if pack else weight_dtype,
            device_map=device_map,
            trust_remote_code=False,
            **SAFE_LOADING_OPTIONS,
        )
    model.eval().requires_grad_(False)
    if device.startswith("cuda"):
        # cuDNN's attention plans anew for each shape, so a decoding step takes 3 to 6 times longer on an H100.
        # torch has this switch only for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if pack:
        pack_linears(model)
    elif precision != weight_dtype:
        _enable_autocast(model, precision)
    elif precision != torch.float32:
        untie_head(model)
    identity = f"{get_model_revision(source)} {precision} packed={pack}"
    return LoadedModel(model, tokenizer, hashlib.sha256(identity.encode()).hexdigest()[:12])


@contextmanager
def block_kernel_lookups() -> Iterator[None]:
    """Importing GPT-Neo downloads and imports a flash attention kernel from the hub, whatever the loading options."""
    with _patch_lock, mock.patch.object(import_utils, "is_flash_attn_kernel_fallback_available", return_value=False):
        yield


def count_weights(config: Any) -> int:
    with torch.device("meta"), block_kernel_lookups():
        return int(AutoModelForCausalLM.from_config(config, attn_implementation="eager").num_parameters())


def get_compute_dtype(model: Any) -> torch.dtype:
    return getattr(model, "autocast_dtype", model.get_input_embeddings().weight.dtype)  # type: ignore[no-any-return]


def get_model_revision(source: str) -> str:
    """Return the sizes and modification times of a directory's files, or the commit of a hub model."""
    if Path(source).is_dir():
        files = [file for file in sorted(Path(source).iterdir()) if file.is_file()]
        return repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    with _translate_errors(source):
        return Path(cached_file(source, "config.json")).parent.name


def untie_head(model: Any) -> nn.Linear:
    """Give the model a float32 head of its own, which shares no weight with the input embedding.

    Half-precision logits tie often, which makes greedy text depend on the batch it was decoded in.
    """
    old = model.get_output_embeddings()
    head = nn.Linear(old.in_features, old.out_features, bias=old.bias is not None, device=old.weight.device)
    head.load_state_dict(old.state_dict())
    head.requires_grad_(False)
    head.register_forward_pre_hook(lambda layer, args: (args[0].to(layer.weight),))
    model.set_output_embeddings(head)
    model.config.tie_word_embeddings = False
    return head


def _enable_autocast(model: Any, dtype: torch.dtype) -> None:
    """Compute in `dtype`, except for the head, as in `untie_head`."""
    head, device_type = model.get_output_embeddings(), model.device.type
    run_model, run_head = model.forward, head.forward

    def forward_model(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype, cache_enabled=False):
            return run_model(*args, **kwargs)

    def forward_head(hidden_states: torch.Tensor) -> Any:
        with torch.autocast(device_type, enabled=False):
            return run_head(hidden_states.float())

    model.forward, head.forward, model.autocast_dtype = wraps(run_model)(forward_model), forward_head, dtype


def _parse_dtype(name: str) -> torch.dtype:
    if name not in ("float32", "bfloat16", "float16"):
        raise SetupError(f"dtype must be 'float32', 'bfloat16' or 'float16', not {name!r}.")
    return getattr(torch, name)  # type: ignore[no-any-return]


def _select_device_map(source: str, config: Any, device: str, bytes_per_weight: int) -> str:
    """Return `device` if the model fits there, and otherwise "auto", which shards it. This downloads no weights."""
    required, free = count_weights(config) * bytes_per_weight * MEMORY_FACTOR, get_free_memory(device)
    if required > sum(free):
        raise SetupError(
            f"The model {source!r} needs about {required / 1e9:.1f} GB of memory, but {device} has "
            f"{sum(free) / 1e9:.1f} GB free. Choose a smaller model or free some memory."
        )
    return device if required <= free[0] else "auto"


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Can't load the model {source!r}. Give the Hugging Face id or directory of a causal language model that "
            f"has safetensors weights and needs no remote code. Cause: {error}"
        ) from error
