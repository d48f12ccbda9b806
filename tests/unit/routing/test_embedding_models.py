"""model2vec embedders."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from model2vec import StaticModel
from tokenizers import Tokenizer, models, pre_tokenizers

from dspy_l2i import load
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.routing.embedding import Embedder
from tests.support import fakes
from tests.support.routers import make_router
from tests.unit.routing.test_embedding import make_ticket_router

POTION = "minishlab/potion-base-8M"
WORDS = ["[UNK]", "refund", "invoice", "charge", "parcel", "courier", "box"]


def make_static_model():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return StaticModel(np.array([[0, 0], *[[1, 0]] * 3, *[[0, 1]] * 3], dtype=np.float32), tokenizer)


def make_word_router(embedder):
    return make_router(["Billing.", "Delivery."], WORDS[1:], np.repeat(np.eye(2), 3, axis=1), embedder=embedder)


def test_model_given_by_name_is_served_without_torch(tmp_path):
    make_ticket_router(embedder=POTION).save(path := tmp_path / "router.json")
    script = """
import json, sys, dspy, dspy_l2i
router = dspy_l2i.load(dspy.Predict("text -> answer"), sys.argv[1])
routes = [router.explain(text=text).instructions[0] for text in sys.argv[2:]]
print(json.dumps([routes, sorted({"torch", "transformers", "sentence_transformers", "scipy"} & set(sys.modules))]))
"""
    tickets = ["Refund my card payment.", "Track my parcel.", "Reset my password."]
    output = subprocess.check_output([sys.executable, "-c", script, path, *tickets], timeout=300)
    assert json.loads(output) == [["Billing.", "Delivery.", "Login."], []]


@pytest.mark.filterwarnings("error")
def test_model_object_and_its_directory_are_interchangeable(tmp_path):
    (model := make_static_model()).save_pretrained(tmp_path / "model")
    (router := make_word_router(model)).save(path := tmp_path / "router.json")
    restored = load(fakes.make_program(), path, embedder=tmp_path / "model")
    assert restored.explain(text="my box") == router.explain(text="my box")
    assert restored.explain(text="my box").instructions == ["Delivery."]


def test_concurrent_threads_get_the_vectors_of_their_own_texts():
    embedder, texts = Embedder(POTION), [f"{word} {index} " * 200 for word in WORDS for index in range(30)]
    with ThreadPoolExecutor(8) as pool:
        assert np.allclose(np.vstack(list(pool.map(lambda text: embedder([text]), texts))), embedder(texts), atol=1e-6)


def test_async_call_is_routed(lm):
    prediction = asyncio.run(make_word_router(make_static_model()).acall(text="my box"))
    assert prediction.l2i_route.instructions == ["Delivery."]


def test_text_without_a_known_token_has_a_unit_vector():
    vectors = Embedder(make_static_model())(["", " ", "unknown", "🙂" * 5000, "refund " * 9000])
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)


def test_damaged_model_directory_is_named(tmp_path):
    make_static_model().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=f"Can't load the embedder.*{tmp_path.name}"):
        Embedder(tmp_path).embed_probe()


def test_other_model_without_sentence_transformers_names_the_full_package(tmp_path, monkeypatch):
    make_word_router(fakes.embed_texts).save(path := tmp_path / "router.json")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(LoadError, match=r"sentence_transformers is not installed\. Install dspy-l2i"):
        load(fakes.make_program(), path, embedder=tmp_path)
