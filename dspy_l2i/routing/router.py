"""`InstructionRouter`: a predictor that picks its instruction for each input."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import dspy

from dspy_l2i.dspy_compat import LM_CLASS_KEY, derive_signature
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.program.copying import copy_as_predict
from dspy_l2i.program.credentials import sanitize_settings
from dspy_l2i.program.instruction_lines import select_edited_instruction
from dspy_l2i.program.instructions import compose_instruction, compose_marked_instruction
from dspy_l2i.program.predictors import extract_task_inputs
from dspy_l2i.program.saving import install_safe_saving
from dspy_l2i.routing.choice import Choice
from dspy_l2i.routing.editing import InstructionList, extract_guidance
from dspy_l2i.routing.embedding import EmbedderSpec
from dspy_l2i.routing.likelihood import compute_answer_key, compute_log_likelihoods, supports_likelihood
from dspy_l2i.routing.routes import Routes, restore_routes
from dspy_l2i.routing.schema import SavedPredictor, SavedRouterLM, parse_state
from dspy_l2i.routing.shortlist import render_shortlist
from dspy_l2i.routing.voting import WeightedVote

STATE_KEY = "l2i_router"
ROUTE_ATTRIBUTE = "l2i_route"
# A plain Predict would silently load the router state and lose the routing. It does refuse an unknown LM class, and
# quotes its name, so the saved "lm" is this notice and the real one is kept under STATE_KEY.
LOAD_GUARD_STATE = {LM_CLASS_KEY: "none: this file holds a router, so open it with dspy_l2i.load(program, path)"}


class InstructionRouter(dspy.Predict):  # type: ignore[misc]
    """A `dspy.Predict` that selects its instruction for each input. `AdaInOptimizer` and `load` create it.

    Guidance is joined to the signature's current instruction at each call, so a later optimizer's edits take effect.

    Args:
        predictor: The predictor whose signature, demos, LM and config are copied.
        routes: The instructions and the scores by which they are selected.
    """

    def __init__(self, predictor: dspy.Predict, routes: Routes) -> None:
        self.__dict__.update(vars(copy_as_predict(predictor)))
        self.routes = routes
        install_safe_saving(self)

    @property
    def instructions(self) -> list[str]:
        """Each instruction as the LM gets it, the best single one first. Assign to an item to edit its rules."""
        compose = partial(self._compose_instruction, self.signature)
        return InstructionList(map(compose, self.routes.instructions), self)

    @instructions.setter
    def instructions(self, instructions: list[str]) -> None:
        if not isinstance(instructions, list | tuple) or len(instructions) != len(self.routes.instructions):
            raise SetupError(f"instructions must be a list of {len(self.routes.instructions)} texts, one per route.")
        compose = partial(self._compose_instruction, self.signature)
        guidance = [extract_guidance(instruction, compose) for instruction in instructions]
        self.routes = replace(self.routes, instructions=guidance)  # copies of this router share the earlier routes

    def explain(self, **inputs: Any) -> Choice:
        """Show how an input is routed, without calling the LM.

        Args:
            **inputs: The predictor's input fields.

        Returns:
            The selected instructions, and the nearest examples with any labels that the router stores. It is printable.

        Raises:
            SetupError: No argument is an input field.
        """
        if not (task_inputs := extract_task_inputs(self.signature, inputs)):
            raise SetupError(f"explain takes this predictor's inputs, {list(self.signature.input_fields)}, by name.")
        return self.routes.select_route(task_inputs, self.signature.output_fields)

    def unrouted(self, *, guided: bool = True) -> dspy.Predict:
        """Remove the routing.

        Args:
            guided: Whether to add the best single instruction to the signature's own.

        Returns:
            A plain `dspy.Predict`.
        """
        plain = copy_as_predict(self)
        del plain.routes
        if guided:
            instruction, guidance = self.signature.instructions, self.routes.instructions[0]
            instruction = compose_marked_instruction(instruction, guidance, rewrite=instruction == self.routes.replaces)
            plain.signature = self.signature.with_instructions(instruction)
        return install_safe_saving(plain)

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        """Route and predict as `dspy.Predict.forward` does. The result's `l2i_route` is what `explain` returns."""
        routed_call = _RoutedCall(self, kwargs)
        for call in routed_call.iterate_calls():
            with routed_call.capture_call():
                routed_call.add_prediction(super().forward(**call))
        return routed_call.select_winner()

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        if self.routes.embedder.is_static:  # a thread would add half as much time as the routing takes
            routed_call = _RoutedCall(self, kwargs)
        else:
            routed_call = await asyncio.to_thread(_RoutedCall, self, kwargs)
        for call in routed_call.iterate_calls():
            with routed_call.capture_call():
                routed_call.add_prediction(await super().aforward(**call))
        return (
            await asyncio.to_thread(routed_call.select_winner) if routed_call.is_vote else routed_call.select_winner()
        )

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        state = super().dump_state(json_mode)
        lm = state["lm"] and sanitize_settings(state["lm"])
        return dict(state | {"lm": dict(LOAD_GUARD_STATE), STATE_KEY: self.routes.to_json() | {"lm": lm}})

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> "InstructionRouter":
        if STATE_KEY not in state:
            raise LoadError("This predictor is a router and the saved one isn't. Use dspy_l2i.load(program, path).")
        predictor_state = extract_predictor_state(state, self.signature)
        embedder: EmbedderSpec | None = None if state[STATE_KEY].get("embedder") else self.routes.embedder.spec
        routes = restore_routes(state[STATE_KEY], embedder)
        super().load_state(predictor_state, allow_unsafe_lm_state=allow_unsafe_lm_state)
        self.routes = routes
        return self

    def _compose_instruction(self, signature: type[dspy.Signature], guidance: str) -> str:
        return compose_instruction(
            signature.instructions, guidance, rewrite=signature.instructions == self.routes.replaces
        )


