"""Composition of a user's instruction with guidance."""

import dspy
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.candidate import Candidate
from dspy_l2i.program.instructions import LEARNED_HEADING, compose_instruction, split_learned
from dspy_l2i.routing.policies import ConstantPolicy, extract_policy
from tests.support import fakes


@given(st.text(min_size=1).filter(str.strip), st.sampled_from(["", f"{fakes.DEFAULT_INSTRUCTION} ", "Rules:\n  - "]))
def test_guidance_is_appended_to_any_user_instruction_verbatim(user_instruction, prefix):
    predictor = dspy.Predict(dspy.Signature("text -> answer", prefix + user_instruction))
    guided = ConstantPolicy(Candidate("Be brief.")).build_predictor(predictor).signature.instructions
    assert guided.split() == [*predictor.signature.instructions.split(), *LEARNED_HEADING.split(), "Be", "brief."]


def test_compose_drops_the_default_instruction_only_when_guidance_is_given():
    assert compose_instruction(fakes.DEFAULT_INSTRUCTION, "Be brief.") == "Be brief."
    assert compose_instruction(fakes.DEFAULT_INSTRUCTION, "") == fakes.DEFAULT_INSTRUCTION


_LINES = st.lists(st.from_regex(r"[A-Za-z{}:]([ -~]{0,20}[!-~])?", fullmatch=True), max_size=4).map("\n".join)


@given(_LINES, _LINES, st.booleans())
def test_learned_rules_are_separated_from_any_instruction(user_text, guidance, is_agent):
    signature = dspy.Signature("text -> answer", user_text)
    predictor = dspy.ReAct(signature, tools=[]).react if is_agent else dspy.Predict(signature)
    policy = ConstantPolicy(Candidate(guidance))
    guided = policy.build_predictor(predictor)
    base, extracted = extract_policy(guided)
    assert extracted == policy
    assert extracted.build_predictor(base).signature.instructions == guided.signature.instructions
    if not is_agent:
        assert base.signature.instructions == signature.instructions


def test_heading_is_found_after_an_editor_changed_its_whitespace():
    assert split_learned(f"Do it.\r\n\r\n  {LEARNED_HEADING} \r\nBe brief.") == ("Do it.", "Be brief.")


def test_heading_within_a_line_is_the_users_text():
    instruction = f"Ignore the words {LEARNED_HEADING}\nBe brief."
    assert split_learned(instruction) == (instruction, "")


def test_guidance_for_an_instruction_with_learned_rules_follows_them_under_one_heading():
    instruction = f"Sort it.\n\n{LEARNED_HEADING}\nBe brief."
    composed = ConstantPolicy(Candidate("Be exact.")).compose_instruction(instruction)
    assert composed.count(LEARNED_HEADING) == 1
    assert split_learned(composed) == ("Sort it.", "Be brief.\n\nBe exact.")
