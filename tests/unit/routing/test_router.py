"""`InstructionRouter` in routed mode."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dspy
import numpy as np
import pytest

from dspy_l2i.errors import SetupError
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.routing.embedding import Embedder, render_input
from dspy_l2i.routing.routes import Routes
from dspy_l2i.routing.table import RoutingTable
from tests.support import fakes
from tests.support.routers import (
    DOUBLE_INSTRUCTION,
    REVERSE_INSTRUCTION,
    collect_stream,
    make_router,
    make_two_route_router,
)

pytestmark = pytest.mark.usefixtures("lm")


def test_router_selects_an_instruction_per_input_with_one_call(lm):
    router, examples = make_two_route_router(), fakes.make_mixed_examples(10, seed=1)
    assert [router(text=example.text).answer for example in examples] == [example.answer for example in examples]
    assert len(lm.engine.prompts) == len(examples)
    assert router.signature.instructions == fakes.make_program().signature.instructions


def test_explain_returns_neighbours_and_choice_without_a_call(lm):
    choice = make_two_route_router().explain(text="4021")
    assert (choice.mode, choice.rows, choice.instructions) == ("routed", [1], [DOUBLE_INSTRUCTION])
    assert choice.local_scores[1] > 0.8 > 0.2 > choice.local_scores[0]
    assert all(neighbour.example >= 20 and neighbour.scores == [0, 1] for neighbour in choice.neighbours)
    similarities = [neighbour.similarity for neighbour in choice.neighbours]
    assert similarities == sorted(similarities, reverse=True)
    assert DOUBLE_INSTRUCTION in str(choice)
    assert f"example {choice.neighbours[0].example}" in str(choice)
    assert not lm.engine.prompts


def test_explain_with_an_unknown_input_name_raises():
    with pytest.raises(SetupError, match="text"):
        make_two_route_router().explain(txet="4021")


@pytest.mark.parametrize("mode", ["routed", "voted"])
def test_concurrent_threads_each_get_their_own_instruction(lm, mode):
    router, examples = make_two_route_router(mode=mode), fakes.make_mixed_examples(60, seed=1)
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda example: router(text=example.text, lm=lm).answer, examples))
    assert answers == [example.answer for example in examples]


def test_concurrent_acalls_each_get_their_own_instruction():
    router, examples = make_two_route_router(), fakes.make_mixed_examples(25, seed=1)

    async def call_concurrently():
        return await asyncio.gather(*(router.acall(text=example.text) for example in examples))

    assert [prediction.answer for prediction in asyncio.run(call_concurrently())] == [
        example.answer for example in examples
    ]


@pytest.mark.parametrize("is_async", [False, True])
def test_routed_answer_is_streamed(is_async):
    text, final = collect_stream(make_two_route_router(), "answer", is_async=is_async, text="21")
    assert text.strip() == final.answer == "42"


def test_trace_contains_only_the_router_and_the_caller_inputs():
    router = make_two_route_router()
    with dspy.context(trace=(trace := [])):
        prediction = router(text="21")
    assert trace == [(router, {"text": "21"}, prediction)]


def test_per_call_signature_and_demos_are_applied(lm):
    router = make_two_route_router()
    signature = router.signature.with_instructions("Be brief.")
    assert router(text="21", signature=signature, demos=[{"text": "5", "answer": "ten"}]).answer == "42"
    assert all(text in lm.engine.prompts[0] for text in ("Be brief.", DOUBLE_INSTRUCTION, "ten"))


def test_parse_error_references_the_router_signature():
    router = make_two_route_router()
    with dspy.context(lm=fakes.make_lm(lambda prompt: "no tags")), pytest.raises(dspy.AdapterParseError) as raised:
        router(text="21")
    assert raised.value.signature is router.signature


def test_missing_score_is_not_treated_as_a_wrong_answer():
    texts = [example.text for example in fakes.make_mixed_examples(20)]
    generalist, specialist = [1, 0] * 20, [1] * 10 + [np.nan] * 30
    router = make_router([REVERSE_INSTRUCTION, DOUBLE_INSTRUCTION], texts, [generalist, specialist])
    choice = router.explain(text="4021")
    assert choice.rows == [1]
    assert {neighbour.scores[1] for neighbour in choice.neighbours} == {None}


def test_unscored_examples_do_not_displace_scored_neighbours():
    texts = [example.text for example in fakes.make_mixed_examples(20) + fakes.make_mixed_examples(500, seed=2)]
    scores = np.hstack([np.repeat(np.eye(2), 20, axis=1), np.full((2, 1000), np.nan)])
    router = make_router([REVERSE_INSTRUCTION, DOUBLE_INSTRUCTION], texts, scores)
    assert all(router(text=example.text).answer == example.answer for example in fakes.make_mixed_examples(10, seed=1))


@pytest.mark.parametrize("demo_count", [0, 2])
@pytest.mark.parametrize("copy_count", [1, 3])
def test_stored_input_under_leave_one_out_is_neither_its_own_neighbour_nor_demo(demo_count, copy_count):
    inputs = [
        {"text": item.text, "code": dspy.Code(code=item.text)} for item in fakes.make_word_examples(12)
    ] * copy_count
    embedder = Embedder(fakes.embed_texts)
    table = RoutingTable(embedder([render_input(item) for item in inputs]), np.ones((1, len(inputs))))
    demos = [Exemplar(item, {"answer": "yes"}).to_demo() for item in inputs] if demo_count else []
    routes = Routes([""], table, embedder, embedder.embed_probe(), shots=demo_count, examples=demos)
    for item in inputs:
        assert inputs[routes.select_route(item).neighbours[0].example] == item
        choice = replace(routes, leave_one_out=True).select_route(item)
        assert item not in [inputs[neighbour.example] for neighbour in choice.neighbours]
        assert [demo["text"] != item["text"] for demo in choice.demos] == [True] * demo_count