def extract_predictor_state(state: dict[str, Any], signature: type[dspy.Signature]) -> dict[str, Any]:
    """Validate the state of a saved predictor or router, and return it in the form that `dspy.Predict` loads."""
    saved = parse_state(SavedPredictor, state, "predictor").signature
    saved.check_fields(signature)
    instruction = select_edited_instruction(saved.instructions, saved.instruction_lines, saved.instruction_hash)
    if STATE_KEY in state:
        parse_state(SavedRouterLM, state[STATE_KEY], "router")
    elif state["lm"] == LOAD_GUARD_STATE:
        raise LoadError(f"The saved router is damaged: {STATE_KEY} is missing.")
    rest = {name: value for name, value in state.items() if name not in (STATE_KEY, "metadata")}
    # DSPy removes a docstring's indent from all lines but the first. After an empty one, the saved text stays whole.
    rest["signature"] = state["signature"] | {"instructions": "\n" + instruction}
    return rest | {"lm": state[STATE_KEY]["lm"]} if STATE_KEY in state else rest


@lru_cache(maxsize=256)
def _with_instruction(signature: type[dspy.Signature], instruction: str) -> type[dspy.Signature]:
    """Memoized, because DSPy caches the rendered system message by signature."""
    return derive_signature(signature, instruction)


class _RoutedCall:
    """One call to a router. Without voting, it has a single voter."""

    def __init__(self, router: InstructionRouter, kwargs: dict[str, Any]) -> None:
        self._router, self._lm = router, kwargs.get("lm", router.lm) or dspy.settings.lm
        routes = router.routes
        inputs = extract_task_inputs(router.signature, kwargs)
        choice = self._choice = routes.select_route(inputs, router.signature.output_fields)
        self.is_vote = len(choice.rows) > 1
        signature = dspy.ensure_signature(kwargs.get("signature", router.signature))
        demos = [*(kwargs.get("demos", router.demos) or ()), *choice.demos]
        shortlist = render_shortlist(choice.labels)  # last, so that a provider can cache the text before it
        instructions = (router._compose_instruction(signature, text) for text in choice.instructions)
        self._calls: list[dict[str, Any]] = [
            kwargs
            | {"signature": _with_instruction(signature, "\n\n".join(filter(None, [text, shortlist]))), "demos": demos}
            for text in instructions
        ]
        self._vote = WeightedVote([routes.table.weights.item(row) for row in choice.rows], early_stop=routes.early_stop)
        self._predictions: list[dspy.Prediction | None] = []
        self._traces: list[list[Any]] = []

    def iterate_calls(self) -> Iterator[dict[str, Any]]:
        while self._vote.is_open:
            yield self._calls[len(self._predictions)]

    @contextmanager
    def capture_call(self) -> Iterator[None]:
        """Capture one voter's trace and parse error. Only the winner is traced, and competing voters do not stream."""
        self._traces.append([])
        settings = {"send_stream": None} if self.is_vote else {}
        try:
            with dspy.context(trace=self._traces[-1], **settings):
                yield
        except dspy.AdapterParseError as error:
            error.signature = self._router.signature  # DSPy's optimizers find the predictor by this
            self._error = error
            self.add_prediction(None)

    def add_prediction(self, prediction: dspy.Prediction | None) -> None:
        self._predictions.append(prediction)
        if prediction is None:
            self._vote.answers.append(None)
            return
        self._vote.answers.append(compute_answer_key(dict(prediction.items())) if self.is_vote else "")
        if self._vote.early_stop and self.is_vote:
            # Under Eq. 4 any voter can change the winner, because a log probability has no lower bound.
            self._vote.early_stop = not supports_likelihood(self._lm, self._calls[0]["signature"], prediction)

    def select_winner(self) -> dspy.Prediction:
        if (index := self._vote.select_by_agreement()) is None:
            raise self._error
        if len(voters := self._vote.get_first_voters()) > 1:
            log_likelihoods = compute_log_likelihoods(self._lm, self._calls, self._predictions, voters)
            index = index if log_likelihoods is None else self._vote.select_by_likelihood(log_likelihoods)
        if (trace := dspy.settings.trace) is not None:
            trace += self._traces[index]
            del trace[: max(len(trace) - dspy.settings.max_trace_size, 0)]
        winner = self._predictions[index]
        # Assignment would add an output field, which metrics compare and optimizers copy into demos.
        vars(winner)[ROUTE_ATTRIBUTE] = replace(self._choice, winner=self._choice.rows[index])
        return winner
