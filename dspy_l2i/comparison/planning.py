"""Validation of the arguments of `compare`, without any paid call."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dspy
from pydantic import PositiveInt

from dspy_l2i.errors import SetupError
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.evaluation.rollout import KeyedExample, create_evaluation_copy
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.evaluation.significance import MIN_PAIRS
from dspy_l2i.program.copying import copy_program
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.budget import MAX_CALLS, Budget
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.search import dry_run, metric_checks
from dspy_l2i.search.planning import Examples, check_budget, compute_mean_call_cost, load_examples
from dspy_l2i.validation import validate_fields

type LMSettings = Mapping[str, Any]  # "lm" and optionally "adapter", as for `dspy.context`
type Named[T] = T | Sequence[T] | Mapping[str, T]


@dataclass(frozen=True)
class ComparisonOptions:
    num_threads: PositiveInt
    progress: bool | None

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True)
class Variant:
    """One program under one LM."""

    program_name: str
    lm_name: str
    original: dspy.Module
    program: dspy.Module  # an evaluation copy whose predictors have the LM
    settings: LMSettings
    examples: list[KeyedExample]  # in the same order for every variant

    def __str__(self) -> str:
        return f"{self.program_name!r} on {self.lm_name!r}"

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"This occurred with the program {self}.")
            raise


@dataclass(frozen=True)
class ComparisonPlan:
    variants: list[Variant]
    metric: Metric
    score_range: ScoreRange
    limits: Cost


def create_plan(
    programs: Named[dspy.Module],
    lms: Named[dspy.BaseLM | LMSettings],
    devset: Examples,
    metric: Metric,
    budget: Budget,
    thread_count: int,
) -> ComparisonPlan:
    if not isinstance(budget, Budget):
        raise SetupError(f"budget must be a Budget, such as Budget(calls=600), not {budget!r}.")
    named_programs = _assign_names(programs, "programs", _check_program, lambda program: type(program).__name__)
    named_lms = _assign_names(lms, "lms", _check_settings, lambda settings: settings["lm"].model)
    example_lists = load_examples(devset, "devset", named_programs.values(), metric, allow_empty=True)
    if not (example_count := len(example_lists[0])):
        raise SetupError("devset is empty.")
    # Data is often sorted, and the cap may end the run after any prefix.
    order = random.Random(0).sample(range(example_count), example_count)
    keyed_lists = [[KeyedExample(str(index), examples[index]) for index in order] for examples in example_lists]
    variants = [
        Variant(program_name, lm_name, program, _bind_lm(program, settings["lm"]), settings, examples)
        for lm_name, settings in named_lms.items()
        for (program_name, program), examples in zip(named_programs.items(), keyed_lists, strict=True)
    ]
    costs, score_ranges = zip(*(_trace_variant(each, metric, budget, thread_count) for each in variants), strict=True)
    min_count = min(MIN_PAIRS, example_count)
    advice = f"Give at least {{minimum}}, to run each program under each LM on {min_count} examples."
    check_budget(budget, sum(costs, Cost()) * min_count, Cost(calls=1, tokens=0.5, usd=0.5), advice)
    limits = replace(limits := budget.get_limits(), calls=min(limits.calls, MAX_CALLS))
    variants = [replace(each, program=create_evaluation_copy(each.program)) for each in variants]
    return ComparisonPlan(variants, metric, score_ranges[0], limits)


def _assign_names[T](
    values: Any, argument: str, check: Callable[[Any], T], get_name: Callable[[T], str]
) -> dict[str, T]:
    """Return the checked `values` by name. Default names that repeat are numbered."""
    if isinstance(values, Mapping):
        named = {str(name): check(value) for name, value in values.items()}
    else:
        checked = [check(value) for value in (values if isinstance(values, list | tuple) else [values])]
        names = list(map(get_name, checked))
        counts = Counter(names)
        names = [f"{name} #{index}" if counts[name] > 1 else name for index, name in enumerate(names, 1)]
        named = dict(zip(names, checked, strict=True))
    if not named:
        raise SetupError(f"{argument} is empty.")
    return named


def _check_program(program: Any) -> dspy.Module:
    if not isinstance(program, dspy.Module):
        raise SetupError(f"Each item of programs must be an instance of dspy.Module, not {type(program).__name__}.")
    if not (hasattr(type(program), "forward") or hasattr(type(program), "aforward")):
        raise SetupError(f"The program {type(program).__name__} has no forward method.")
    return program


def _check_settings(value: Any) -> LMSettings:
    settings = value if isinstance(value, Mapping) else {"lm": value}
    if settings.get("lm") is None or settings.keys() - {"lm", "adapter"}:
        raise SetupError("Each item of lms must be a dspy.LM, or a dict with the keys 'lm' and optionally 'adapter'.")
    dry_run.check_lm(settings["lm"])
    if not isinstance(settings.get("adapter"), dspy.Adapter | None):
        raise SetupError(f"An adapter must be an instance of dspy.Adapter, not {settings['adapter']!r}.")
    return settings


def _bind_lm(program: dspy.Module, lm: dspy.BaseLM) -> dspy.Module:
    """Return a copy in which every predictor has `lm`. `set_lm` would skip the frozen ones."""
    result = copy_program(program)
    for _, predictor in result.named_sub_modules(dspy.Predict):
        predictor.lm = lm
    return result


def _trace_variant(variant: Variant, metric: Metric, budget: Budget, thread_count: int) -> tuple[Cost, ScoreRange]:
    """Return the expected cost of the first call of the program and of the metric, and the metric's range."""
    sample = [each.example for each in variant.examples[: dry_run.EXAMPLE_COUNT]]
    with variant.annotate_errors():
        with dspy.context(**variant.settings):
            task_calls = dry_run.trace_program(variant.program, sample, thread_count, variant.original)
        judge_calls, score_range = metric_checks.trace_metric(variant.original, sample, metric, thread_count)
    lms = [variant.settings["lm"], *(call.lm for call in task_calls + judge_calls)]
    prices = {lm.model: pricing.get_price(lm, budget.get_limits()) for lm in lms}
    return compute_mean_call_cost(prices, task_calls) + compute_mean_call_cost(prices, judge_calls), score_range
