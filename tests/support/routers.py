"""Routers with predefined instructions and scores."""

import asyncio

import dspy
import numpy as np

from dspy_l2i import InstructionRouter
from dspy_l2i.routing.embedding import Embedder
from dspy_l2i.routing.routes import Routes
from dspy_l2i.routing.table import RoutingTable
from tests.support import fakes

REVERSE_INSTRUCTION, DOUBLE_INSTRUCTION = "Just reverse it.", "Just double it."


def make_router(instructions, texts, scores, predictor=None, embedder=fakes.embed_texts, **settings):
    embedder = Embedder(embedder)
    table = RoutingTable(embedder(texts), np.array(scores, dtype=float))
    routes = Routes(list(instructions), table, embedder, embedder.embed_probe(), **settings)
    return InstructionRouter(predictor or fakes.make_program(), routes)


def make_two_route_router(predictor=None, **settings):
    """Return a router that reverses words and doubles numbers."""
    texts = [example.text for example in fakes.make_mixed_examples(20)]
    return make_router(
        [REVERSE_INSTRUCTION, DOUBLE_INSTRUCTION], texts, np.repeat(np.eye(2), 20, axis=1), predictor, **settings
    )


def make_voting_router(weights, predictor=None, instructions=None, **settings):
    """Return a router in which "Voter 0.", "Voter 1.", ... vote on every input. `weights` are in tenths."""
    scores = [[column < weight for column in range(10)] for weight in weights]
    names = instructions or [f"Voter {index}." for index in range(len(weights))]
    return make_router(names, ["same"] * 10, scores, predictor, mode="voted", **settings)


def parse_voter_index(prompt):
    return int(prompt.partition("Voter ")[2][0])


def make_voting_lm(replies):
    return fakes.make_lm(lambda prompt: replies[parse_voter_index(prompt)])


def collect_stream(program, field, *, is_async=False, **inputs):
    """Return the streamed text of `field` and the final prediction."""

    async def collect_values():
        listeners = [dspy.streaming.StreamListener(signature_field_name=field)]
        stream = dspy.streamify(program, stream_listeners=listeners, is_async_program=is_async)
        return [value async for value in stream(**inputs)]

    *chunks, final = asyncio.run(collect_values())
    return "".join(chunk.chunk for chunk in chunks if isinstance(chunk, dspy.streaming.StreamResponse)), final
