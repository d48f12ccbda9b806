"""DataFrames, Hugging Face datasets and lists of dicts, as `trainset`, `valset` and `devset` read them."""

import io
import itertools
import math
from typing import TYPE_CHECKING, Literal

import datasets
import dspy
import numpy as np
import pandas as pd
import PIL.Image
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_l2i.errors import MetricError, SetupError
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.search.planning import load_examples
from tests.support import fakes
from tests.support.programs import Pipeline, look_up

if TYPE_CHECKING:
    from decimal import Decimal

SENTIMENT = datasets.ClassLabel(names=["negative", "positive"])


def score_anything(example, prediction):
    return 1


def load(source, program="text -> answer", metric=None):
    program = dspy.Predict(program) if isinstance(program, str) else program
    return load_examples(source, "trainset", [program], Metric(metric))[0]


def load_dicts(*args, **options):
    return [example.toDict() for example in load(*args, **options)]


def make_dataset(columns, **features):
    dataset = datasets.Dataset.from_dict(columns)
    return datasets.Dataset.from_dict(columns, features=datasets.Features(dataset.features | features))


def make_signature(annotation, *, is_input):
    fields = {"text": (annotation if is_input else str, dspy.InputField())}
    return dspy.Signature(fields | {"answer": (str if is_input else annotation, dspy.OutputField())})


ROWS = st.lists(
    st.fixed_dictionaries(
        {"text": st.text(min_size=1), "count": st.integers(-(2**62), 2**62), "answer": st.booleans()}
    ),
    min_size=1,
    max_size=6,
)


@settings(max_examples=10)
@given(ROWS)
def test_every_container_of_the_same_rows_gives_the_same_examples(rows):
    frame, dataset = pd.DataFrame(rows), datasets.Dataset.from_list(rows)
    shuffled_index = frame.set_axis([f"row {index % 2}" for index in range(len(rows))])
    sources = [rows, iter(rows), frame, shuffled_index, frame.convert_dtypes(), frame.astype("category"), dataset]
    sources += [frame.set_index("text"), frame.set_index("text", drop=False), frame.set_index(["text", "count"])]
    sources += [dataset.with_format("numpy", columns=["count"]), dataset.with_format("pandas")]
    sources += [dataset.to_iterable_dataset(), [dict(row) for _, row in frame.iterrows()]]
    program = dspy.Predict("text, count: int -> answer: bool")
    for source in sources:
        examples = load(source, program)
        assert [example.toDict() for example in examples] == rows
        assert {tuple(sorted(example.inputs().keys())) for example in examples} == {("count", "text")}
        assert {type(value) for example in examples for value in example.values()} == {str, int, bool}


def test_extra_columns_reach_a_custom_metric_but_are_no_labels_of_the_default():
    frame = pd.DataFrame({"id": [7], "text": ["a"], "answer": ["b"], "base": ["c"]})
    assert load_dicts(frame) == [{"text": "a", "answer": "b"}]
    assert load_dicts(frame, metric=score_anything) == [{"id": 7, "text": "a", "answer": "b", "base": "c"}]


def test_csv_with_empty_cells_sends_no_nan():
    class Task(dspy.Signature):
        title: str = dspy.InputField()
        body: str = dspy.InputField()
        age: int | None = dspy.InputField()
        language: str = dspy.InputField(default="en")
        code: str = dspy.OutputField()
        city: str | None = dspy.OutputField()

    frame = pd.read_csv(io.StringIO("title,body,age,language,code,city\n,b,30,,12,\nt,c,,fr,,Rome\n"))
    assert repr(load_dicts(frame, dspy.Predict(Task))) == repr(
        [
            {"title": "", "body": "b", "age": 30, "language": "en", "code": 12, "city": None},
            {"title": "t", "body": "c", "age": None, "language": "fr", "city": "Rome"},
        ]
    )


def test_parquet_arrays_and_float32_become_built_in_values():
    frame = pd.DataFrame({"text": [[{"tags": ["a"]}]], "weight": np.float32([0.1]), "answer": [[1, 2]]})
    frame = pd.read_parquet(io.BytesIO(frame.to_parquet()))
    assert isinstance(frame.answer[0], np.ndarray)
    expected = [{"text": [{"tags": ["a"]}], "weight": 0.1, "answer": [1, 2]}]
    for source in (frame, datasets.Dataset.from_pandas(frame)):
        assert repr(load_dicts(source, "text: list[dict], weight: float -> answer: list[int]")) == repr(expected)


