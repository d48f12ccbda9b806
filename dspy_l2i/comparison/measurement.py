"""The cost and latency of a program's own work, apart from those of the metric."""

import time
from dataclasses import dataclass
from typing import Any

import dspy

from dspy_l2i.comparison.planning import Variant
from dspy_l2i.evaluation.rollout import KeyedExample, run_program
from dspy_l2i.runtime.executor import CallLog, CallScope


@dataclass(frozen=True)
class Measurement:
    call_log: CallLog
    seconds: float


class MeasuringRunner:
    """A `Runner` that applies a variant's settings to the program alone, so that a judge keeps the caller's LM."""

    def __init__(self, variant: Variant) -> None:
        self.measurements: dict[str, Measurement] = {}  # by example key, of the first run that was not aborted
        self._variant = variant

    def __call__(self, program: dspy.Module, example: KeyedExample, scope: CallScope) -> Any:
        namespace = repr((self._variant.program_name, self._variant.lm_name))
        with scope.measure_calls(namespace) as call_log, dspy.context(**self._variant.settings):
            start_time = time.perf_counter()
            try:
                return run_program(program, example.example)
            finally:
                if not scope.is_aborted:
                    self.measurements.setdefault(example.key, Measurement(call_log, time.perf_counter() - start_time))
