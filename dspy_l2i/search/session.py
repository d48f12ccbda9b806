"""`CompileSession`: the resources and results of one compile."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import dspy

from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.failures import FailureMonitor
from dspy_l2i.program.copying import copy_program
from dspy_l2i.program.saving import install_safe_saving
from dspy_l2i.report.builder import build_report
from dspy_l2i.report.callbacks import create_subscriber
from dspy_l2i.report.events import CompileFinished, Event, PolicyRejected, SessionClosed, WriterAnswered
from dspy_l2i.report.mlflow_tracker import create_mlflow_tracker
from dspy_l2i.report.progress import open_progress
from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.executor import BatchExecutor, CallScope
from dspy_l2i.runtime.gateway import LMGateway
from dspy_l2i.runtime.interception import intercept_calls
from dspy_l2i.runtime.response_store import ResponseStore
from dspy_l2i.runtime.retry import Timing
from dspy_l2i.search.error_analysis import ErrorAnalyzer
from dspy_l2i.search.planning import CompilePlan
from dspy_l2i.search.redaction import redact_texts


@dataclass(frozen=True)
class CompileSession:
    optimizer_name: str
    plan: CompilePlan
    allowance: Allowance  # the whole budget
    evaluator: Evaluator
    subscribers: list[Callable[[Event], None]]
    events: list[Event] = field(default_factory=list)
    tuned_predictors: dict[str, dspy.Predict] = field(default_factory=dict)  # those that a search has changed
    uncompared_names: set[str] = field(default_factory=set)  # not yet compared with their baseline policy
    label_fields: set[str] = field(default_factory=set)  # the paths of the categorical outputs

    @property
    def error_analyzer(self) -> ErrorAnalyzer:
        return ErrorAnalyzer(self.evaluator, self.allowance.gateway.redactor.redact)

    def emit_event(self, event: Event) -> None:
        if isinstance(event, WriterAnswered):
            prompt, reply = redact_texts([event.prompt, event.reply], self.allowance.gateway.redactor.redact)
            event = replace(event, prompt=prompt, reply=reply)
        self.events.append(event)
        for subscriber in self.subscribers:
            subscriber(event)

    def reject_policy(self, name: str) -> None:
        self.tuned_predictors.pop(name, None)
        self.emit_event(PolicyRejected(name))

    def finish(self, reason: StopReason, *, use_tuned: bool) -> dspy.Module:
        """Return a copy of the student with the report, and with the tuned predictors if `use_tuned`."""
        gateway, failures = self.allowance.gateway, self.evaluator.failures
        spend, messages = dict(gateway.spend_by_model), list(failures.messages.values())
        self.emit_event(SessionClosed(reason, spend, gateway.spent.seconds, messages, failures.unparsed_count))
        program = install_safe_saving(copy_program(self.plan.student, self.tuned_predictors if use_tuned else {}))
        program.l2i_report = build_report(self.optimizer_name, self.events, gateway.redactor.redact)
        return program

    def publish_result(self, program: dspy.Module) -> None:
        """Emit the last event. An upload can take long, so a Ctrl-C during it carries `program` as `best_program`."""
        try:
            self.emit_event(CompileFinished(program.l2i_report))
        except BaseException as error:
            error.best_program = program  # type: ignore[attr-defined]
            raise


@contextmanager
def open_session(
    optimizer_name: str, plan: CompilePlan, fingerprint: dict[str, str], timing: Timing, start_time: float
) -> Iterator[CompileSession]:
    """Meter all LM calls in the block. Any error from it gets the best program so far as `best_program`."""
    options = plan.options
    thread_count = options.num_threads or getattr(plan.lms[0].engine, "concurrency", dspy.settings.num_threads)
    with closing(ResponseStore(options.run_dir, fingerprint)) as store:
        gateway = LMGateway(plan.limits, store, timing, start_time)
        allowance = Allowance(gateway)
        with (
            intercept_calls(CallScope(allowance, "background"), plan.student),
            open_progress(options.progress, plan.limits, lambda: gateway.spent) as progress,
        ):
            executor = BatchExecutor(thread_count, progress.update_bar)
            evaluator = Evaluator(executor, plan.metric, plan.score_range, FailureMonitor(gateway.redactor))
            subscribers: list[Callable[[Event], None]] = [progress.handle_event]
            for name, callback in (("MLflow logging", create_mlflow_tracker()), ("on_event", options.on_event)):
                if callback is not None:
                    subscribers.append(create_subscriber(callback, name, evaluator.failures.describe_error))
            session = CompileSession(optimizer_name, plan, allowance, evaluator, subscribers)
            try:
                yield session
            except BaseException as error:
                gateway.close(error)
                for name in session.uncompared_names:
                    session.reject_policy(name)
                error.best_program = program = session.finish("interrupted", use_tuned=True)  # type: ignore[attr-defined]
                error.add_note("The best program so far, without a holdout test, is this error's best_program.")
                session.publish_result(program)
                raise