class Order(pydantic.BaseModel):
    quantity: int


@pytest.mark.parametrize(
    ("annotation", "cell", "expected"),
    [
        (Order, {"quantity": 2}, Order(quantity=2)),
        (Order, '{"quantity": 2}', Order(quantity=2)),
        (list[str], "['a', 'b']", ["a", "b"]),
        (str, "['a', 'b']", "['a', 'b']"),
        (str, 12, "12"),
        (int, "12", 12),
        (int, "twelve", "twelve"),
        (dspy.History, {"messages": [{"text": "a"}]}, dspy.History(messages=[{"text": "a"}])),
    ],
)
def test_input_cell_is_converted_to_the_type_of_its_field(annotation, cell, expected):
    program = dspy.Predict(make_signature(annotation, is_input=True))
    assert load([{"text": cell, "answer": "b"}], program)[0].text == expected


def test_image_feature_becomes_a_dspy_image():
    dataset = datasets.Dataset.from_dict({"text": [PIL.Image.new("RGB", (2, 2))], "answer": ["b"]})
    program = dspy.Predict(make_signature(dspy.Image, is_input=True))
    assert load(dataset, program)[0].text.url.startswith("data:image/png;base64,")
    with pytest.raises(SetupError, match="image input is invalid"):
        load([{"text": "cat.png", "answer": "b"}], program)


@pytest.mark.parametrize(
    ("annotation", "feature", "cell", "expected"),
    [
        (str, SENTIMENT, 1, "positive"),
        (Literal["negative", "positive"], SENTIMENT, 0, "negative"),
        (list[str], datasets.List(SENTIMENT), [1, 0], ["positive", "negative"]),
        (dict, {"tags": datasets.List(SENTIMENT)}, {"tags": [1, -1]}, {"tags": ["positive", None]}),
        (list[dict], datasets.LargeList({"tag": SENTIMENT}), [{"tag": 0}], [{"tag": "negative"}]),
        (int, SENTIMENT, 1, 1),
        (list[Literal[0, 1]], datasets.List(SENTIMENT), [1], [1]),
        (int, datasets.ClassLabel(names=["1", "2", "3"]), 0, "1"),
        (bool, datasets.ClassLabel(names=["yes", "no"]), 0, "yes"),
    ],
)
def test_class_label_gives_its_name_unless_the_output_holds_only_indices(annotation, feature, cell, expected):
    dataset = make_dataset({"text": ["a"], "answer": [cell]}, answer=feature)
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()):
        assert load(source, dspy.Predict(make_signature(annotation, is_input=False)))[0].answer == expected


def test_class_names_that_are_not_booleans_are_refused_for_a_boolean_output():
    feature = datasets.ClassLabel(names=["entailment", "not_entailment"])
    with pytest.raises(MetricError, match="answer='entailment' can never match"):
        load(make_dataset({"text": ["a"], "answer": [0]}, answer=feature), "text -> answer: bool")


def test_dataset_keeps_its_transform_and_its_selection():
    dataset = make_dataset({"text": ["a", "b"], "answer": [0, 1]}, answer=SENTIMENT).select([1])
    dataset = dataset.with_transform(lambda batch: {**batch, "text": [text.upper() for text in batch["text"]]})
    assert load_dicts(dataset) == [{"text": "B", "answer": "positive"}]


class KeywordPipeline(Pipeline):
    def __init__(self):
        self.pick, self.solve = dspy.Predict("request -> word"), dspy.ChainOfThought("word, text -> answer")

    def forward(self, **inputs):
        return self.solve(word=self.pick(request=inputs["request"]).word, text=inputs["text"])


class OptionalParameters(Pipeline):
    def forward(self, request: "Decimal", *, text="", style="short", answer=None):
        return super().forward(request)


class AsyncProgram(dspy.Module):
    def __init__(self):
        self.solve = fakes.make_program()

    async def aforward(self, request):
        return await self.solve.acall(text=request)


