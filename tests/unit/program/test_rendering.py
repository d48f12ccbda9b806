"""Conversion of field values to text."""

import dataclasses
import enum

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.program.rendering import compute_hash, normalize, render_fields, render_value
from tests.support import fakes


def test_nested_image_is_omitted_from_text_but_changes_the_hash():
    @dataclasses.dataclass
    class Page:
        scan: dspy.Image

    class Album(pydantic.BaseModel):
        scans: list[dspy.Image]

    def make_image_containers(data):
        image = dspy.Image(f"data:image/png;base64,{data}")
        chat = dspy.History(messages=[{"photo": image}])
        return [[image], Page(image), Album(scans=[image]), chat, f"See {image}", image.url, data.encode()]

    for first, second in zip(
        make_image_containers(fakes.IMAGE_BASE64), make_image_containers(fakes.IMAGE_BASE64[4:]), strict=True
    ):
        assert len(render_value(first)) < 60
        assert compute_hash(normalize(first)) != compute_hash(normalize(second))


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("first", "second"),
    [("Café.", " cafe\u0301"), (3, "3.0"), (".5", 0.50), (True, "true"), (Colour.RED, "Red"), ({"a": None}, {})],
)
def test_values_that_differ_in_notation_normalize_equal(first, second):
    assert normalize(first) == normalize(second)


@pytest.mark.parametrize(
    ("first", "second"), [(".5", "5"), ("-1", "1"), (10, 1), ("?", "!"), ("C++", "C"), ("1,5", "15")]
)
def test_different_values_normalize_unequal(first, second):
    assert normalize(first) != normalize(second)


@given(st.dictionaries(st.sampled_from("abc"), st.text(max_size=400) | st.lists(st.integers())), st.integers(1, 200))
def test_rendered_fields_are_truncated_to_about_the_limit(values, limit):
    assert len(render_fields(values, limit)) <= limit + 12 * len(values)
