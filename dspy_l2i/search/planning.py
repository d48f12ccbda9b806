"""Validation and cost estimation of a compile, without any paid call."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dspy

from dspy_l2i.data.conversion import convert_table
from dspy_l2i.data.fields import find_program_fields
from dspy_l2i.data.tables import Table, read_data
from dspy_l2i.dspy_compat import build_request
from dspy_l2i.errors import BudgetError, SetupError
from dspy_l2i.evaluation.exact_match import exact_match
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.program.predictors import select_predictor_names
from dspy_l2i.program.saving import check_saveable
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.budget import MAX_CALLS, Budget, Estimate
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.search import dry_run, metric_checks
from dspy_l2i.search.label_detection import find_label_names
from dspy_l2i.search.options import Options
from dspy_l2i.search.splitting import MAX_EXAMPLES, Split, split_examples, validate_examples

GUIDANCE_TOKENS = 60
WRITER_TOKENS = (800, 100)  # input and output of a typical call
WRITER_CALLS_PER_ROLLOUT = 0.1
MIN_WRITER_CALLS = 8  # per predictor
COMPILE_ADVICE = (
    "Give this program at least {minimum}, for a small search and a holdout test. "
    "A budget several times larger is recommended."
)

type Examples = Iterable[Any]  # of dspy.Example or of dicts, or a pandas DataFrame or a Hugging Face Dataset


@dataclass(frozen=True)
class CompilePlan:
    student: dspy.Module
    options: Options
    predictor_names: list[str]
    user_candidates: dict[str, list[str]]
    split: Split
    metric: Metric
    score_range: ScoreRange  # as far as the dry run shows it
    lms: list[dspy.BaseLM]  # the task LM first
    limits: Cost
    estimate: Estimate


def create_plan(
    student: dspy.Module,
    trainset: Examples | None,
    valset: Examples | None,
    metric: Metric,
    options: Options,
    get_writer: Callable[[dspy.BaseLM], dspy.BaseLM | None],
) -> CompilePlan:
    names = select_predictor_names(student, options.predictors)
    check_saveable(student)
    user_candidates = options.assign_candidates(names)
    if trainset is None and (trainset := options.trainset) is None:
        raise SetupError("No examples were given. Pass trainset= to compile, or to the optimizer.")
    (train,) = load_examples(trainset, "trainset", [student], metric)
    (val,) = load_examples([] if valset is None else valset, "valset", [student], metric, allow_empty=True)
    thread_count = options.num_threads or dspy.settings.num_threads
    split = split_examples(train, val, options.seed, find_label_names(student, train, metric, thread_count))
    sample = [each.example for each in split.search[: dry_run.EXAMPLE_COUNT]]
    task_calls = dry_run.trace_program(student, sample, thread_count)
    judge_calls, score_range = metric_checks.trace_metric(student, sample, metric, thread_count)
    writer = get_writer(task_calls[0].lm)
    lms = [call.lm for call in task_calls + judge_calls] + [writer] + [each.lm for each in student.predictors()]
    lms = [dry_run.check_lm(lm) for lm in lms if lm]
    prices = {lm.model: pricing.get_price(lm, options.budget.get_limits()) for lm in lms}
    writer_calls = (
        [dry_run.CallSize(writer, *WRITER_TOKENS, build_request(writer, "text", {}).config)] if writer else []
    )
    limits, estimate = _estimate_cost(
        student, len(names), options.budget, prices, task_calls, judge_calls, writer_calls
    )
    return CompilePlan(student, options, names, user_candidates, split, metric, score_range, lms, limits, estimate)


def load_examples(
    source: Examples, name: str, programs: Iterable[dspy.Module], metric: Metric, *, allow_empty: bool = False
) -> list[list[dspy.Example]]:
    """Read the argument `name` once, and return its validated examples for each of `programs`."""
    data, results = read_data(source, name, MAX_EXAMPLES + 1), []
    for program in programs:
        examples = data
        if isinstance(data, Table):
            fields = find_program_fields(program)
            examples = convert_table(data, name, fields, is_default_metric=metric.function is exact_match)
        examples = validate_examples(examples, name, allow_empty=allow_empty)
        results.append(metric_checks.prepare_labels(examples, metric, program))
    return results


def _estimate_cost(
    student: dspy.Module,
    predictor_count: int,
    budget: Budget,
    prices: dict[str, pricing.Price | None],
    *call_samples: list[dry_run.CallSize],
) -> tuple[Cost, Estimate]:
    """Return the limits to enforce and the estimate. `call_samples` are the task's, the judge's and the writer's."""
    compute_mean_cost = partial(compute_mean_call_cost, prices)

    def compute_costs(has_reasoning: bool) -> tuple[Cost, Cost]:
        task_cost, judge_cost = (compute_mean_cost(each, GUIDANCE_TOKENS, has_reasoning) for each in call_samples[:2])
        rollout_cost = task_cost * min(len(student.predictors()), 2) + judge_cost
        return rollout_cost, compute_mean_cost(call_samples[2], 0, has_reasoning)

    rollout_cost, writer_cost = compute_costs(False)  # a guess at reasoning tokens must not refuse a budget
    required = rollout_cost * count_min_rollouts(predictor_count)
    required += replace(writer_cost, calls=0) * MIN_WRITER_CALLS * predictor_count
    check_budget(budget, required, tolerance=Cost(calls=1, tokens=0.5, usd=0.5))
    shortest = [call._replace(input_tokens=call.input_tokens / 2, output_tokens=1) for call in call_samples[0]]
    limits = budget.get_limits()
    limits = replace(limits, calls=int(min(MAX_CALLS, limits.compute_min_ratio(compute_mean_cost(shortest, 0)))))
    rollout_cost, writer_cost = compute_costs(True)
    cycle_cost = rollout_cost + writer_cost * WRITER_CALLS_PER_ROLLOUT
    total = (cycle_cost / cycle_cost.calls * limits.calls).combine(min, limits)
    return limits, Estimate(int(limits.calls), int(total.tokens), None if None in prices.values() else total.usd)


def compute_mean_call_cost(
    prices: dict[str, pricing.Price | None],
    calls: Sequence[dry_run.CallSize],
    extra_tokens: float = 0,
    has_reasoning: bool = False,
) -> Cost:
    total = Cost()
    for lm, input_tokens, output_tokens, config in calls:
        output_tokens += pricing.estimate_reasoning_tokens(lm, config) if has_reasoning else 0
        total += pricing.compute_cost(prices[lm.model], input_tokens + extra_tokens, output_tokens)
    return total / max(len(calls), 1)


def count_min_rollouts(predictor_count: int) -> int:
    return 24 + 24 * predictor_count


def check_budget(budget: Budget, required: Cost, tolerance: Cost, advice: str = COMPILE_ADVICE) -> None:
    """Refuse a budget with a cap below `required * tolerance`. The message asks for all of the estimate `required`."""
    limits, amounts = vars(budget.get_limits()), vars(required)
    if units := [unit for unit, share in vars(tolerance).items() if limits[unit] < amounts[unit] * share]:
        given = ", ".join(f"{unit}={limits[unit]:g}" for unit in units)
        minimum = ", ".join(f"{unit}={_format_rounded_up(amounts[unit], unit)}" for unit in units)
        raise BudgetError(f"Budget({given}) is too small. {advice.format(minimum=minimum)}")


def _format_rounded_up(amount: float, unit: str) -> str:
    digits = max(1 - math.floor(math.log10(amount)), 0) if unit == "usd" else 0
    return f"{math.ceil(amount * 10**digits) / 10**digits:.{digits}f}"
