"""The directory of a saved engineer: its manifest, and the validation of its files."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BaseModel, Field, model_validator
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig

from dspy_l2i.aio.config import Tuning
from dspy_l2i.errors import LoadError
from dspy_l2i.local.loading import count_weights

FORMAT = 2
MANIFEST_FILE = "engineer.json"
WEIGHT_FILES = {"lora": "adapter_model.safetensors", "probe": "head.safetensors"}
# transformers would prefer these files of an earlier save to the files of a newer full model.
_SHADOWING_PATTERNS = {
    "lora": ["adapter_config.json", WEIGHT_FILES["lora"]],
    "full": ["model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"],
}


class Manifest(BaseModel, strict=True):
    format: Annotated[int, Field(ge=1, le=FORMAT)]
    base: Annotated[str, Field(min_length=1)]
    tuning: Tuning
    sha256: dict[Annotated[str, Field(pattern=r"^[^/\\]+$")], str] = {}  # by file name; absent in format 1

    @model_validator(mode="after")
    def _check_hashes(self) -> Self:
        if self.format > 1 and WEIGHT_FILES.get(self.tuning, "config.json") not in self.sha256:
            raise ValueError(f"sha256 lacks the files of tuning={self.tuning!r}")
        return self


def write_manifest(directory: Path, base: str, tuning: Tuning) -> None:
    """Write the manifest, with a hash of each file that `load` reads."""
    files = [directory / WEIGHT_FILES[tuning]] if tuning in WEIGHT_FILES else sorted(directory.iterdir())
    hashes = {file.name: _hash_file(file) for file in files if file.is_file()}
    manifest = Manifest(format=FORMAT, base=base, tuning=tuning, sha256=hashes)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest.model_dump(), indent=2), "utf-8")


def read_manifest(directory: Path) -> Manifest:
    try:
        data = json.loads((directory / MANIFEST_FILE).read_bytes())
        if isinstance(data, dict) and isinstance(version := data.get("format"), int) and version > FORMAT:
            raise ValueError(f"it has format {version}, and this release reads 1 to {FORMAT}. Upgrade dspy_l2i.")
        return Manifest.model_validate(data)
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{directory} is not a saved InstructionEngineer: {error}") from error


def find_shadowing_files(directory: Path) -> list[Path]:
    """Return the files of an earlier engineer in `directory` that saving a full model must delete."""
    with suppress(LoadError):
        patterns = _SHADOWING_PATTERNS.get(read_manifest(directory).tuning, [])
        return [file for pattern in patterns for file in directory.glob(pattern)]
    return []


def verify_files(directory: Path, manifest: Manifest) -> None:
    """Raise if a file differs from its hash, or a full model lacks weights, which transformers would randomize."""
    for name, expected_hash in manifest.sha256.items():
        if _hash_file(directory / name) != expected_hash:
            raise ValueError(f"{name} does not match its SHA-256 hash in {MANIFEST_FILE}")
    if manifest.tuning != "full":
        return
    saved_count = 0
    for file in directory.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved_count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    expected_count = count_weights(config)
    if saved_count < expected_count:
        raise ValueError(f"the safetensors files hold {saved_count} of {expected_count} weights")


def read_weights(file: Path, expected: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors in `file`, which must have the names and shapes of `expected`."""
    # peft's file names a weight as the wrapped model does, without the adapter's name.
    saved = {name.removeprefix("base_model.model."): weight for name, weight in load_file(file).items()}
    names = {name.replace(".default.", "."): name for name in expected}
    if mismatched := saved.keys() ^ names.keys():
        raise ValueError(f"the weight {min(mismatched)} is missing or unexpected")
    for name, weight in saved.items():
        if weight.shape != expected[names[name]].shape or not weight.isfinite().all():
            raise ValueError(f"the weight {name} has the wrong shape, {list(weight.shape)}, or is not finite")
    return {names[name]: weight for name, weight in saved.items()}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