@pytest.mark.parametrize(
    ("make_program", "expected"),
    [
        (lambda: dspy.ChainOfThought("text -> answer"), ["text"]),
        (lambda: dspy.ReAct("text -> answer", tools=[look_up]), ["text"]),
        (lambda: dspy.BestOfN(Pipeline(), 2, score_anything, 1), ["request"]),
        (lambda: dspy.Refine(fakes.make_program(), 2, score_anything, 1), ["text"]),
        (Pipeline, ["request"]),
        (KeywordPipeline, ["request", "text"]),
        (OptionalParameters, ["request", "text"]),
        (AsyncProgram, ["request"]),
    ],
)
def test_inputs_are_those_of_the_whole_program(make_program, expected):
    row = {"request": "a", "text": "b", "word": "c", "history": "d", "answer": "e"}
    assert load([row], make_program())[0].inputs().keys() == expected


UNLABELLED = make_dataset({"text": ["a", "b", "c"], "answer": [1, -1, -1]}, answer=SENTIMENT)


@pytest.mark.parametrize(
    ("source", "program", "message"),
    [
        (pd.DataFrame({"Text": ["a"], "answer": ["b"]}), "text -> answer", r"inputs \['text'\].*\['Text', 'answer'\]"),
        (pd.DataFrame([["a", "b"]]), "text -> answer", r"inputs \['text'\].*\['0', '1'\]"),
        ([{"text": "a", "answer": "b"}], "text, title -> answer", r"inputs \['title'\]"),
        ([{"text": "a", "answer": "b"}], Pipeline(), r"inputs \['request'\]"),
        ([{"other": "a", "answer": "b"}], KeywordPipeline(), r"inputs \['request', 'text'\]"),
        ([{"text": "a", "label": "b"}], "text -> answer", r"outputs \['answer'\].*\['text', 'label'\]"),
        ([{"text": "a", "n": "1", "answer": "b"}, {"text": "a", "answer": "b"}], "text, n -> answer", "1.*input 'n'"),
        ([{"text": "a", "n": math.nan, "answer": "b"}], "text, n: int -> answer", "empty cell for the input 'n'"),
        (pd.DataFrame({"text": ["a", None], "answer": ["b", "c"]}), "text -> answer", "Row 1 .*no input in"),
        (pd.DataFrame({"text": ["a", "b"], "answer": [None, "c"]}), "text -> answer", r"Row 0 .*no label.*1 of 2"),
        ([{"id": 1, "request": "a", "answer": None}], Pipeline(), r"no label in \['answer'\]"),
        (UNLABELLED, "text -> answer", r"Row 1 .*ClassLabel of -1.*2 of 3"),
        (UNLABELLED, "text -> answer: int", "ClassLabel of -1"),
        (UNLABELLED, "text -> answer: Optional[str]", "ClassLabel of -1"),
        (datasets.DatasetDict(train=UNLABELLED), "text -> answer", r"splits \['train'\].*trainset=dataset\['train'\]"),
        (pd.DataFrame([["a", "b", "c"]], columns=["text", "text", "answer"]), "text -> answer", "columns named 'text'"),
        ([{"text": "a"}, ("a", "b")], "text -> answer", r"trainset\[1\] has the type tuple"),
        ({"text": ["a"], "answer": ["b"]}, "text -> answer", "must be a list of.*not dict"),
        (pd.DataFrame(columns=["text", "answer"]), "text -> answer", "trainset is empty"),
    ],
)
def test_unusable_table_raises_with_the_cause(source, program, message):
    with pytest.raises(SetupError, match=message):
        load(source, program)


def test_endless_iterator_of_dicts_is_refused(monkeypatch):
    for module in ("planning", "splitting"):
        monkeypatch.setattr(f"dspy_l2i.search.{module}.MAX_EXAMPLES", 100)
    with pytest.raises(SetupError, match="limit of 100 examples"):
        load(itertools.repeat({"text": "a", "answer": "b"}))


def test_class_label_of_minus_one_is_refused_under_a_custom_metric_too():
    with pytest.raises(SetupError, match="ClassLabel of -1"):
        load(UNLABELLED, metric=score_anything)
    assert len(load(UNLABELLED.remove_columns("answer"), metric=score_anything)) == 3
