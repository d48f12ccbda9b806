"""Voted mode: by agreement, and by Eq. 4 when the backend can score answers."""

import asyncio
import dataclasses
from typing import Literal

import dspy
import numpy as np
import pydantic
import pytest
import torch
from dspy.lm15 import TokenLogprob, TopLogprob
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from dspy_l2i import LocalLM, PlainAdapter
from dspy_l2i.routing.voting import WeightedVote
from tests.support import fakes
from tests.support.routers import (
    collect_stream,
    make_two_route_router,
    make_voting_lm,
    make_voting_router,
    parse_voter_index,
)
from tests.support.tiny_model import WORDS, save_tiny_model


def run_vote(router, *replies):
    """Return the winning prediction and the call count."""
    with dspy.context(lm=(lm := make_voting_lm(replies)), adapter=dspy.XMLAdapter(use_json_adapter_fallback=False)):
        return router(text="x"), len(lm.engine.prompts)


def format_answers(*texts):
    return [fakes.format_xml(answer=text) for text in texts]


def test_two_low_weight_voters_outweigh_one_high_weight_voter():
    winner, calls = run_vote(make_voting_router([7, 5, 4]), *format_answers("cat", "Dog.", "dog"))
    assert (winner.answer, calls) == ("Dog.", 3)


def test_vote_is_decided_by_weight_and_not_by_voter_count():
    assert (
        run_vote(make_voting_router([9, 3, 2], early_stop=False), *format_answers("cat", "dog", "dog"))[0].answer
        == "cat"
    )


@pytest.mark.parametrize(("early_stop", "calls"), [(True, 3), (False, 5)])
def test_early_stop_ends_the_vote_once_the_winner_is_certain(early_stop, calls):
    assert run_vote(make_voting_router([6, 5, 5, 4, 4], early_stop=early_stop), *format_answers(*"aaabb"))[1] == calls


@given(st.lists(st.tuples(st.floats(0.01, 1), st.sampled_from(["a", "b", "c", None])), min_size=1, max_size=7))
def test_early_stop_never_changes_the_winner(voters):
    weights, voter_answers = zip(*voters, strict=True)
    early, full = WeightedVote(weights), WeightedVote(weights, early_stop=False)
    for weighted_vote in (early, full):
        while weighted_vote.is_open:
            weighted_vote.answers.append(voter_answers[len(weighted_vote.answers)])
    assert early.select_by_agreement() == full.select_by_agreement()


def test_only_instructions_that_solved_the_nearest_example_vote():
    router = make_two_route_router(mode="voted")
    assert [router.explain(text=text).rows for text in ("stressed", "4021")] == [[0], [1]]


def test_unparseable_reply_abstains_and_raises_only_if_all_are_unparseable():
    assert run_vote(make_voting_router([7, 5, 4]), "junk", "junk", fakes.format_xml(answer="dog"))[0].answer == "dog"
    with pytest.raises(dspy.AdapterParseError):
        run_vote(make_voting_router([7, 5]), "junk", "junk")


def test_provider_error_during_a_vote_raises():
    def script(prompt):
        if parse_voter_index(prompt):
            raise dspy.lm15.AuthError("no")
        return fakes.format_xml(answer="cat")

    with dspy.context(lm=fakes.make_lm(script)), pytest.raises(dspy.LMAuthError):
        make_voting_router([5, 4, 3])(text="x")


def test_multiple_outputs_come_from_one_voter():
    predictor = dspy.Predict("text -> pet: Literal['cat', 'dog'], legs: int")
    winner, _ = run_vote(
        make_voting_router([6, 5, 4], predictor),
        fakes.format_xml(pet="cat", legs=3),
        fakes.format_xml(pet="dog", legs=4),
        fakes.format_xml(pet="cat", legs=4),
    )
    assert (winner.pet, winner.legs) == ("cat", 3)  # a per-field vote would return cat and 4


def test_typed_outputs_are_compared_by_value():
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        kilos: float

    predictor = dspy.Predict(dspy.Signature({"text": dspy.InputField(), "pet": (Pet, dspy.OutputField())}))
    pets = [
        fakes.format_xml(kind="cat", kilos=3),
        fakes.format_xml(kind="dog", kilos="9.50"),
        fakes.format_xml(kilos=9.5, kind="dog"),
    ]
    winner, _ = run_vote(make_voting_router([6, 5, 4], predictor), *(fakes.format_xml(pet=pet) for pet in pets))
    assert winner.pet == Pet(kind="dog", kilos=9.5)


