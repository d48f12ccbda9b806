"""The route that a prediction reports, and the labels of neighbours."""

import asyncio
import copy

import cloudpickle
import dspy
import numpy as np
import pytest

from tests.support import fakes
from tests.support.routers import (
    DOUBLE_INSTRUCTION,
    make_router,
    make_two_route_router,
    make_voting_lm,
    make_voting_router,
)

pytestmark = pytest.mark.usefixtures("lm")
EXAMPLES = fakes.make_mixed_examples(20)
LABELS = {"answer": ["word"] * 20 + ["number"] * 20}


@pytest.mark.parametrize("is_async", [False, True])
def test_prediction_has_its_route_outside_its_fields(is_async):
    router = make_two_route_router()
    prediction = asyncio.run(router.acall(text="21")) if is_async else router(text="21")
    assert prediction.l2i_route == router.explain(text="21")
    assert (prediction.l2i_route.winner, prediction.l2i_route.instructions) == (1, [DOUBLE_INSTRUCTION])
    assert prediction.toDict() == {"answer": "42"}


@pytest.mark.parametrize("copy_value", [copy.deepcopy, lambda value: cloudpickle.loads(cloudpickle.dumps(value))])
def test_prediction_is_copied_with_its_route_and_signature(copy_value):
    prediction = copy_value(make_two_route_router()(text="21"))
    signature = prediction.completions.signature
    assert (prediction.answer, prediction.l2i_route.winner) == ("42", 1)
    assert (signature.instructions, signature.signature) == (DOUBLE_INSTRUCTION, "text -> answer")


def test_voted_prediction_names_the_voter_whose_answer_won():
    replies = [f"<answer>{answer}</answer>" for answer in ("a", "b", "b")]
    prediction = make_voting_router([9, 8, 7])(text="same", lm=make_voting_lm(replies))
    assert (prediction.answer, prediction.l2i_route.rows, prediction.l2i_route.winner) == ("b", [0, 1, 2], 1)
    assert "The answer is that of [1]." in str(prediction.l2i_route)


def test_route_of_an_inner_predictor_is_in_the_trace():
    program = dspy.ChainOfThought("text -> answer")
    program.predict = make_two_route_router()
    with dspy.context(trace=(trace := [])):
        program(text="drawer")
    assert [prediction.l2i_route.winner for _, _, prediction in trace] == [0]


def test_neighbours_have_the_labels_of_a_shortlist():
    choice = make_two_route_router(labels=LABELS).explain(text="4021")
    assert [neighbour.labels for neighbour in choice.neighbours] == [{"answer": "number"}] * 6
    assert "answer 'number'" in str(choice)


def test_neighbours_have_the_outputs_of_stored_demos():
    router = make_two_route_router(shots=1, examples=[example.toDict() for example in EXAMPLES])
    neighbours = router.explain(text="4021").neighbours
    assert [each.labels for each in neighbours] == [{"answer": EXAMPLES[each.example].answer} for each in neighbours]


def test_neighbours_have_no_labels_if_the_router_stores_none():
    assert [each.labels for each in make_two_route_router().explain(text="4021").neighbours] == [{}] * 6


def test_single_instruction_lists_the_unscored_neighbours_that_decide_its_shortlist():
    scores = [[1] * 20 + [np.nan] * 20]
    router = make_router([""], [example.text for example in EXAMPLES], scores, mode="single", labels=LABELS)
    choice = router.explain(text="4021")
    assert {neighbour.labels["answer"] for neighbour in choice.neighbours} == set(choice.labels["answer"]) == {"number"}
