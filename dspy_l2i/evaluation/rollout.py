"""One run of a program on one example."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from dspy_l2i.errors import MetricError
from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.program.copying import copy_containers, copy_program
from dspy_l2i.program.tracing import NAME_ATTRIBUTE, PredictorTrace, Tracer, TraceStep
from dspy_l2i.routing.router import InstructionRouter
from dspy_l2i.runtime.executor import CallScope
from dspy_l2i.runtime.gateway import OversizedPromptError
from dspy_l2i.runtime.interception import await_in_scope, bind_predictors, find_scope

_IS_ASYNC_ATTRIBUTE = "_l2i_is_async"


@dataclass(frozen=True)
class KeyedExample:
    """An example and the hash of its content."""

    key: str
    example: dspy.Example
    stratum: str = ""  # its class, if the labels are categorical
    label_names: Collection[str] = field(default=(), compare=False)  # see `find_label_names`

    @property
    def inputs(self) -> dict[str, Any]:
        return dict(self.example.inputs().items())


@dataclass(frozen=True)
class Rollout:
    example: KeyedExample
    traces: dict[str, PredictorTrace]  # by predictor name, in call order
    prediction: dict[str, Any] = field(default_factory=dict)
    score: float | None = None  # None if the rollout failed
    feedback: str = ""
    is_boolean: bool = False  # as in `MetricResult`
    error: Exception | None = None  # raised by the provider, the program or the metric
    is_replay: bool = False  # an earlier rollout of this compile made the same calls
    steps: list[TraceStep] = field(default_factory=list)

    @property
    def expected_outputs(self) -> dict[str, Any]:
        """The fields in `label_names` or in the prediction. Other columns of a table may be private."""
        labels, names = get_labels(self.example.example), {*self.example.label_names, *self.prediction}
        return {name: value for name, value in labels.items() if name in names}

    @property
    def is_oversized(self) -> bool:
        return isinstance(self.error, OversizedPromptError)


class _TracingCallback(BaseCallback):  # type: ignore[misc]
    """Forwards DSPy's callbacks to the tracer of the calling scope, from any thread."""

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if (scope := find_scope(instance)) and scope.tracer:
            scope.tracer.start_module(call_id, instance, inputs["kwargs"])

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if (scope := find_scope()) and scope.tracer:
            scope.tracer.end_call(call_id, outputs, exception)

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if (scope := find_scope()) and scope.tracer:
            scope.tracer.start_step(call_id, f"tool {instance.name}", inputs.get("kwargs", inputs), is_tool=True)

    on_tool_end = on_module_end

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if (scope := find_scope()) and scope.tracer:
            scope.tracer.start_lm_call(inputs.get("prompt"))


_TRACING_CALLBACK = _TracingCallback()


def create_evaluation_copy(program: dspy.Module, replacements: Mapping[str, dspy.Predict] | None = None) -> dspy.Module:
    """Return a copy for rollouts, with `replacements` by predictor name. It must not be returned to the user.

    Its predictors are traced in any thread, and its routers treat each stored example as unseen.
    """
    result = copy_program(program, {name: copy_program(new) for name, new in (replacements or {}).items()})
    names = {id(predictor): name for name, predictor in result.named_predictors()}  # frozen predictors have none
    for _, predictor in result.named_sub_modules(dspy.Predict):
        setattr(predictor, NAME_ATTRIBUTE, names.get(id(predictor)))
        predictor.callbacks = [*predictor.callbacks, _TRACING_CALLBACK]
        if isinstance(predictor, InstructionRouter):
            predictor.routes = replace(predictor.routes, leave_one_out=True)
    # This is decided once, because `named_sub_modules` also walks each module's history, which grows with every call.
    has_async_tool = any(inspect.iscoroutinefunction(tool.func) for _, tool in result.named_sub_modules(dspy.Tool))
    is_async = not hasattr(type(result), "forward") or (has_async_tool and hasattr(type(result), "aforward"))
    setattr(result, _IS_ASYNC_ATTRIBUTE, is_async)
    return result


def run_program(program: dspy.Module, example: dspy.Example) -> Any:
    """Call the evaluation copy `program`, through `acall` if it has no `forward` or has an async tool."""
    inputs = copy_containers(dict(example.inputs().items()))  # a program may append to a list or history
    if getattr(program, _IS_ASYNC_ATTRIBUTE):
        return await_in_scope(program.acall(**inputs))
    with dspy.context(allow_tool_async_sync_conversion=True):
        return program(**inputs)


type Runner = Callable[[dspy.Module, KeyedExample, CallScope], Any]  # wraps `run_program`


def run_rollout(
    program: dspy.Module,
    example: KeyedExample,
    metric: Metric,
    scope: CallScope,
    *,
    predictor_name: str | None = None,
    record_messages: bool = False,
    use_private_copy: bool = False,
    runner: Runner | None = None,
) -> Rollout:
    """Run and score `program`, with the metric's feedback on `predictor_name`. An error of this example is returned."""
    if use_private_copy:
        bind_predictors(program := copy_program(program), scope)
    tracer = scope.tracer = Tracer(record_messages=record_messages)
    fields: dict[str, Any] = {}
    output = None
    try:
        with dspy.context(callbacks=[*dspy.settings.callbacks, _TRACING_CALLBACK]):
            output = runner(program, example, scope) if runner else run_program(program, example.example)
        trace = list(dspy.settings.trace)
        tracer.add_direct_calls(trace)
        fields["steps"] = list(tracer.steps)  # without those of the metric
        fields["prediction"] = dict(output.items()) if isinstance(output, dspy.Example | dict) else {"output": output}
        fields |= metric.compute_score(example.example, output, trace, scope.rewind_requests)._asdict()
        steps = [step for step in trace if getattr(step[0], NAME_ATTRIBUTE, None) == predictor_name]
        if metric.takes_predictor and predictor_name and steps:
            scope.rewind_requests()  # a judge's unchanged requests are not paid for again
            feedback = metric.compute_feedback(example.example, output, trace, predictor_name, steps[:1])
            fields["feedback"] = feedback or fields["feedback"]
    except Exception as error:
        # dspy.BestOfN and dspy.Refine return None if no attempt could be parsed.
        if output is None and (fields or isinstance(error, dspy.AdapterParseError)):
            fields = {"feedback": "The reply was not in the required format."}
        elif isinstance(error, MetricError):
            raise
        else:
            fields |= {"score": None, "error": error}
    if scope.oversized_error:  # a program's fallback is not what it would answer without the cap
        fields |= {"score": None, "feedback": "", "error": scope.oversized_error}
    fields.setdefault("steps", tracer.steps)
    return Rollout(example, tracer.traces, is_replay=not scope.has_new_request, **fields)
