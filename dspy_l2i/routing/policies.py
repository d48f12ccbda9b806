"""The implementations of `Policy`."""

from dataclasses import dataclass, field, replace

import dspy

from dspy_l2i.candidate import Candidate, Policy
from dspy_l2i.program.copying import copy_program
from dspy_l2i.program.instructions import compose_marked_instruction, split_instruction, split_learned
from dspy_l2i.routing.router import InstructionRouter
from dspy_l2i.routing.routes import Routes


@dataclass(frozen=True)
class ConstantPolicy:
    """Uses one candidate for every input. The predictor keeps its class, so it loads without this package."""

    candidate: Candidate = field(default_factory=Candidate)
    rewrite: bool = field(default=False, compare=False)

    @property
    def candidates(self) -> list[Candidate]:
        return [self.candidate]

    @property
    def demo_count(self) -> int:
        return len(self.candidate.demos)

    def compose_instruction(self, instruction: str) -> str:
        return compose_marked_instruction(instruction, self.candidate.instruction, rewrite=self.rewrite)

    def build_predictor(self, base: dspy.Predict) -> dspy.Predict:
        predictor = copy_program(base)
        predictor.signature = base.signature.with_instructions(self.compose_instruction(base.signature.instructions))
        predictor.demos = [*(predictor.demos or ()), *self.candidate.demos]
        return predictor


@dataclass(frozen=True)
class RoutedPolicy:
    """Selects instructions and demos by the input's nearest examples."""

    routes: Routes

    @property
    def candidates(self) -> list[Candidate]:
        shortlists_labels = bool(self.routes.labels)
        return [Candidate(instruction, shortlists_labels=shortlists_labels) for instruction in self.routes.instructions]

    @property
    def demo_count(self) -> int:
        return self.routes.shots

    def build_predictor(self, base: dspy.Predict) -> dspy.Predict:
        return InstructionRouter(base, self.routes)


def extract_policy(predictor: dspy.Predict, *, rewrite: bool = False) -> tuple[dspy.Predict, Policy]:
    """Split `predictor` into a plain predictor and the policy that it follows.

    Under `rewrite` every line of a plain instruction is editable, so its learned rules stay in it.
    """
    if isinstance(predictor, InstructionRouter):
        return _extract_routed_policy(predictor, rewrite)
    instruction, guidance = split_learned(predictor.signature.instructions)
    if rewrite or not guidance:
        return predictor, ConstantPolicy()
    base = copy_program(predictor)
    base.signature = predictor.signature.with_instructions(instruction)
    return base, ConstantPolicy(Candidate(guidance))


def _extract_routed_policy(router: InstructionRouter, rewrite: bool) -> tuple[dspy.Predict, Policy]:
    """Return guidance that replaces the user's text if `rewrite`, and else adds to it, as the new search's does."""
    base, routes, instruction = router.unrouted(guided=False), router.routes, router.signature.instructions
    user_text, is_rewritten = split_instruction(instruction)[0], routes.replaces == instruction
    if user_text and rewrite and not is_rewritten:
        instructions = [guidance and f"{user_text}\n\n{guidance}" for guidance in routes.instructions]
        routes = replace(routes, instructions=instructions, replaces=instruction)
    elif user_text and is_rewritten and not rewrite and len(routes.instructions) == 1:
        base, routes = router.unrouted(), replace(routes, instructions=[""], replaces=None)
    return base, RoutedPolicy(routes)
