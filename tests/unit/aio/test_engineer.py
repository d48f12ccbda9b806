"""`InstructionEngineer`: gradients, generation, saving and loading."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from dspy_l2i import AIOOptimizer, InstructionEngineer
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.errors import LoadError
from dspy_l2i.local.loading import load_model
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.prompts import TaskContext, WriterPrompt
from tests.support import fakes
from tests.support.tiny_model import load_decoder, save_tiny_model

TUNINGS = ["lora", "probe", "full"]
PAIR = ([1, 1, 1, 3], [7, 10, 15, 0])


def compute_logits(engineer):
    with torch.no_grad():
        return engineer.decoder.compute_logits([PAIR])[0]


def make_trained_engineer(directory, **options):
    engineer = InstructionEngineer(directory, device="cpu", **options)
    Trainer(engineer, 1e-2).step_on_texts([PAIR], np.ones(1))
    return engineer


@pytest.mark.parametrize("tuning", TUNINGS)
def test_untrained_engineer_has_the_logits_of_its_base_model(tiny_model, tuning):
    base = load_decoder(tiny_model).compute_logits([PAIR])[0]
    engineer = InstructionEngineer(tiny_model, tuning=tuning, device="cpu", dtype="float32")
    torch.testing.assert_close(compute_logits(engineer), base)


@pytest.mark.parametrize("tuning", ["lora", "probe"])
def test_training_with_tied_embeddings_leaves_base_weights_unchanged(tmp_path, tuning):
    directory = save_tiny_model(tmp_path, tie_word_embeddings=True)
    engineer = InstructionEngineer(directory, tuning=tuning, device="cpu")
    before = {name: weight.clone() for name, weight in engineer.model.state_dict().items()}
    Trainer(engineer, 1e-2).step_on_texts([PAIR], np.ones(1))
    changed_names = [
        name for name, weight in engineer.model.state_dict().items() if not torch.equal(weight, before[name])
    ]
    assert changed_names
    assert all("lora_" in name if tuning == "lora" else name == "lm_head.weight" for name in changed_names)


def test_gradient_with_packed_weights_and_checkpointing_equals_the_reference(tiny_model, monkeypatch):
    monkeypatch.setattr("dspy_l2i.local.loading.select_dtype", lambda device: torch.float32)
    monkeypatch.setattr(Trainer, "_apply_gradients", lambda self: None)
    gradients, passes = [], []
    for dtype, checkpointing in (("float32", False), (None, False), (None, True)):
        engineer = InstructionEngineer(tiny_model, device="cpu", dtype=dtype)
        if checkpointing:
            engineer.model.activation_checkpointing_enable()
        engineer.model.model.layers[0].mlp.register_forward_pre_hook(
            lambda *_, enabled=checkpointing: passes.append(enabled)
        )
        Trainer(engineer).step_on_texts([PAIR, (PAIR[0], [8, 11])], np.array([1.0, -1.0]))
        gradients.append(torch.cat([weight.grad.flatten() for weight in engineer.weights.values()]))
    assert passes == [False, False, True, True]
    assert all((gradient - gradients[0]).norm() < 1e-2 * gradients[0].norm() for gradient in gradients[1:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_full_tuning_in_half_precision_takes_the_float32_step(random_model, dtype):
    steps = []
    for name in ("float32", dtype):
        engineer, output_dtypes = InstructionEngineer(random_model, tuning="full", device="cpu", dtype=name), set()
        layer, before = engineer.model.model.layers[0].mlp, engineer.copy_weights()
        layer.register_forward_hook(lambda _, __, output, dtypes=output_dtypes: dtypes.add(output.dtype))
        Trainer(engineer).step_on_texts([PAIR], np.ones(1))
        assert output_dtypes == {getattr(torch, name)}
        steps.append(torch.cat([(weight - before[key]).flatten() for key, weight in engineer.copy_weights().items()]))
    assert steps[1].count_nonzero() > 0.9 * len(steps[1])
    assert torch.cosine_similarity(*steps, dim=0) > 0.9


def test_gradient_accumulated_over_several_passes_equals_that_of_one_pass(random_model, monkeypatch):
    monkeypatch.setattr(Trainer, "_apply_gradients", lambda self: None)
    engineer, advantages = InstructionEngineer(random_model, dtype="float32"), np.array([1.0, 0.5, 2.0])
    pairs, weights, pass_sizes = [([9, 8], [7, 6]), PAIR, ([5], [6])], list(engineer.weights.values()), []
    logprobs = torch.stack([tokens.mean() for tokens in engineer.decoder.compute_logprobs(pairs)])
    expected = torch.autograd.grad(-logprobs @ torch.tensor(advantages).to(logprobs), weights)
    monkeypatch.setattr("dspy_l2i.aio.trainer.MAX_BACKWARD_TOKENS", 1)
    engineer.model.get_input_embeddings().register_forward_hook(lambda _, args, __: pass_sizes.append(args[0].numel()))
    Trainer(engineer).step_on_texts(pairs, advantages)
    assert pass_sizes == [7, 1, 3]
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=1e-4, rtol=1e-3)


def test_negative_advantage_on_an_unlikely_text_has_a_small_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr(Trainer, "_apply_gradients", lambda self: None)
    engineer, unlikely = InstructionEngineer(tiny_model), (PAIR[0], [2, 2, 2])

    def compute_gradient_norm(advantage):
        engineer.model.zero_grad()
        Trainer(engineer).step_on_texts([unlikely], np.array([advantage]))
        return torch.cat([weight.grad.flatten() for weight in engineer.weights.values()]).norm()

    assert 0 < compute_gradient_norm(-1.0) < 0.01 * compute_gradient_norm(1.0)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_saved_engineer_loads_with_equal_logits_and_proposals(tiny_model, tmp_path, tuning):
    engineer = make_trained_engineer(tiny_model, tuning=tuning)
    engineer.save(tmp_path)
    for loaded in (InstructionEngineer.load(tmp_path, device="cpu"), AIOOptimizer(engineer=tmp_path).engineer):
        torch.testing.assert_close(
            compute_logits(loaded).cpu(),
            compute_logits(engineer),
            atol=0.1 if torch.cuda.is_available() else 1e-4,
            rtol=0,
        )
        assert loaded.propose(fakes.make_word_examples(), 3) == engineer.propose(fakes.make_word_examples(), 3) != []


def test_saved_lora_adapter_loads_with_peft_alone(tiny_model, tmp_path):
    engineer = make_trained_engineer(tiny_model, dtype="float32")
    engineer.save(tmp_path)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model, dtype="float32"), tmp_path)
    torch.testing.assert_close(model(torch.tensor([PAIR[0]])).logits[0, -1], compute_logits(engineer)[0])


def test_loading_with_a_wrong_directory_or_base_raises_load_error(tiny_model, tmp_path):
    with pytest.raises(LoadError, match="not a saved InstructionEngineer"):
        InstructionEngineer.load(tmp_path)
    make_trained_engineer(tiny_model).save(tmp_path / "saved")
    for change in ({"hidden_size": 64}, {"num_hidden_layers": 1}):
        with pytest.raises(LoadError, match="don't fit"):
            InstructionEngineer.load(tmp_path / "saved", base=save_tiny_model(tmp_path / "other", **change))


def test_long_examples_are_truncated_to_the_engineer_context(tiny_model):
    engineer = InstructionEngineer(tiny_model)
    writer_prompt = engineer.fit_prompt(TaskContext(), [Exemplar({"text": "a " * 25_000}, {"answer": "b"})] * 6, 0)
    assert writer_prompt.question.count("Input:") == 6
    assert (
        len(engineer.encode_prompt(writer_prompt)) < load_model(tiny_model).model.config.max_position_embeddings - 200
    )


def test_long_generation_reaches_max_tokens_unless_the_rest_of_the_batch_finished(tiny_model):
    engineer = InstructionEngineer(tiny_model)
    eos_suppression = torch.zeros(engineer.decoder.vocabulary_size)
    eos_suppression[engineer.decoder.tokenizer.eos_token_id] = -1e9
    writer_prompts = [WriterPrompt("What?", stops=())] * 4
    assert [len(row.tokens) for row in engineer.generate(writer_prompts, [eos_suppression] * 4, 70)] == [70] * 4
    assert len(engineer.generate(writer_prompts, [eos_suppression, None, None, None], 70)[0].tokens) == 48
