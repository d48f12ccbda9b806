"""Recording of what each predictor receives and returns during one rollout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy
from dspy.lm15 import Request

from dspy_l2i.dspy_compat import get_caller_modules
from dspy_l2i.program.copying import copy_containers
from dspy_l2i.program.predictors import extract_task_inputs, is_agent
from dspy_l2i.program.rendering import render_messages, to_json_data

NAME_ATTRIBUTE = "_l2i_name"  # on the predictors of evaluation copies; it survives the copies that dspy.BestOfN makes


@dataclass
class PredictorTrace:
    """The first call of a predictor or agent in a rollout. `outputs` is empty if the reply was unparsable."""

    inputs: dict[str, Any]
    outputs: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)
    has_other_inputs: bool = False  # a later call had different inputs


@dataclass
class TraceStep:
    """One call of a predictor or a tool."""

    name: str
    inputs: dict[str, Any]
    outputs: Any = None
    error: BaseException | None = None
    is_tool: bool = False


class Tracer:
    """Builds `traces`, by predictor name, and `steps` from DSPy's callbacks. They include failed calls."""

    def __init__(self, *, record_messages: bool = False) -> None:
        self.traces: dict[str, PredictorTrace] = {}
        self.steps: list[TraceStep] = []
        self._step_by_call: dict[str, TraceStep] = {}
        self._trace_by_call: dict[str, PredictorTrace] = {}
        self._record_messages = record_messages

    def start_module(self, call_id: str, module: Any, kwargs: dict[str, Any]) -> None:
        predictor = module.react if isinstance(module, dspy.ReAct) else module
        if (name := getattr(predictor, NAME_ATTRIBUTE, None)) is None:
            return
        inputs = extract_task_inputs(predictor.signature, kwargs)
        if predictor is module:
            self.start_step(call_id, name, {} if is_agent(predictor.signature) else inputs)  # turns repeat the inputs
        if name not in self.traces:  # copied, because the program may append to its lists and histories later
            self.traces[name] = self._trace_by_call[call_id] = PredictorTrace(copy_containers(inputs))
        elif call_id not in self._trace_by_call and to_json_data(inputs) != to_json_data(self.traces[name].inputs):
            self.traces[name].has_other_inputs = True

    def start_step(self, call_id: str, name: str, inputs: dict[str, Any], *, is_tool: bool = False) -> None:
        if call_id not in self._step_by_call:  # a predictor's own callback and the global one both report a call
            self._step_by_call[call_id] = step = TraceStep(name, copy_containers(inputs), is_tool=is_tool)
            self.steps.append(step)

    def end_call(self, call_id: str, outputs: Any, error: BaseException | None = None) -> None:
        """End the call of a module or a tool."""
        if step := self._step_by_call.pop(call_id, None):
            step.outputs = copy_containers(dict(outputs.items()) if isinstance(outputs, dspy.Example) else outputs)
            step.error = error
        if (trace := self._trace_by_call.pop(call_id, None)) and isinstance(outputs, dspy.Example):
            trace.outputs = copy_containers(dict(outputs.items()))

    def add_direct_calls(self, trace: Sequence[tuple[Any, dict[str, Any], Any]]) -> None:
        """Add the predictors in DSPy's `trace` that were called through `forward`, which bypasses callbacks."""
        for index, (predictor, kwargs, outputs) in enumerate([each for each in trace if self._is_missing(each[0])]):
            self.start_module(str(index), predictor, kwargs)
            self.end_call(str(index), outputs)
        order = [getattr(predictor, NAME_ATTRIBUTE, None) for predictor, _, _ in trace]
        if self.traces.keys() <= set(order):
            self.traces = dict(sorted(self.traces.items(), key=lambda item: order.index(item[0])))

    def _is_missing(self, predictor: Any) -> bool:
        return getattr(predictor, NAME_ATTRIBUTE, None) not in self.traces

    def start_lm_call(self, request: Any) -> None:
        caller = [None, *get_caller_modules()][-1]
        trace = self.traces.get(getattr(caller, NAME_ATTRIBUTE, ""))
        if self._record_messages and trace and not trace.messages and isinstance(request, Request):
            trace.messages = render_messages(request)
