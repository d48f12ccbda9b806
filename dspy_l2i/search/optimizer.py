"""The base class of both optimizers, and the flow of a compile."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, fields
from typing import Any

import dspy
from dspy.teleprompt import Teleprompter

from dspy_l2i.errors import SetupError
from dspy_l2i.evaluation.holdout_test import compare_programs
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.evaluation.rollout import create_evaluation_copy
from dspy_l2i.report.events import CompileStarted, HoldoutAnalyzed, PhaseStarted
from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.budget import Estimate
from dspy_l2i.runtime.retry import Timing
from dspy_l2i.search.algorithm import SearchFactory
from dspy_l2i.search.allocation import HOLDOUT_SHARE, allocate_budget, has_stated_task, measure_baseline
from dspy_l2i.search.fingerprint import compute_run_fingerprint
from dspy_l2i.search.options import Options
from dspy_l2i.search.planning import CompilePlan, Examples, create_plan
from dspy_l2i.search.session import CompileSession, open_session
from dspy_l2i.search.tuning import combine_reasons, tune_predictor

MAX_PERFECT_PAIRS = 48  # that many passes bound the error rate below 6% with 95% confidence


class Optimizer(Teleprompter, ABC):  # type: ignore[misc]
    timing = Timing()
    _max_holdout_share = HOLDOUT_SHARE

    def __init__(self, metric: Callable[..., Any] | None, config: Any, config_class: type, **options: Any) -> None:
        known = [option.name for option in fields(Options)]
        if unknown := options.keys() - known:
            raise TypeError(f"{type(self).__name__} takes no {min(unknown)}=. Its options are {', '.join(known)}.")
        if not isinstance(config, config_class | None):
            raise SetupError(f"config must be an {config_class.__name__}, not {config!r}.")
        self.metric = metric
        self.config: Any = config or config_class()
        self.options = Options(**{name: value for name, value in options.items() if value is not None})
        Metric(metric)

    @abstractmethod
    def _load_models(self, task_lm: dspy.BaseLM) -> AbstractContextManager[tuple[SearchFactory, Any]]:
        """Load the local models. Yield the search factory, and the models' identity for the run fingerprint."""

    def _get_writer(self, task_lm: dspy.BaseLM) -> dspy.BaseLM | None:
        """Return the paid LM that writes instructions, if there is one."""
        return None

    def compile(
        self,
        student: dspy.Module,
        *,
        trainset: Examples | None = None,
        valset: Examples | None = None,
        teacher: dspy.Module | Sequence[dspy.Module] | None = None,
    ) -> dspy.Module:
        """Optimize the instructions of `student`.

        Args:
            student: The program. It is not modified.
            trainset: Examples, dicts, a pandas DataFrame or a Hugging Face Dataset. The default is the optimizer's.
            valset: Examples for the holdout test only. The default is a part of `trainset`.
            teacher: A stronger copy of the program, whose traces are examples for predictors without labels.
                Of a list, as `dspy.BetterTogether` passes, the first is used.

        Returns:
            A copy of `student` with a `Report` as `l2i_report`. It is changed only if it passes the holdout test.

        Raises:
            SetupError: An argument, the data or the budget is unusable.
            ProgramError: The program fails on every example.
            ProposalError: The writer gives no usable instruction.
            RunFolderError: `run_dir` belongs to another run or cannot be written.
            dspy.LMError: A provider is unavailable. Like any error during the search, it has a `best_program`.
        """
        start_time, name = self.timing.clock(), type(self).__name__
        plan = create_plan(student, trainset, valset, Metric(self.metric), self.options, self._get_writer)
        teacher = _validate_teacher(teacher, plan.predictor_names)
        with self._load_models(plan.lms[0]) as (create_search, model_identity):
            fingerprint = compute_run_fingerprint(plan, name, self.config, model_identity)
            with open_session(name, plan, fingerprint, self.timing, start_time) as session:
                session.emit_event(CompileStarted(name, plan.predictor_names, self._describe_settings(plan)))
                rollouts, cost = measure_baseline(session)
                is_stated = has_stated_task(session, rollouts)
                reasons = [
                    tune_predictor(session, predictor_name, teacher, create_search, allowance, is_stated)
                    for predictor_name, allowance in allocate_budget(session, cost, self._max_holdout_share, is_stated)
                ]
                program = _run_holdout_test(session, combine_reasons(reasons))
        session.publish_result(program)
        return program

    def estimate(
        self, student: dspy.Module, *, trainset: Examples | None = None, valset: Examples | None = None
    ) -> Estimate:
        """Validate the arguments and estimate the cost of `compile`, without any LM call.

        Args:
            student: As in `compile`.
            trainset: As in `compile`.
            valset: As in `compile`.

        Returns:
            The maximum number of calls, and their expected tokens and dollars.

        Raises:
            SetupError: An argument, the data or the budget is unusable.
        """
        return create_plan(student, trainset, valset, Metric(self.metric), self.options, self._get_writer).estimate

    def get_params(self) -> dict[str, Any]:
        """Describe the optimizer.

        Returns:
            The settings, without models, data or keys.
        """
        simple = {name: getattr(self.options, name) for name in ("num_threads", "seed", "rewrite", "predictors")}
        return {"budget": asdict(self.options.budget), **simple, **asdict(self.config)}

    def _describe_settings(self, plan: CompilePlan) -> dict[str, Any]:
        metric, writer = plan.metric.function, self._get_writer(plan.lms[0])
        return self.get_params() | {
            "metric": getattr(metric, "__name__", type(metric).__name__),
            "task_model": plan.lms[0].model,
            "prompt_model": writer and writer.model,
            "search_examples": len(plan.split.search),
            "holdout_examples": len(plan.split.holdout),
        }


def _validate_teacher(teacher: Any, predictor_names: list[str]) -> dspy.Module | None:
    teacher = next(iter(teacher), None) if isinstance(teacher, list | tuple) else teacher
    names = dict(teacher.named_predictors()).keys() if isinstance(teacher, dspy.Module) else set()
    if teacher is not None and not names >= set(predictor_names):
        raise SetupError(f"The teacher must have the student's predictors, {predictor_names}, and be a dspy.Module.")
    return teacher


def _run_holdout_test(session: CompileSession, reason: StopReason) -> dspy.Module:
    """Return the tuned program if it beats the student on the holdout set, and otherwise a copy of the student."""
    student, evaluator = session.plan.student, session.evaluator
    session.emit_event(PhaseStarted("holdout test"))
    programs = [create_evaluation_copy(student)]
    programs += [create_evaluation_copy(student, session.tuned_predictors)] if session.tuned_predictors else []
    result = compare_programs(evaluator, session.plan.split.holdout, programs, session.allowance, MAX_PERFECT_PAIRS)
    session.emit_event(result)
    analyzer = session.error_analyzer
    failures = analyzer.sample_failures([pair[-1] for pair in result.pairs])
    session.emit_event(HoldoutAnalyzed(analyzer.count_confusions(result.pairs, session.label_fields), failures))
    is_perfect = result.pairs and all(evaluator.score_range.is_max(pair[0]) for pair in result.pairs)
    # The reason of a search says nothing about a baseline policy that did not compete in it.
    if is_perfect and not result.is_improved and (reason == "perfect" or session.uncompared_names):
        reason = "perfect_baseline"
    return session.finish(reason, use_tuned=result.is_improved)
