"""Missing labels, and labels that no output can match."""

import datetime
import enum
import math
from decimal import Decimal
from typing import Any, Literal

import dspy
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic.fields import FieldInfo

from dspy_l2i.errors import MetricError
from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.evaluation.labels import check_labels, get_labels

Department = Literal["billing", "shipping"]


class Priority(enum.Enum):
    LOW = 1
    HIGH = 2


class Ticket(pydantic.BaseModel):
    department: Department
    count: int = 1
    parent: "Ticket | None" = None


def make_example(**labels):
    return dspy.Example(text="a", **labels).with_inputs("text")


def make_fields(**annotations):
    return {name: FieldInfo.from_annotation(annotation) for name, annotation in annotations.items()}


def check_label(label, annotation, *, is_program_signature=True):
    fields = make_fields(answer=annotation)
    check_labels([make_example(answer=label)], fields, is_program_signature=is_program_signature)


@pytest.mark.parametrize("missing", [math.nan, np.float32("nan"), np.datetime64("NaT", "s"), Decimal("sNaN"), None])
def test_missing_value_is_not_a_label(missing):
    assert get_labels(make_example(answer=missing, count=0), make_fields(answer=str)) == {"count": 0}
    with pytest.raises(MetricError, match=r"has no label for \['answer'\]"):
        check_label(missing, str)


@pytest.mark.parametrize("annotation", [Any, str | None, Literal["a", None]])
def test_none_is_a_label_of_an_optional_output(annotation):
    assert get_labels(make_example(answer=None), make_fields(answer=annotation)) == {"answer": None}
    check_label(None, annotation)


def test_chain_of_thought_is_not_a_sufficient_label():
    with pytest.raises(MetricError, match=r"has no label for \['answer'\]"):
        check_labels([make_example(reasoning="a")], make_fields(reasoning=str, answer=str), is_program_signature=True)


def test_second_label_may_be_nan_but_not_an_impossible_none():
    fields = make_fields(answer=str, count=int)
    check_labels([make_example(answer="a", count=math.nan)], fields, is_program_signature=True)
    with pytest.raises(MetricError, match="count=None"):
        check_labels([make_example(answer="a", count=None)], fields, is_program_signature=True)


@pytest.mark.parametrize(
    ("label", "annotation", "allowed"),
    [
        (0, Department, "'billing', 'shipping'"),
        ("returns", Department | None, "'billing', 'shipping'"),
        (["returns", "sales"], Department, "'billing', 'shipping'"),
        (["billing", "returns"], list[Department], "'billing', 'shipping'"),
        ("urgent", Priority, "1, 2"),
        ("abc", int, "int"),
        (2.5, int, "int"),
        (math.inf, int, "int"),
        ([], int, "int"),
        ("1,5", float, "float"),
        (2, bool, "bool"),
        ("01/02/2024", datetime.date, "date"),
        ("a, b", list[str], "list"),
        ([1, 2, 3], tuple[int, int], "tuple"),
        ({"a": "b"}, dict[str, int], "dict"),
        ({"department": "returns"}, Ticket, "Ticket"),
        ({"count": 2}, Ticket, "Ticket"),
    ],
    ids=str,
)
def test_impossible_label_is_refused_unless_forward_may_convert_the_output(label, annotation, allowed):
    with pytest.raises(MetricError) as caught:
        check_label(label, annotation)
    assert f"answer={label!r}" in str(caught.value)
    assert allowed in str(caught.value)
    check_label(label, annotation, is_program_signature=False)


@pytest.mark.parametrize(
    ("label", "annotation", "output"),
    [
        ("Billing ", Department, "billing"),
        (["returns", "billing"], Department, "billing"),
        (1.0, Literal["1", "2"], "1"),
        ("2", Literal[1, 2], 2),
        ("high", Priority, Priority.HIGH),
        ("1,200", int, 1200),
        (np.float32(3), int, 3),
        ("", int | None, None),
        ("yes", bool, True),
        (np.datetime64("2024-05-06"), datetime.date, datetime.date(2024, 5, 6)),
        ('["Billing"]', set[Department], {"billing"}),
        ([], list[str], []),
        (np.array([1, 2]), tuple[int, ...], (1, 2)),
        ('{"department": "Billing"}', Ticket, Ticket(department="billing")),
    ],
    ids=str,
)
def test_label_that_the_metric_can_match_is_accepted(label, annotation, output):
    assert exact_match(make_example(answer=label), dspy.Prediction(answer=output))
    check_label(label, annotation)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.data(), st.sampled_from([int, bool, str, datetime.date, Priority, set[Department], tuple[int, str]]))
def test_every_value_of_the_output_type_is_accepted(data, annotation):
    check_label(data.draw(st.from_type(annotation)), annotation)
