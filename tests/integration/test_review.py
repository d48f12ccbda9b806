"""The `review` callback, seed candidates and candidate ranking."""

import dspy
import pytest

from dspy_l2i.errors import SetupError
from tests.support import fakes
from tests.support.programs import Pipeline, make_request_examples, solve_pipeline_step

SEED_CANDIDATE = "Mine: reverse the {word} & nothing else."


@pytest.fixture(autouse=True)
def lm():
    with dspy.context(lm=(lm := fakes.make_lm(solve_pipeline_step))):
        yield lm


def test_each_candidate_is_reviewed_once_before_evaluation(make_optimizer, lm):
    reviewed = []

    def review_candidate(predictor, instruction):
        reviewed.append((predictor, instruction))
        assert not any(instruction in prompt for prompt in lm.engine.prompts)
        return len(reviewed) % 2 == 0

    report = (
        make_optimizer(review=review_candidate)
        .compile(fakes.make_program(), trainset=fakes.make_word_examples(30))
        .l2i_report
    )
    vetoed, allowed = ({instruction for _, instruction in reviewed[start::2]} for start in (0, 1))
    assert len(reviewed) == len(set(reviewed)) > 1
    assert {predictor for predictor, _ in reviewed} == {"self"}
    assert not any(instruction in prompt for instruction in vetoed for prompt in lm.engine.prompts)
    assert {candidate.instruction for candidate in report.candidates} == {"", *allowed}
    assert report.dropped["vetoed"] == len(vetoed)


def test_review_that_vetoes_everything_returns_the_original_program(make_optimizer):
    compiled = make_optimizer(review=lambda *_: False).compile(
        fakes.make_program(), trainset=fakes.make_word_examples(30)
    )
    assert not compiled.l2i_report.improved
    assert compiled.dump_state() == fakes.make_program().dump_state()


def test_best_seed_candidate_is_adopted_verbatim(make_optimizer):
    with dspy.context(lm=fakes.make_lm(lambda p: fakes.solve_task(p) if "Mine" in p else "<answer>unsure</answer>")):
        compiled = make_optimizer(candidates=["Shout it.", SEED_CANDIDATE]).compile(
            fakes.make_program(), trainset=fakes.make_word_examples(30)
        )
    candidates = compiled.l2i_report.candidates
    assert fakes.get_instruction(compiled) == SEED_CANDIDATE
    assert (candidates[0].instruction, candidates[0].origin, candidates[0].score) == (SEED_CANDIDATE, "user", 1)
    assert [candidate.chosen for candidate in candidates] == [True] + [False] * (len(candidates) - 1)
    assert "Shout it." in {candidate.instruction for candidate in candidates}


def test_report_ranks_candidates_best_first(make_optimizer):
    def count_exclamation_marks(example, prediction):
        return prediction.answer.count("!")

    lm = fakes.make_lm(lambda prompt: f"<answer>Done{'!' * prompt.count('very')}</answer>")
    seed_candidates = [f"Be {'very ' * count}good." for count in (1, 3, 2)]
    with dspy.context(lm=lm):
        report = (
            make_optimizer(count_exclamation_marks, candidates=seed_candidates)
            .compile(fakes.make_program(), trainset=fakes.make_word_examples(30))
            .l2i_report
        )
    assert [candidate.score for candidate in report.candidates[:4]] == [3, 2, 1, 0]


def test_seed_candidates_for_a_pipeline_must_name_their_predictor(make_optimizer, lm):
    trainset = make_request_examples(fakes.make_word_examples(30))
    for candidates in ([SEED_CANDIDATE], {"slove": [SEED_CANDIDATE]}, SEED_CANDIDATE):
        with pytest.raises(SetupError, match="candidates"):
            make_optimizer(candidates=candidates).compile(Pipeline(), trainset=trainset)
    assert not lm.engine.prompts
    report = make_optimizer(candidates={"solve": [SEED_CANDIDATE]}).compile(Pipeline(), trainset=trainset).l2i_report
    assert [candidate.predictor for candidate in report.candidates if candidate.origin == "user"] == ["solve"]
