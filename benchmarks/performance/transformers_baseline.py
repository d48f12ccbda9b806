"""Plain transformers at its fastest: batched `generate`, continuous batching and a batched LoRA step."""

from collections.abc import Callable, Sequence
from functools import partial

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    ContinuousBatchingManager,
    GenerationConfig,
)

from benchmarks import internals

RESULT_TIMEOUT_SECONDS = 300
Generate = Callable[[list[list[int]], int], list[list[int]]]  # from prompts and a token limit to replies


class TransformersBaseline:
    def __init__(self, name: str, *, trainable: bool = False) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(name, **internals.get_model_load_options())
        self.vocabulary_size = self._model.config.get_text_config().vocab_size
        self._manager: ContinuousBatchingManager | None = None
        if trainable:
            peft.get_peft_model(self._model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
            self._adam = torch.optim.Adam([weight for weight in self._model.parameters() if weight.requires_grad], 5e-4)

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def get_generators(self, logit_biases: torch.Tensor | None = None) -> dict[str, Generate]:
        """Continuous batching has no bias per request, so it decodes without one, and ignores the end of a reply."""
        eos_token_id = self.tokenizer.eos_token_id if logit_biases is None else -1
        return {
            "batched generate": partial(self._generate_padded, logit_biases),
            "continuous batching": partial(self._generate_continuously, eos_token_id),
        }

    def train_on_replies(self, prompt: list[int], replies: list[list[int]]) -> None:
        """`replies` must have equal lengths."""
        ids, count = torch.tensor([prompt + reply for reply in replies], device=self._model.device), len(replies[0])
        logits = self._model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, -count:].flatten()).backward()
        self._adam.step()
        self._adam.zero_grad()

    def close(self) -> None:
        if self._manager:
            self._manager.stop()

    def _generate_padded(
        self, logit_biases: torch.Tensor | None, prompts: list[list[int]], max_tokens: int
    ) -> list[list[int]]:
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._model.device)
        biases = None if logit_biases is None else logit_biases.to(self._model.device)
        output = self._model.generate(
            **batch,
            max_new_tokens=max_tokens,
            do_sample=False,
            pad_token_id=self.tokenizer.pad_token_id,
            logits_processor=[] if biases is None else [lambda _, scores: scores + biases],
        )
        return output[:, batch["input_ids"].shape[1] :].tolist()

    def _generate_continuously(self, eos_token_id: int, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        self._manager = self._manager or self._start_manager(eos_token_id)
        self._manager.add_requests(prompts, max_new_tokens=max_tokens)
        outputs = [self._manager.get_result(timeout=RESULT_TIMEOUT_SECONDS) for _ in prompts]
        if not all(output and output.is_finished() and not output.error for output in outputs):
            raise RuntimeError(f"Continuous batching failed: {outputs}")
        return [output.generated_tokens for output in outputs]

    def _start_manager(self, eos_token_id: int) -> ContinuousBatchingManager:
        """The manager keeps its prefix cache and its CUDA graphs between runs."""
        config = ContinuousBatchingConfig(
            page_size=32,  # only whole pages are shared
            num_blocks=512,
            max_batch_tokens=2048 if torch.cuda.is_available() else 512,
            max_requests_per_batch=64,
            use_cuda_graph=torch.cuda.is_available(),
            auto_switch_to_flash=False,  # it would download a kernel from the hub
        )
        generation_config = GenerationConfig(do_sample=False, eos_token_id=eos_token_id)
        manager = self._model.init_continuous_batching(generation_config, config)
        manager.start()
        return manager