@pytest.mark.parametrize(("rationale_type", "tag"), [(None, "plan"), (str, "reasoning")])
def test_reasoning_is_ignored_when_comparing_answers(rationale_type, tag):
    predictor = dspy.ChainOfThought("text -> answer", rationale_field_type=rationale_type).predict
    replies = [
        fakes.format_xml(**{tag: f"thought {index}"}, answer=text) for index, text in enumerate(["cat", "dog", "dog"])
    ]
    winner, _ = run_vote(make_voting_router([6, 5, 4], predictor), *replies)
    assert (str(winner.reasoning), winner.answer) == ("thought 1", "dog")


def test_only_the_winner_is_traced_or_streamed():
    router = make_voting_router([6, 5, 4])
    with dspy.context(lm=make_voting_lm(format_answers("cat", "dog", "dog")), trace=(trace := [])):
        winner = asyncio.run(router.acall(text="x"))
        assert trace == [(router, {"text": "x"}, winner)]
        text, final = collect_stream(router, "answer", text="x")
    assert (text, final.answer, winner.answer) == ("", "dog", "dog")


class LogprobEngine(fakes.FakeEngine):
    """Voter i answers with the most probable word of `distributions[i]`, and returns all top logprobs."""

    def __init__(self, distributions):
        super().__init__(
            lambda prompt: fakes.format_xml(
                answer=max(distributions[parse_voter_index(prompt)], key=distributions[parse_voter_index(prompt)].get)
            )
        )
        self.distributions = distributions

    def complete(self, request):
        response, distributions = super().complete(request), self.distributions[parse_voter_index(self.prompts[-1])]
        top = tuple(TopLogprob(word, float(np.log(probability))) for word, probability in distributions.items())
        best = max(top, key=lambda entry: entry.logprob)
        words = [TokenLogprob(part, best.logprob, top=top) for part in best.token.split()]
        tokens = (TokenLogprob("<answer>\n", 0.0), *words, TokenLogprob("\n</answer>", 0.0))
        return dataclasses.replace(response, logprobs=tokens)


def vote_by_logprobs(weights, *distributions):
    lm = dspy.LM("fake/task", engine=LogprobEngine(distributions), cache=False, logprobs=True, top_logprobs=5)
    return make_voting_router(weights)(text="x", lm=lm).answer


def test_logprobs_let_a_confident_voter_outweigh_an_uncertain_majority():
    uncertain, confident = {"yes": 0.55, "no": 0.45}, {"no": 0.99, "yes": 0.01}
    assert vote_by_logprobs([7, 6, 3], uncertain, uncertain, confident) == "no"
    assert vote_by_logprobs([7, 6, 3], uncertain, uncertain, {"no": 0.55, "yes": 0.45}) == "yes"


def test_spelling_variants_of_an_answer_share_its_probability():
    assert vote_by_logprobs([5, 5], {"yes": 0.5, "no": 0.25, "No": 0.24}, {"no": 0.6, "yes": 0.4}) == "no"


def test_multi_token_answers_fall_back_to_agreement():
    uncertain = {"yes please": 0.55, "no": 0.45}
    assert vote_by_logprobs([5, 4, 6], uncertain, uncertain, {"no": 0.99, "yes": 0.01}) == "yes please"


def test_local_model_votes_by_equation_4(tmp_path):
    directory = save_tiny_model(tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(directory).float(), AutoTokenizer.from_pretrained(directory)

    @torch.no_grad()
    def compute_loglik(instruction, text, answer):
        prompt = tokenizer.encode(f"<user> Instruction: {instruction} Input: {text} <end> <assistant>")
        tokens = torch.tensor([*prompt, *tokenizer.encode(f"Output: {answer} <end>")])
        table = model(tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return float(table.gather(1, tokens[len(prompt) :, None]).sum())

    weights, instructions = [9, 4, 3], ["reverse words", "double values quickly", "sort entries plainly briefly"]
    router, overruled_count = make_voting_router(weights, instructions=instructions), 0
    with dspy.context(lm=LocalLM(directory, dtype="float32", max_tokens=2), adapter=PlainAdapter()):
        for text in WORDS:
            predictors = (dspy.Predict(dspy.Signature("text -> answer", instruction)) for instruction in instructions)
            try:
                answers_by_voter = [single(text=text).answer for single in predictors]
            except dspy.AdapterParseError:  # a random model can return an empty reply
                continue
            best = max(
                answers_by_voter,
                key=lambda answer: np.dot(
                    weights, [compute_loglik(voter_instruction, text, answer) for voter_instruction in instructions]
                ),
            )
            assert router(text=text).answer == best
            overruled_count += best != answers_by_voter[0]
    assert overruled_count  # a vote by agreement would always select the first voter
