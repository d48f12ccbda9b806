"""Logging of a compile to MLflow. The module is taken from `sys.modules`, so only the user imports it."""

import re
import sys
from types import ModuleType
from typing import Any

from dspy_l2i.report.events import CompileFinished, CompileStarted, ProgressPoint, PublicEvent
from dspy_l2i.report.report import Report

PARAMETER_PREFIX = "l2i."  # MLflow rejects a second value for a name, and the user may log a "seed" too
_HOLDOUT_FIELDS = ("baseline_score", "challenger_score", "score")
_TOTAL_FIELDS = ("improved", "held_out_examples", "calls", "cached_calls", "tokens", "usd", "seconds")


def create_mlflow_tracker() -> "MlflowTracker | None":
    """Return a tracker if the user has called `mlflow.dspy.autolog(log_compiles=True)`."""
    autologging = sys.modules.get("mlflow.utils.autologging_utils")
    if autologging is None or autologging.autologging_is_disabled("dspy"):
        return None
    return MlflowTracker(sys.modules["mlflow"]) if autologging.get_autologging_config("dspy", "log_compiles") else None


class MlflowTracker:
    """Logs one compile to the active run.

    It starts a run of its own if autolog has not, because the optimizer was imported after it, and a nested run if the
    active one already holds a compile.
    """

    def __init__(self, mlflow: ModuleType) -> None:
        self._mlflow = mlflow
        self._run_id: str | None = None
        self._owns_run = False
        self._has_several_predictors = False

    def __call__(self, event: PublicEvent) -> None:
        match event:
            case CompileStarted():
                self._start_run(event)
            case ProgressPoint() if self._run_id:
                self._mlflow.log_metrics({self._get_metric_key(event): event.score}, event.calls, run_id=self._run_id)
            case CompileFinished(report) if self._run_id:
                try:
                    self._log_report(report)
                finally:
                    if self._owns_run:
                        self._mlflow.end_run("FAILED" if report.stop_reason == "interrupted" else "FINISHED")

    def _start_run(self, event: CompileStarted) -> None:
        self._has_several_predictors = len(event.predictors) > 1
        run = self._mlflow.active_run()
        if run is None or f"{PARAMETER_PREFIX}optimizer" in self._mlflow.get_run(run.info.run_id).data.params:
            run, self._owns_run = self._mlflow.start_run(nested=run is not None), True
        self._run_id = run.info.run_id
        parameters = _flatten_settings({"optimizer": event.optimizer, **event.settings}, PARAMETER_PREFIX)
        self._mlflow.log_params(parameters, synchronous=True, run_id=self._run_id)

    def _get_metric_key(self, point: ProgressPoint) -> str:
        """MLflow rejects the brackets and quotes in a name such as `steps['a']`."""
        predictor = "/" + re.sub(r"\W+", "_", point.predictor).strip("_") if self._has_several_predictors else ""
        cluster = "" if point.kind is None else f"/cluster_{point.kind + 1}"
        return f"search_score{predictor}{cluster}"

    def _log_report(self, report: Report) -> None:
        values = {f"holdout_{name}": getattr(report, name) for name in _HOLDOUT_FIELDS}
        values |= {name: getattr(report, name) for name in _TOTAL_FIELDS}
        values |= zip(("holdout_gain_low", "holdout_gain_high"), report.interval or (), strict=False)
        metrics = {name: float(value) for name, value in values.items() if value is not None}
        self._mlflow.log_metrics(metrics, report.calls + report.cached_calls, run_id=self._run_id)
        self._mlflow.log_dict(report.to_dict(), "report.json", run_id=self._run_id)
        self._mlflow.log_text(report.to_html(), "report.html", run_id=self._run_id)


def _flatten_settings(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name, value in settings.items():
        parameters |= (
            _flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        )
    return parameters
