"""`InstructionEngineer`: a local model that writes instructions, and its trainable weights."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dspy
import numpy as np
import peft
import torch
from safetensors.torch import save_file

from dspy_l2i.aio import checkpoint
from dspy_l2i.aio.config import Tuning
from dspy_l2i.atomic import stage_directory
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.local.decoder import Decoder, GenerationRequest
from dspy_l2i.local.loading import get_free_memory, load_model, select_device, untie_head
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.leak_filter import LeakFilter, collect_label_names
from dspy_l2i.proposal.prompts import MAX_EXEMPLAR_CHARS, TaskContext, WriterPrompt, find_label_set
from dspy_l2i.proposal.screening import ProposalScreen
from dspy_l2i.search.splitting import validate_examples

GPU_MODEL, GPU_MODEL_BYTES = "Qwen/Qwen3-4B-Instruct-2507", 14e9
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LORA_RANK = 8
TYPICAL_INSTRUCTION_TOKENS, MAX_INSTRUCTION_TOKENS = 48, 256
MAX_PROMPT_TOKENS = 1536  # each round reads the prompt three times, and trains on it


class InstructionEngineer:
    """A local model that writes instructions. `AIOOptimizer` trains it in place.

    Args:
        model: The Hugging Face id or directory of a causal chat model. The default depends on the device.
        tuning: The trained weights: "lora" (rank 8), "probe" (the output layer) or "full".
        device: A torch device. The default is the fastest available.
        dtype: "float32", "bfloat16" or "float16". The default is the fastest on `device`. With "full" the default is
            float32, and the weights stay in float32 whatever the arithmetic.
        seed: Seeds the LoRA initialization. A new engineer writes as its base model does.

    Raises:
        SetupError: The model cannot be loaded, or does not fit in memory.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        tuning: Tuning = "lora",
        device: str | None = None,
        dtype: str | None = None,
        seed: int = 0,
    ) -> None:
        if tuning not in ("lora", "probe", "full"):
            raise SetupError(f"tuning must be 'lora', 'probe' or 'full', not {tuning!r}.")
        self.source, self.tuning = os.fspath(model or select_default_model(device)), tuning
        loaded = load_model(self.source, device=device, dtype=dtype, train_all=tuning == "full")
        self.model, self._base_fingerprint = loaded.model, loaded.fingerprint
        if tuning == "lora":
            self._adapter = _add_lora(self.model, seed)
        else:
            (untie_head(self.model) if tuning == "probe" else self.model).requires_grad_(True)
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if self.model.device.type == "cuda" and self.model.supports_gradient_checkpointing:
            self.model.activation_checkpointing_enable()
        self.decoder = Decoder(self.model, loaded.tokenizer)

    def propose(
        self, examples: Sequence[dspy.Example], n: int = 1, *, task_description: str = "", seed: int = 0
    ) -> list[str]:
        """Write instructions without any paid call.

        Args:
            examples: Labelled examples. Each instruction is induced from six of them.
            n: The number of attempts.
            task_description: Shown to the engineer.
            seed: Seeds the choice of examples.

        Returns:
            Up to `n` distinct instructions.

        Raises:
            SetupError: `examples` is invalid.
        """
        pool = [
            Exemplar(dict(each.inputs().items()), get_labels(each)) for each in validate_examples(examples, "examples")
        ]
        task, rng = TaskContext(task_description, labels=find_label_set(pool)), np.random.default_rng(seed)
        groups = [[pool[index] for index in rng.permutation(len(pool))[:6]] for _ in range(n)]
        prompts = [self.fit_prompt(task, group, index) for index, group in enumerate(groups)]
        screen = ProposalScreen(LeakFilter(f"{task_description}\n{collect_label_names(pool)}", pool))
        screen.leak_filter.add_values(groups)
        pairs = zip(prompts, self.generate(prompts, [None] * n), strict=True)
        replies = (prompt.join_prefill(each.text, each.finish_reason == "stop") for prompt, each in pairs)
        return list(dict.fromkeys(screen.extract_instructions(replies)))

    def fit_prompt(self, task: TaskContext, exemplars: Sequence[Exemplar], template_index: int) -> WriterPrompt:
        """Return the prompt for an instruction, with the exemplars truncated until it fits the context.

        Args:
            task: The description and labels of the task.
            exemplars: The examples to show. The last ones are dropped if truncation is not enough.
            template_index: Selects the prompt template.

        Returns:
            A prompt that leaves `MAX_INSTRUCTION_TOKENS` of the context for the reply.

        Raises:
            SetupError: Not even one exemplar fits.
        """
        max_tokens = compute_max_prompt_tokens(self.decoder.context_length)
        max_chars = MAX_EXEMPLAR_CHARS
        while len(self.encode_prompt(prompt := task.build_prompt(exemplars, template_index, max_chars))) > max_tokens:
            if max_chars > 60:
                max_chars = max_chars * 2 // 3
            elif not (exemplars := exemplars[:-1]):
                raise SetupError(f"The engineer's context of {self.decoder.context_length} tokens fits no example.")
        return prompt

    def encode_prompt(self, prompt: WriterPrompt) -> list[int]:
        """Tokenize a prompt with the model's chat template.

        Args:
            prompt: The prompt, including its prefill.

        Returns:
            The token ids.
        """
        return self.decoder.encode_chat(prompt.to_messages(prefill=True))

    def generate(
        self,
        prompts: Sequence[WriterPrompt],
        biases: Sequence[torch.Tensor | None],
        max_tokens: int = MAX_INSTRUCTION_TOKENS,
    ) -> list[GenerationRequest]:
        """Decode greedily in one batch, adding each prompt's bias to its logits.

        A bias can prevent a reply from ending, so past the typical length the last quarter of the batch is abandoned.

        Args:
            prompts: The prompts of the batch.
            biases: A logit bias or None for each prompt.
            max_tokens: The maximum length of each reply.

        Returns:
            One request for each prompt, with its `text` and `finish_reason`.

        Raises:
            ValueError: `prompts` and `biases` differ in length.
        """
        tokens = {prompt: self.encode_prompt(prompt) for prompt in set(prompts)}
        pairs = zip(prompts, biases, strict=True)
        batch = [GenerationRequest(tokens[prompt], max_tokens, prompt.stops, bias=bias) for prompt, bias in pairs]
        self.decoder.decode(
            batch, lambda active: len(active[0].tokens) >= TYPICAL_INSTRUCTION_TOKENS and len(active) <= len(batch) / 4
        )
        return batch

    def copy_weights(self) -> dict[str, torch.Tensor]:
        """Copy the trainable weights to the CPU.

        Returns:
            The tensors by parameter name.
        """
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    @torch.no_grad()
    def restore_weights(self, state: dict[str, torch.Tensor]) -> None:
        """Overwrite the trainable weights, and clear the decoder's cache.

        Args:
            state: A result of `copy_weights`.

        Raises:
            KeyError: `state` lacks a trainable weight.
        """
        for name, weight in self.weights.items():
            weight.copy_(state[name])
        self.decoder.clear_cache()

    def compute_fingerprint(self) -> str:
        """Hash the identity of the base model and the trainable weights.

        Returns:
            The SHA-256 digest in hexadecimal.
        """
        digest = hashlib.sha256(self._base_fingerprint.encode())
        for weight in self.weights.values():
            digest.update(weight.detach().float().cpu().numpy().data)
        return digest.hexdigest()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save LoRA as a peft adapter, a probe as its output layer, and a fully tuned model whole.

        Args:
            folder: The output directory. It is created if needed, and unrelated files in it are kept.

        Raises:
            OSError: The directory cannot be written. After any error, an earlier save is unchanged.
        """
        base = str(Path(self.source).resolve()) if Path(self.source).is_dir() else self.source
        obsolete_paths = checkpoint.find_shadowing_files(Path(folder)) if self.tuning == "full" else []
        with stage_directory(Path(folder), obsolete_paths) as path:
            if self.tuning == "lora":
                self._adapter.save_pretrained(path, save_embedding_layers=False)
                (path / "README.md").unlink(missing_ok=True)  # peft's empty model card would replace the user's file
            elif self.tuning == "probe":
                save_file(self.copy_weights(), path / checkpoint.WEIGHT_FILES["probe"])
            else:
                self.model.save_pretrained(path)
                self.decoder.tokenizer.save_pretrained(path)
            checkpoint.write_manifest(path, base, self.tuning)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        base: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
    ) -> "InstructionEngineer":
        """Load a saved engineer.

        Args:
            folder: A directory that `save` wrote.
            base: The base model, if it has moved.
            device: As in the constructor.
            dtype: As in the constructor.

        Returns:
            The engineer.

        Raises:
            LoadError: The directory is missing, unreadable or damaged or has a newer format, or the base model is
                missing or does not fit. An `OSError` is reported as its cause.
            SetupError: `device` or `dtype` is invalid, or the model does not fit in memory.
        """
        _check_device(device)
        path = Path(folder)
        manifest = checkpoint.read_manifest(path)
        source = path if manifest.tuning == "full" else base or manifest.base
        try:
            checkpoint.verify_files(path, manifest)
            engineer = cls(source, tuning=manifest.tuning, device=device, dtype=dtype)
            if manifest.tuning == "full":
                engineer.decoder.encode_chat([{"role": "user", "content": "."}])  # requires a valid chat template
            else:
                weight_file = path / checkpoint.WEIGHT_FILES[manifest.tuning]
                engineer.restore_weights(checkpoint.read_weights(weight_file, engineer.weights))
        except Exception as error:  # safetensors, tokenizers and jinja2 each raise their own types
            if isinstance(error, SetupError) and error.__cause__ is None:  # not caused by a file
                raise
            raise LoadError(f"The files in {path} are damaged or don't fit {source}: {error}") from error
        return engineer


def compute_max_prompt_tokens(context_length: int) -> int:
    return min(context_length - MAX_INSTRUCTION_TOKENS, MAX_PROMPT_TOKENS)


def select_default_model(device: str | None) -> str:
    device = device or select_device()
    return GPU_MODEL if device.startswith("cuda") and sum(get_free_memory(device)) > GPU_MODEL_BYTES else SMALL_MODEL


def _check_device(device: str | None) -> None:
    """Raise SetupError unless torch can use `device`, so that the error is not attributed to the saved files."""
    try:
        if device and device != "auto":
            torch.empty(0, device=device)
    except Exception as error:  # each backend raises its own type
        raise SetupError(f"Cannot use device={device!r}: {error}") from error


def _add_lora(model: Any, seed: int) -> Any:
    """Adapt the query and value projections, as the paper does, or every linear layer if they have other names."""
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets: list[str] | str = "all-linear"
    if "q_proj" in names:
        targets = ["q_proj", "v_proj"]
    elif {"in_proj", "conv1d"} <= names:  # Mamba reads the weights of its other projections directly
        targets = ["in_proj"]
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets, task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, config).eval()
