"""Runs of user code up to their first LM call, which is recorded and aborted."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import dspy
from dspy import lm15

from dspy_l2i.dspy_compat import LMCall, get_caller_modules
from dspy_l2i.errors import ProgramError, SetupError
from dspy_l2i.evaluation.rollout import create_evaluation_copy, run_program
from dspy_l2i.routing.router import InstructionRouter
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.executor import run_in_threads
from dspy_l2i.runtime.interception import CallAborted, Scope, intercept_calls

EXAMPLE_COUNT = 6
MAX_CALLS_PER_TASK = 4
TYPICAL_PROMPT_TOKENS = 200


class CallSize(NamedTuple):
    lm: dspy.BaseLM
    input_tokens: float
    output_tokens: float
    config: lm15.Config = lm15.Config()


class _DryRunScope(Scope):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[CallSize] = []
        self.callers: list[Any] = []  # the modules from which the calls come

    def handle_call(self, call: LMCall) -> NoReturn:
        sizes = pricing.estimate_prompt_tokens(call.request), pricing.estimate_reply_tokens(call.request)
        self.callers += get_caller_modules()
        self.calls.append(CallSize(call.lm, *sizes, call.request.config))
        raise CallAborted


def run_until_call(
    task: Callable[[], Any], calls: list[CallSize], student: dspy.Module, thread_count: int
) -> tuple[Any, list[Any]]:
    """Run `task` until it attempts an LM call, which is appended to `calls`.

    Returns:
        The result of `task`, or None if it attempted a call, and the modules that were being called then.
    """
    scope, results = _DryRunScope(), []
    try:
        with intercept_calls(scope, student), dspy.context(callbacks=[], trace=[]):
            run_in_threads([lambda: results.append(scope.run_task(task))], thread_count)
    except (CallAborted, Exception):  # an abort in one of the task's own threads can cause any error
        if not scope.calls:
            raise
    calls += scope.calls[:MAX_CALLS_PER_TASK]
    return None if scope.calls else results[0], scope.callers


def trace_program(
    program: dspy.Module, examples: Sequence[dspy.Example], thread_count: int, original: dspy.Module | None = None
) -> list[CallSize]:
    """Return the first call that `program` would make on each example. It may be a copy of the user's `original`."""
    signature, input_names = (
        get_program_signature(program),
        {name for each in examples for name in each.inputs().toDict()},
    )
    if signature and not input_names & signature.input_fields.keys():  # DSPy only warns, and pays for empty prompts
        raise SetupError(
            f"The program takes {list(signature.input_fields)}, but the examples' inputs are {sorted(input_names)}. "
            "Rename the examples' fields, or correct with_inputs(...)."
        )
    copies = [create_evaluation_copy(program) for _ in range(2)]
    calls: list[CallSize] = []
    errors = []
    for index, example in enumerate(examples):
        try:
            task = partial(run_program, copies[index % 2], example)
            callers = run_until_call(task, calls, original or program, thread_count)[1]
        except Exception as error:
            errors.append(error)
            continue
        if names := [name for name, each in copies[1 - index % 2].named_predictors() if each in callers]:
            raise SetupError(
                f"A worker of one copy of the program ran {names[0]!r} for another copy, so candidates cannot be told "
                "apart. Create the queue together with its worker, or put the predictor in each job."
            )
    if calls:
        return calls
    lms = [check_lm(predictor.lm or dspy.settings.lm) for predictor in program.predictors()]
    lms = lms or [check_lm(dspy.settings.lm)]
    if len(errors) == len(examples):
        raise ProgramError(f"The program failed on all {len(errors)} examples tried: {errors[0]!r}") from errors[0]
    return [CallSize(lms[0], TYPICAL_PROMPT_TOKENS, pricing.TYPICAL_REPLY_TOKENS)]  # other examples may make calls


def check_lm(lm: Any) -> dspy.BaseLM:
    if lm is None:
        raise SetupError("No LM is set. Call dspy.configure(lm=dspy.LM('provider/model')), or use LocalLM(...).")
    if not isinstance(lm, dspy.BaseLM):
        hint = f"dspy.LM({lm!r})" if isinstance(lm, str) else "dspy.LM('provider/model')"
        raise SetupError(f"An LM must be a dspy.LM, not {type(lm).__name__}. Use {hint} or LocalLM(...).")
    return lm


def get_program_signature(program: dspy.Module) -> type[dspy.Signature] | None:
    """Return the signature of the whole program, if it is known without running it."""
    is_known = type(program) in (dspy.Predict, dspy.ChainOfThought, InstructionRouter)
    return program.predictors()[0].signature if is_known else None
