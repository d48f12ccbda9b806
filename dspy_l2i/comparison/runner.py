"""`compare`: every program under every LM, on the same examples and under one cap."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import dspy

from dspy_l2i.comparison.builder import VariantRun, build_comparison
from dspy_l2i.comparison.measurement import MeasuringRunner
from dspy_l2i.comparison.planning import ComparisonOptions, LMSettings, Named, create_plan
from dspy_l2i.comparison.result import Comparison
from dspy_l2i.errors import BudgetError
from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.failures import FailureMonitor
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.report.events import PhaseStarted
from dspy_l2i.report.progress import open_progress
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.budget import Budget
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.runtime.executor import BatchExecutor, CallScope
from dspy_l2i.runtime.gateway import LMGateway
from dspy_l2i.runtime.interception import intercept_calls
from dspy_l2i.runtime.response_store import ResponseStore
from dspy_l2i.runtime.retry import Timing
from dspy_l2i.search.planning import Examples

TIMING = Timing()
MAX_EXAMPLES_PER_THREAD = 8  # in one block


def compare(
    programs: Named[dspy.Module],
    lms: Named[dspy.BaseLM | LMSettings],
    *,
    devset: Examples,
    metric: Callable[..., Any] | None = None,
    budget: Budget | None = None,
    num_threads: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Measure the score, cost and latency of each program under each LM.

    The programs' calls bypass DSPy's cache, so every figure is measured in this run.

    Args:
        programs: A program, a list, or a dict by name. They are not modified.
        lms: An LM, a list, or a dict by name. An LM that needs its own adapter is `{"lm": lm, "adapter": adapter}`.
            It replaces the LM of every predictor in the program, but not that of a judge in `metric`.
        devset: Examples, dicts, a pandas DataFrame or a Hugging Face Dataset.
        metric: As for the optimizers. The default is exact match.
        budget: The cap on the whole comparison, by default 600 calls. If it is reached, every row is run on the same
            random sample of `devset`.
        num_threads: The number of examples that run at once. The default is DSPy's setting.
        progress: Whether to show a progress bar. The default is on a terminal or in a notebook.

    Returns:
        A printable table. Its differences are from the first program under the first LM.

    Raises:
        SetupError: An argument, the data or the budget is unusable.
        ProgramError: A program fails on every example.
        dspy.LMError: A provider is unavailable. Like any error during the run, it has the results so far as
            `comparison`, or None there if no example was finished.
    """
    start_time = TIMING.clock()
    options = ComparisonOptions(dspy.settings.num_threads if num_threads is None else num_threads, progress)
    budget = Budget() if budget is None else budget
    plan = create_plan(programs, lms, devset, Metric(metric), budget, options.num_threads)
    with ExitStack() as stack:
        gateway = LMGateway(plan.limits, stack.enter_context(closing(ResponseStore(None, {}))), TIMING, start_time)
        allowance = Allowance(gateway)
        bar = stack.enter_context(open_progress(options.progress, plan.limits, lambda: gateway.spent))
        bar.handle_event(PhaseStarted("comparison"))
        executor, runs = BatchExecutor(options.num_threads, bar.update_bar), []
        for variant in plan.variants:
            stack.enter_context(intercept_calls(CallScope(allowance, "background"), variant.original))
            runner, failures = MeasuringRunner(variant), FailureMonitor(gateway.redactor)
            runs.append(
                VariantRun(variant, Evaluator(executor, plan.metric, plan.score_range, failures, runner), runner)
            )
        try:
            _run_blocks(runs, allowance, options.num_threads * MAX_EXAMPLES_PER_THREAD)
        except BaseException as error:
            gateway.close(error)
            error.comparison = build_comparison(runs, plan.score_range, dict(gateway.spend_by_model))  # type: ignore[attr-defined]
            raise
    if (comparison := build_comparison(runs, plan.score_range, dict(gateway.spend_by_model))) is None:
        raise BudgetError(f"{budget} is too small: no example was finished by each program under each LM.")
    return comparison


def _run_blocks(runs: Sequence[VariantRun], allowance: Allowance, max_block_size: int) -> None:
    """Run one variant at a time on a block of examples, so that they do not add to each other's latency.

    A block that the cap interrupts is lost. So blocks grow only as their cost becomes known, and shrink near the cap.
    """
    start, total = 0, len(runs[0].variant.examples)
    while start < total and allowance.count_affordable(sum((run.evaluator.rollout_cost for run in runs), Cost())):
        affordable = allowance.compute_batch_size(sum((run.evaluator.max_cost for run in runs), Cost()))
        end = min(start + min(affordable, max(start, 1), max_block_size), total)
        for run in runs:
            jobs = [(run.variant.program, example) for example in run.variant.examples[start:end]]
            with run.variant.annotate_errors():
                rollouts = run.evaluator.evaluate(jobs, allowance, has_more_examples=end < total)
            run.rollouts.extend(replace(rollout, traces={}, steps=[]) for rollout in rollouts)  # traces are large
            if len(rollouts) < len(jobs):
                return
        start = end
