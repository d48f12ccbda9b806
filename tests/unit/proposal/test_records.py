"""Fitting of records to the writer's context."""

import random

import pytest

from dspy_l2i.proposal.records import Record, fit_records


def test_record_that_fits_is_complete_however_long():
    document = "word " * 5000
    assert fit_records([Record([("Input", document)], "Failure")], 30_000) == [f"Failure\nInput: {document}"]


def test_later_records_are_dropped_before_any_is_cut():
    assert fit_records([Record([("Input", letter * 100)]) for letter in "abc"], 250) == [
        f"Input: {letter * 100}" for letter in "ab"
    ]


@pytest.mark.parametrize("seed", range(20))
def test_required_records_fit_and_keep_their_short_values(seed):
    rng = random.Random(seed)
    records = [
        Record([("Input", {"page": "x" * rng.randint(0, 9000), "question": f"question {index}"}), ("Output", index)])
        for index in range(rng.randint(1, 8))
    ]
    max_chars, min_count = rng.randint(1000, 12_000), rng.randint(1, len(records))
    texts = fit_records(records, max_chars, min_count)
    assert len(texts) >= min_count
    assert len("\n\n".join(texts)) <= max_chars
    assert all(text.endswith(f"question: question {index}\nOutput: {index}") for index, text in enumerate(texts))
