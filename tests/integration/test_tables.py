"""Compiles on DataFrames, Hugging Face datasets and lists of dicts."""

import datasets
import dspy
import pandas as pd
import pytest

from dspy_l2i import Budget
from tests.support import fakes
from tests.support.programs import Pipeline, make_request_examples, solve_pipeline_step

EXAMPLES = fakes.make_word_examples(40)


def make_rows(examples):
    return [{"id": f"customer-{index}", **example.toDict()} for index, example in enumerate(examples)]


def record_compile(trainset, valset):
    """Return the learned instruction and every prompt sent."""
    lm = fakes.make_lm(fakes.solve_or_write)
    with dspy.context(lm=lm):
        optimizer = fakes.make_adain(prompt_model=lm, budget=Budget(calls=80), trainset=trainset)
        compiled = optimizer.compile(fakes.make_program(), valset=valset)
    assert compiled.l2i_report.improved
    return compiled.signature.instructions, sorted(lm.engine.prompts)


@pytest.mark.parametrize("create_table", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_table_with_an_id_column_sends_the_same_prompts_as_examples(create_table):
    rows = make_rows(EXAMPLES)
    expected = record_compile(EXAMPLES[:25], EXAMPLES[25:])
    assert record_compile(create_table(rows[:25]), create_table(rows[25:])) == expected


def test_pipeline_compiles_on_a_frame_with_the_parameters_of_forward():
    frame = pd.DataFrame(make_rows(make_request_examples(EXAMPLES)))
    with dspy.context(lm=fakes.make_lm(solve_pipeline_step)):
        compiled = fakes.make_adain(budget=Budget(calls=300)).compile(Pipeline(), trainset=frame)
        assert compiled(request="please do: abc").answer == "cba"
