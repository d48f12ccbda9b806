"""The default embedder, embedder directories and embedder functions."""

import shutil

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInOptimizer, load
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.routing.embedding import DEFAULT_EMBEDDER, Embedder, render_input
from tests.support import fakes
from tests.support.routers import DOUBLE_INSTRUCTION, make_router
from tests.support.tiny_model import WORDS, save_tiny_encoder

TICKETS = {
    "Billing.": [
        "I was charged twice for my order.",
        "Why is my invoice higher this month?",
        "Please refund the last payment.",
        "My card was declined at checkout.",
        "How much does the yearly plan cost?",
        "There is a fee on my bill that I don't recognise.",
    ],
    "Delivery.": [
        "My parcel has not arrived yet.",
        "When will the courier come?",
        "The package was left at the wrong address.",
        "Can I track my shipment?",
        "The box came late and was damaged in transit.",
        "Do you deliver to other countries?",
    ],
    "Login.": [
        "I forgot my password.",
        "I can't sign in to my account.",
        "The verification code doesn't work.",
        "How do I change my user name?",
        "My account is locked after three attempts.",
        "The app logs me out all the time.",
    ],
}
TRANSLATED_TICKETS = {  # model-labelled, like the tickets
    "Billing.": [
        "Die Rechnung ist zu hoch.",
        "Quiero un reembolso del pago.",
        "我被重复收费了。",
        "Верните мне деньги.",
    ],
    "Delivery.": [
        "Mein Paket ist nicht angekommen.",
        "Où est mon colis ?",
        "我的包裹还没有到。",
        "荷物がまだ届きません。",
    ],
    "Login.": ["Ich habe mein Passwort vergessen.", "No puedo iniciar sesión.", "我忘记了密码。", "نسيت كلمة المرور."],
}


def make_ticket_router(signature="text -> answer", embedder=DEFAULT_EMBEDDER, template="{}"):
    texts = [template.format(text) for group in TICKETS.values() for text in group]
    return make_router(TICKETS, texts, np.repeat(np.eye(3), 6, axis=1), dspy.Predict(signature), embedder)


def test_default_embedder_routes_other_languages_by_english_examples(tmp_path):
    make_ticket_router().save(tmp_path / "x.json")
    router = load(fakes.make_program(), tmp_path / "x.json")
    for instruction, texts in TRANSLATED_TICKETS.items():
        assert [router.explain(text=text).instructions for text in texts] == [[instruction]] * len(texts)


def test_default_embedder_routes_long_inputs():
    router = make_ticket_router()
    for instruction, texts in TRANSLATED_TICKETS.items():
        document = " ".join(texts * 600)
        assert len(document.encode()) > 50_000
        assert router.explain(text=document).instructions == [instruction]


@pytest.mark.parametrize("position", ["before", "after"])
def test_default_embedder_routes_by_a_question_at_either_end_of_a_long_text(position):
    notice = "This message and its attachments are confidential and meant for the named recipient. " * 600
    template = f"{{}} {notice}" if position == "before" else f"{notice} {{}}"
    router = make_ticket_router(template=template)
    new_tickets = {
        "Billing.": "Refund my card payment.",
        "Delivery.": "Track my parcel.",
        "Login.": "Reset my password.",
    }
    assert [router.explain(text=template.format(text)).instructions[0] for text in new_tickets.values()] == list(
        new_tickets
    )


def test_embedder_with_packed_weights_returns_the_reference_vectors():
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(DEFAULT_EMBEDDER).encode(TICKETS["Login."], normalize_embeddings=True)
    assert np.allclose(Embedder(DEFAULT_EMBEDDER)(TICKETS["Login."])[:, :384] * 2**0.5, expected, atol=2e-3)


def test_word_is_more_similar_to_another_word_than_to_a_number():
    word, other, number = Embedder(DEFAULT_EMBEDDER)(["quantity", "giraffe", "12 40"])
    assert word @ other > word @ number


def test_default_embedder_returns_batch_independent_unit_vectors_for_any_text():
    texts = ["", " \n", "\ud83d broken", "🙂" * 5000, "x" * 100_000, "My parcel has not arrived yet."]
    vectors = Embedder(DEFAULT_EMBEDDER)([render_input({"text": text}) for text in texts])
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.allclose(vectors[-1], Embedder(DEFAULT_EMBEDDER)(texts[-1:])[0], atol=1e-5)


def test_short_field_between_two_documents_reaches_the_embedder():
    def add_documents(items):
        return [e.copy(first="a " * 3000, last="b " * 9000).with_inputs("first", "text", "last") for e in items]

    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        optimizer = fakes.make_adain(embedder=lambda texts: [[sum(map(str.isdigit, text)), 0.1] for text in texts])
        optimizer.options.candidates = [DOUBLE_INSTRUCTION]
        compiled = optimizer.compile(
            dspy.Predict("first, text, last -> answer"), trainset=add_documents(fakes.make_mixed_examples(30))
        )
    assert compiled.l2i_report.score == 1


def test_moved_or_changed_embedder_directory_is_detected_on_load(tiny_model, tmp_path):
    from dspy_l2i.routing.embedding import _load_model

    directory, path = save_tiny_encoder(tmp_path / "model", tiny_model, 0), tmp_path / "x.json"
    router = make_router(["One.", "Two."], WORDS[:6], np.repeat(np.eye(2), 3, axis=1), embedder=directory)
    router.save(path)
    router.save(tmp_path / "whole", save_program=True)
    choice = router.explain(text="copy words")
    shutil.move(directory, tmp_path / "moved")
    _load_model.cache_clear()  # as in a new process
    with pytest.raises(LoadError, match="embedder is missing"):
        load(fakes.make_program(), path)
    assert load(fakes.make_program(), path, embedder=tmp_path / "moved").explain(text="copy words") == choice
    save_tiny_encoder(directory, tiny_model, 1)
    with pytest.raises(LoadError, match="other vectors"):
        load(fakes.make_program(), path)
    with pytest.raises(LoadError, match="other vectors"):
        dspy.load(tmp_path / "whole", allow_pickle=True)


def test_different_dspy_embedders_have_different_probes():
    first, second = (
        Embedder(dspy.Embedder(lambda texts, sign=sign: sign * fakes.embed_texts(texts))) for sign in (1, -1)
    )
    assert first.embed_probe() @ second.embed_probe() == pytest.approx(-1)


@pytest.mark.parametrize("embedder", [3, "", lambda texts: [1.0, 2.0], lambda texts: [[np.nan]], lambda texts: "no"])
def test_invalid_embedder_is_rejected_before_any_call(embedder):
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_or_write))), pytest.raises(SetupError, match="embedder"):
        AdaInOptimizer(embedder=embedder).compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert not lm.engine.prompts
