"""Copying of programs."""

import threading

import dspy

from dspy_l2i.candidate import Candidate
from dspy_l2i.program.copying import copy_program
from dspy_l2i.routing.policies import ConstantPolicy
from tests.support import fakes


def test_copy_shares_uncopyable_objects_and_rebinds_methods():
    class Searcher(dspy.Module):
        def __init__(self):
            self.index, self.log, self.step = threading.Lock(), [], fakes.make_program()
            self.agent = dspy.ReAct("text -> answer", [self.get_instruction])

        def get_instruction(self, text: str) -> str:
            """Return the instruction of the inner predictor."""
            return self.step.signature.instructions

    original = Searcher()
    replacement = ConstantPolicy(Candidate("Be brief.")).build_predictor(original.step)
    copied = copy_program(original, {"step": replacement})
    assert (copied.agent.tools["get_instruction"](text="x"), original.agent.tools["get_instruction"](text="x")) == (
        replacement.signature.instructions,
        fakes.DEFAULT_INSTRUCTION,
    )
    assert copied.index is original.index
    assert copied.log is not original.log
