"""The default metric, and the keys of inputs and votes, which share its normalization."""

import datetime
import enum
import json
import math
import unicodedata
from decimal import Decimal

import dspy
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.program.rendering import compute_hash, compute_input_key, normalize, render_value
from dspy_l2i.routing.likelihood import compute_answer_key

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.dates(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Invoice(pydantic.BaseModel):
    total: float
    due: datetime.date | None = None
    currency: str = "EUR"


class NAType:
    """Like pandas.NA, a value without a truth value."""

    def __bool__(self):
        raise TypeError("boolean value of NA is ambiguous")


class NaTType(datetime.datetime):
    """Like pandas.NaT, a datetime whose components are NaN."""

    year = month = day = hour = minute = second = microsecond = math.nan


MISSING_VALUES = [
    *(float_type("nan") for float_type in (float, np.float16, np.float32, np.longdouble, Decimal)),
    np.datetime64("NaT", "ns"),
    np.timedelta64("NaT", "ns"),
    NAType(),
    NaTType(1, 1, 1),
]
EQUAL_TEXTS = [
    ("Paris", " paris. "),
    ("Paris", '**"Paris"**.'),
    ("it's", "it\u2019s"),
    ('say "no" now', "say \u201cno\u201d now"),
    ("1-2", "1\u20132"),
    ("-3", "\u22123"),
    ("a b", "a\u00a0\r\nb"),
    ("ab", "\ufeffa\u200bb"),
    ("Café", "cafe\u0301"),
    ("AB1", "\uff21\uff22\uff11"),
    ("ガス", "\uff76\uff9e\uff7d\uff61"),
    ("fine", "\ufb01ne\u2026"),
]
DISTINCT_TEXTS = [
    ("3.10", "3.1"),
    ("007", "7"),
    ("x²", "x2"),
    ("1½", "11/2"),
    ("C", "C#"),
    ("C", "C++"),
    ("A", "A*"),
    (".5", "5"),
    (".NET", "net"),
    ("5'", '5"'),
    ("-3", "3"),
    ("?", "!"),
    ("1,5", "15"),
    ("[1, 2]", "1"),
    ("résumé", "resume"),
    (None, "None"),
]


def is_match(label, output):
    return exact_match(dspy.Example(text="", answer=label).with_inputs("text"), dspy.Prediction(answer=output))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(*pair, True) for pair in EQUAL_TEXTS] + [(*pair, False) for pair in DISTINCT_TEXTS],
)
def test_metric_votes_and_input_keys_agree_on_text(first, second, expected):
    assert is_match(first, second) is is_match(second, first) is expected
    assert (compute_answer_key({"answer": first}) == compute_answer_key({"answer": second})) is expected
    assert (compute_input_key({"text": first}) == compute_input_key({"text": second})) is expected


@pytest.mark.parametrize(
    ("label", "output"),
    [
        (1, True),
        ("No", False),
        (True, "true"),
        (np.True_, 1),
        (3, "3.0"),
        ("1,200", 1200),
        (1200, "1\u202f200."),
        ("3.10", 3.1),
        (np.float32(0.1), 0.1),
        (float(np.float32(0.1)), "0.1"),
        (0.1 + 0.2, 0.3),
        (Decimal("1.50"), 1.5),
        ("red", Color.RED),
        ("2", Color.BLUE),
        (Color.RED, "Red"),
        (" 2024-05-06", datetime.date(2024, 5, 6)),
        (np.datetime64("2024-05-06", "ns"), datetime.date(2024, 5, 6)),
        (datetime.datetime(2024, 5, 6), "2024-05-06"),
        ('{"total": "1,200", "due": "2024-05-06"}', Invoice(total=1200, due=datetime.date(2024, 5, 6))),
        ({"total": 1, "due": math.nan}, Invoice(total=1)),
        ([Invoice(total=1), Invoice(total=2)], Invoice(total=2)),
        ("print(1)", dspy.Code(code="print(1)")),
        (np.array([0.1, 0.2], dtype=np.float32), [0.1, 0.2]),
        ("['a', 'b']", ["A", "b"]),
        ("['a' 'b']", ["a", "b"]),
        ({"a", "B"}, ["b", "A"]),
        (["b", "a"], {"a", "b"}),
        (["car", "auto"], "Auto"),
        (np.array([1, 2]), 2),
        ("", None),
    ],
)
def test_label_of_another_type_matches(label, output):
    assert is_match(label, output) is True


@pytest.mark.parametrize(
    ("label", "output"),
    [
        (2, True),
        ("maybe", False),
        ("0,500", 500),
        ("3.0", "3"),
        (2**63, 2**63 + 1),
        (0.5, 0.50000001),
        (np.float32(0.1), 1e300),
        (100, "10²"),
        ("red", Color.BLUE),
        (datetime.datetime(2024, 5, 6, 7), datetime.date(2024, 5, 6)),
        ({"total": 1}, Invoice(total=1, currency="USD")),
        ("abc", {}),
        (["a", "b"], ["b", "a"]),
        (["a", "b"], ["a"]),
        ({"a"}, ["a", "b"]),
        ([None], ["None"]),
        (0, None),
    ],
)
def test_different_value_does_not_match(label, output):
    assert is_match(label, output) is False


def test_chain_of_thought_is_not_compared():
    example = dspy.Example(text="", reasoning="first", answer="a").with_inputs("text")
    assert exact_match(example, dspy.Prediction(reasoning="second", answer="a"))


@pytest.mark.parametrize("missing", MISSING_VALUES, ids=lambda value: type(value).__name__)
def test_missing_value_is_skipped_rendered_and_hashed(missing):
    example = dspy.Example(text="", answer="a", note=missing).with_inputs("text")
    assert exact_match(example, dspy.Prediction(answer="a", note="b"))
    for nested in ([missing], np.array([missing], dtype=object)):
        assert is_match(nested, [None])
        assert render_value({"items": nested}) == '{"items": [null]}'
        assert compute_hash(nested) != compute_hash(["a"])
        assert compute_input_key(nested) == compute_input_key([None])


def test_hash_of_nan_is_that_of_stored_run_directories():
    assert compute_hash(math.nan) == compute_hash(np.float32("nan")) != compute_hash(None)


@pytest.mark.parametrize(
    ("first", "second"),
    [(3, "3.0"), (".5", 0.5), (True, "true"), (Decimal("10.0"), 10), (-0.0, 0), ({"a", "B"}, {"A", "b"})],
)
def test_input_key_ignores_notation(first, second):
    assert normalize(first) == normalize(second)


def test_votes_compare_text_as_text_and_numbers_as_numbers():
    assert compute_answer_key({"answer": "3.0"}) != compute_answer_key({"answer": "3"})
    assert compute_answer_key({"answer": Decimal("3.10")}) == compute_answer_key({"answer": Decimal("3.1")})


@quick
@given(json_values, json_values)
def test_every_value_matches_itself_and_no_pair_raises(first, second):
    assert is_match(first, first)
    assert isinstance(is_match(first, second), bool)
    assert compute_input_key(first)


@quick
@given(st.lists(json_values, max_size=3))
def test_json_text_matches_its_value(items):
    assert is_match(json.dumps(items, default=str), items)


@quick
@given(st.text(), st.sampled_from(["NFC", "NFD"]))
def test_unicode_form_and_padding_are_ignored(text, form):
    assert is_match(f"\ufeff {unicodedata.normalize(form, text)}\n", text)


@quick
@given(st.integers(), st.integers())
def test_integers_match_only_if_equal(first, second):
    assert is_match(f"{first:,}", first)
    assert is_match(first, str(second)) is (first == second)
