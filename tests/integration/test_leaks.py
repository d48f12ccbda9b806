"""Training text and metric feedback are removed from proposed instructions."""

import dspy
import pytest

from dspy_l2i import InstructionEngineer
from tests.support import fakes

LEAKS = [
    "Reverse it, as Zorblatt asked.",
    "Zorblatt wants it reversed.",
    "Reverse it and copy in z.blatt@example.org too.",
    "Reverse it, for the PARCEL came, soaked through again.",
    "Reverse it and quote 555-0134-22.",
]


def make_sensitive_examples():
    text = "hi it is Zorblatt z.blatt@example.org 555-0134-22 and the parcel came soaked through again"
    texts = [f"{text} {example.text}" for example in fakes.make_word_examples()]
    return [dspy.Example(text=text, answer=text[::-1]).with_inputs("text") for text in texts]


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.usefixtures("lm")
def test_training_text_copied_by_the_writer_is_removed(leak):
    compiled = fakes.make_adain_with_writer(lambda prompt: f"Just reverse the text. {leak}").compile(
        fakes.make_program(), trainset=make_sensitive_examples()
    )
    assert fakes.get_instruction(compiled) == "Just reverse the text."


@pytest.mark.usefixtures("lm")
def test_training_text_copied_by_the_engineer_is_removed(tiny_model, monkeypatch):
    write = InstructionEngineer.generate

    def write_with_leaks(self, *args):
        rows = write(self, *args)
        for index, row in enumerate(rows):
            row.text += f". {LEAKS[index % len(LEAKS)]}"
        return rows

    monkeypatch.setattr(InstructionEngineer, "generate", write_with_leaks)
    report = fakes.make_aio(tiny_model).compile(fakes.make_program(), trainset=make_sensitive_examples()).l2i_report
    assert report.improved
    texts = [candidate.instruction for candidate in report.candidates]
    proposed = InstructionEngineer(tiny_model).propose(make_sensitive_examples(), n=5)
    assert proposed
    assert all(len(text.split()) <= 7 for text in texts + proposed)


@pytest.mark.usefixtures("lm")
def test_metric_feedback_copied_by_the_writer_is_removed():
    def metric(example, prediction):
        return dspy.Prediction(score=0.5 * (prediction.answer == example.answer), feedback="Ask u31@acme.example")

    optimizer = fakes.make_adain_with_writer(
        lambda prompt: "Just reverse the text." + " Mail u31@acme.example now." * ("u31@" in prompt), metric=metric
    )
    report = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples()).l2i_report
    assert all("@" not in candidate.instruction for candidate in report.candidates)
    assert "had private text of the examples removed" in str(report)
