"""Loading and placement of local models."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import import_utils

from dspy_l2i import LocalLM
from dspy_l2i.errors import SetupError
from dspy_l2i.local import loading
from dspy_l2i.local.loading import load_model
from tests.support.model_families import save_family_model
from tests.support.tiny_model import load_decoder, save_tiny_model


def test_loading_an_unknown_model_raises_setup_error(tmp_path):
    with pytest.raises(SetupError, match=r"Can't load the model .*Hugging Face id or directory"):
        load_model(str(tmp_path / "no" / "such" / "model"))


def test_model_larger_than_memory_is_rejected_before_reading_weights(random_model, tmp_path):
    config = AutoModelForCausalLM.from_pretrained(random_model).config
    config.hidden_size, config.intermediate_size = 2**18, 2**22
    config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"needs about .* GB of memory.*smaller model"):
        load_model(str(tmp_path))


def test_model_with_pickled_weights_is_rejected(random_model, tmp_path):
    loaded = load_decoder(random_model)
    loaded.model.config.save_pretrained(tmp_path)
    loaded.tokenizer.save_pretrained(tmp_path)
    torch.save(loaded.model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="safetensors"):
        load_model(str(tmp_path))


def test_model_larger_than_one_gpu_is_sharded(random_model, monkeypatch):
    config = AutoModelForCausalLM.from_pretrained(random_model).config
    required_bytes = AutoModelForCausalLM.from_config(config).num_parameters() * 2 * loading.MEMORY_FACTOR
    for free_bytes, device_map in (([required_bytes * 2] * 2, "cuda"), ([required_bytes * 0.6] * 2, "auto")):
        monkeypatch.setattr(loading, "get_free_memory", lambda device, free_bytes=free_bytes: free_bytes)
        assert loading._select_device_map(random_model, config, "cuda", 2) == device_map


def test_config_that_names_a_hub_kernel_loads_without_fetching_it(tmp_path, monkeypatch):
    directory, config, use_kernels_calls = save_tiny_model(tmp_path), tmp_path / "config.json", []
    config.write_text(config.read_text().replace("{", '{"attn_implementation": "someone/attention",', 1))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        "transformers.PreTrainedModel.set_use_kernels", lambda self, use, *_: use_kernels_calls.append(use)
    )
    assert loading.load_model(directory).model.config._attn_implementation == "sdpa"
    assert use_kernels_calls == [False]


def test_loading_gpt_neo_requests_no_hub_kernel(tmp_path, monkeypatch):
    directory, requests = save_family_model(tmp_path, "gpt_neo"), []
    monkeypatch.setattr("kernels.get_kernel", lambda name, **options: requests.append(name))
    module = sys.modules["transformers.models.gpt_neo.modeling_gpt_neo"]
    from_pretrained = AutoModelForCausalLM.from_pretrained

    def import_and_load(*args, **options):
        for version in (2, 3, 4):
            getattr(import_utils, f"is_flash_attn_{version}_available").cache_clear()
        module.is_flash_attn_available(kernels_fallback_ok=True)  # the call that importing `module` makes
        return from_pretrained(*args, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", import_and_load)
    assert load_model(directory).model.config.model_type == "gpt_neo"
    assert requests == []


def test_model_with_remote_code_is_rejected_without_running_it(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    custom_config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (directory / "config.json").write_text(json.dumps(custom_config))
    with pytest.raises(SetupError, match="needs no remote code"):
        LocalLM(directory)
    assert not (tmp_path / "ran").exists()
