"""Compiling with typed fields, images, special characters and long inputs."""

import datetime
import decimal
from typing import Literal

import dspy
import pydantic
import pytest

from dspy_l2i import AdaInConfig, AIOConfig, load
from tests.support import fakes
from tests.support.programs import compute_answer, look_up, solve_agent_step


@pytest.fixture
def writer_prompts(monkeypatch):
    """Return a list that collects the writer prompts of either optimizer."""
    from dspy_l2i.proposal.prompts import WriterPrompt

    prompts, to_messages = [], WriterPrompt.to_messages

    def record_prompt(self, **options):
        prompts.append(self.question)
        return to_messages(self, **options)

    monkeypatch.setattr(WriterPrompt, "to_messages", record_prompt)
    return prompts


def compile_and_assert_solved(optimizer, student, trainset, script):
    with dspy.context(lm=fakes.make_lm(script)):
        compiled = optimizer.compile(student, trainset=trainset)
    assert compiled.l2i_report.score == 1 > compiled.l2i_report.baseline_score
    return compiled


def test_field_descriptions_and_choices_reach_the_writer_and_are_preserved(make_optimizer, writer_prompts):
    class Task(dspy.Signature):
        text: str = dspy.InputField(desc="a made-up word")
        shelf: int = dspy.InputField()
        answer: str = dspy.OutputField(desc="its other spelling")
        half: Literal["early", "late", "never_seen"] = dspy.OutputField()

    def get_half(text):
        return "early" if text < "n" else "late"

    examples = [
        e.copy(shelf=shelf, half=get_half(e.text)).with_inputs("text", "shelf")
        for shelf, e in enumerate(fakes.make_word_examples(30))
    ]
    compiled = compile_and_assert_solved(
        make_optimizer(),
        dspy.Predict(Task),
        examples,
        lambda p: fakes.format_xml(answer=compute_answer(p), half=get_half(fakes.parse_field(p, "text"))),
    )
    for part in ("a made-up word", "its other spelling", "early, late, never_seen", "\nshelf: ", "\nhalf: "):
        assert part in writer_prompts[0]
    assert compiled.signature.dump_state()["fields"] == Task.dump_state()["fields"]
    assert compiled.signature.fields["half"].annotation == Task.fields["half"].annotation


class Entry(pydantic.BaseModel):
    word: str
    seen: datetime.datetime


class Catalogue(dspy.Signature):
    text: str = dspy.InputField()
    source: pydantic.HttpUrl = dspy.InputField()
    tags: set[str] = dspy.InputField()
    price: decimal.Decimal = dspy.InputField()
    entries: list[Entry] = dspy.OutputField()


def test_pydantic_date_and_url_values_in_demos_survive_a_reload(make_optimizer, writer_prompts, tmp_path):
    timestamp = datetime.datetime(2024, 5, 6, 7, 8)
    other_inputs = {"source": pydantic.HttpUrl("http://127.0.0.1/a"), "tags": {"new"}, "price": decimal.Decimal("1.50")}
    examples = [
        dspy.Example(text=e.text, **other_inputs, entries=[Entry(word=e.answer, seen=timestamp)]).with_inputs(
            "text", *other_inputs
        )
        for e in fakes.make_word_examples(30)
    ]

    def script(prompt):
        return fakes.format_xml(
            entries=fakes.format_xml(item=f"<word>{compute_answer(prompt)}</word><seen>{timestamp.isoformat()}</seen>")
        )

    config = AdaInConfig(demos=2) if make_optimizer is fakes.make_adain else AIOConfig(demos=2)
    compiled = compile_and_assert_solved(make_optimizer(config=config), dspy.Predict(Catalogue), examples, script)
    assert '[{"word": str, "seen": datetime}, ...]' in writer_prompts[0]
    compiled.save(tmp_path / "x.json")
    lm = fakes.make_lm(script)
    for program in (compiled, load(dspy.Predict(Catalogue), tmp_path / "x.json", embedder=fakes.embed_texts)):
        assert program(text="stressed", **other_inputs, lm=lm).entries == [Entry(word="desserts", seen=timestamp)]
    assert lm.engine.prompts[0] == lm.engine.prompts[1]
    assert lm.engine.prompts[0].count("http://127.0.0.1/a") == 3


def add_history(examples):
    return [
        e.copy(history=dspy.History(messages=[{"text": f"hello {index}", "answer": "hi"}])).with_inputs(
            "text", "history"
        )
        for index, e in enumerate(examples)
    ]


def test_history_input_reaches_the_writer(make_optimizer, writer_prompts):
    student = dspy.Predict("text, history: dspy.History -> answer")
    compile_and_assert_solved(make_optimizer(), student, add_history(fakes.make_word_examples(30)), fakes.solve_task)
    assert "hello" in writer_prompts[0]


def test_agent_compile_does_not_mutate_trainset_histories(make_optimizer):
    examples = add_history(fakes.make_word_examples(14))
    compile_and_assert_solved(make_optimizer(), dspy.ReAct("text -> answer", [look_up]), examples, solve_agent_step)
    assert {len(example.history.messages) for example in examples} == {1}


def test_image_bytes_reach_neither_the_writer_nor_the_embedder(make_optimizer, writer_prompts):
    def record_and_embed(texts):
        writer_prompts.extend(texts)
        return fakes.embed_texts(texts)

    examples = [
        e.copy(photo=dspy.Image(f"data:image/png;base64,{fakes.IMAGE_BASE64}")).with_inputs("text", "photo")
        for e in fakes.make_word_examples(30)
    ]
    optimizer = make_optimizer(**{"embedder": record_and_embed} if make_optimizer is fakes.make_adain else {})
    student = dspy.Predict("text, photo: dspy.Image -> answer")
    compile_and_assert_solved(
        optimizer, student, examples, lambda prompt: fakes.solve_task(prompt) if "[image]" in prompt else "No photo."
    )
    assert any("photo: [image]" in text for text in writer_prompts)
    assert not any(fakes.IMAGE_BASE64[:28] in text for text in writer_prompts)


SPECIAL_STRINGS = [
    "{text} {0} {{",
    "}} %s ${x}",
    "<b>bold</b> & <input>",
    "naïve café ñ",
    "日本語 🙂",
    "",
    " ",
    "a\\1\r\nb",
]


def test_special_characters_and_empty_fields_reach_the_writer_verbatim(make_optimizer, writer_prompts):
    examples = [
        e.copy(note=SPECIAL_STRINGS[index % len(SPECIAL_STRINGS)]).with_inputs("note", "text")
        for index, e in enumerate(fakes.make_word_examples())
    ]
    examples[0].note = None
    del examples[1]["note"]
    compile_and_assert_solved(make_optimizer(), dspy.Predict("note, text -> answer"), examples, fakes.solve_task)
    assert sum(f"note: {note}\n" in "".join(writer_prompts) for note in SPECIAL_STRINGS) >= 4


def test_long_documents_are_truncated_for_the_writer_and_not_for_the_task_lm(make_optimizer, writer_prompts):
    document = "Some long report. " * 2800
    examples = [e.copy(document=document).with_inputs("document", "text") for e in fakes.make_word_examples(30)]
    student = dspy.Predict("document, text -> answer")
    compile_and_assert_solved(
        make_optimizer(), student, examples, lambda prompt: fakes.solve_task(prompt) if document in prompt else "Cut."
    )
    assert max(map(len, writer_prompts)) < len(document)
    assert any(f"text: {example.text}" in writer_prompts[0] for example in examples)
