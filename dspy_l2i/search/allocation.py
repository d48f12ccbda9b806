"""Division of the budget among the predictors and the holdout test."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pydantic

from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.rollout import Rollout, create_evaluation_copy
from dspy_l2i.evaluation.significance import MIN_PAIRS
from dspy_l2i.program.instructions import split_instruction, split_learned
from dspy_l2i.program.predictors import get_predictor, get_task_signature
from dspy_l2i.program.rendering import describe_fields, get_choices
from dspy_l2i.proposal.dataset import INITIAL_ROLLOUTS
from dspy_l2i.report.events import PhaseStarted
from dspy_l2i.routing.policies import extract_policy
from dspy_l2i.runtime.allowance import SAFETY_FACTOR, Allowance
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.search.planning import check_budget, count_min_rollouts
from dspy_l2i.search.session import CompileSession

HOLDOUT_SHARE = 0.25
TARGET_PAIRS = 30  # with fewer, the holdout test rejects more gain than a longer search would add
# A program that already does its task gains 10 to 20 points, and fewer pairs would often miss that.
STATED_HOLDOUT_SHARE, STATED_TARGET_PAIRS = 0.56, 100
MIN_STATED_SCORE, MIN_UNDESCRIBED_SCORE = 0.2, 0.5  # of the metric's range, for a baseline that does its task
ROLLOUTS_PER_PAIR = 2.2  # includes a margin of 10%


def has_stated_task(session: CompileSession, rollouts: Sequence[Rollout]) -> bool:
    """Return whether the program that made `rollouts` does its task, and does not leave the model to guess it."""
    plan, score_range = session.plan, session.evaluator.score_range
    policies = [extract_policy(get_predictor(plan.student, name))[1] for name in plan.predictor_names]
    if any(len(policy.candidates) > 1 for policy in policies):  # the instruction below a router may state nothing
        return False
    signatures = [get_task_signature(plan.student, name) for name in plan.predictor_names]
    is_described = any(split_instruction(each.instructions)[0] or describe_fields(each) for each in signatures)
    annotations = [field.annotation for each in signatures for field in each.output_fields.values()]
    has_schema = any(get_choices(each) or isinstance(each, type(pydantic.BaseModel)) for each in annotations)
    has_user_text = any(split_instruction(split_learned(each.instructions)[0])[0] for each in signatures)
    if (has_schema or has_user_text) and any(policy.candidates[0].instruction for policy in policies):
        return True  # a low score may be caused by the earlier rules
    gain = sum(score_range.get_score(rollout) - score_range.failure_score for rollout in rollouts)
    max_gain = len(rollouts) * (score_range.upper_bound - score_range.failure_score)
    if has_schema:
        return gain > 0
    return gain > max_gain * (MIN_STATED_SCORE if is_described else MIN_UNDESCRIBED_SCORE)


def allocate_budget(
    session: CompileSession, cost: Cost, max_holdout_share: float, is_task_stated: bool
) -> Iterator[tuple[str, Allowance]]:
    """Yield each predictor's name and allowance. What one does not spend is divided among the later ones."""
    plan = session.plan
    reserved = base_reserved = _compute_holdout_cost(session, cost, TARGET_PAIRS, max_holdout_share)
    if is_task_stated:
        reserved = _compute_holdout_cost(session, cost, STATED_TARGET_PAIRS, STATED_HOLDOUT_SHARE)
    # A predictor without labels learns from successful rollouts, which are more frequent once the others are tuned.
    labels = get_labels(plan.split.search[0].example).keys()
    outputs = {name: get_predictor(plan.student, name).signature.output_fields for name in plan.predictor_names}
    names = sorted(outputs, key=lambda name: labels.isdisjoint(outputs[name]))
    for name, allowance in zip(names, session.allowance.reserve(reserved).split([1] * len(names)), strict=True):
        yield name, replace(allowance, releasable=reserved - base_reserved) if name == names[-1] else allowance


def _compute_holdout_cost(session: CompileSession, cost: Cost, pair_count: int, max_holdout_share: float) -> Cost:
    """Return `HOLDOUT_SHARE` of the budget, or up to `max_holdout_share` to afford `pair_count` pairs at `cost`."""
    plan, gateway, limits = session.plan, session.allowance.gateway, session.plan.limits
    share = (cost * 2 * pair_count).combine(max, limits * HOLDOUT_SHARE).combine(min, limits * max_holdout_share)
    max_holdout_cost = replace(cost * SAFETY_FACTOR, calls=cost.calls) * ROLLOUTS_PER_PAIR * len(plan.split.holdout)
    reserved = replace(
        share.combine(min, max_holdout_cost), seconds=limits.seconds * HOLDOUT_SHARE
    )  # latency varies too much
    reserved = reserved.combine(max, cost * ROLLOUTS_PER_PAIR * MIN_PAIRS + gateway.margin)
    return reserved.combine(lambda amount, limit: amount if math.isfinite(limit) else 0, limits)


def measure_baseline(session: CompileSession) -> tuple[list[Rollout], Cost]:
    """Evaluate the student on a few examples, and return the rollouts and their mean cost, if the budget allows."""
    plan, gateway, evaluator = session.plan, session.allowance.gateway, session.evaluator
    session.emit_event(PhaseStarted("baseline"))
    program, examples = create_evaluation_copy(plan.student), plan.split.search[:INITIAL_ROLLOUTS]
    setup_cost = Cost(seconds=gateway.spent.seconds)
    rollouts = evaluator.evaluate([(program, example) for example in examples], session.allowance)
    count = len(rollouts)
    cost = evaluator.rollout_cost if count else gateway.spent - setup_cost + gateway.margin
    tolerance = (
        Cost(calls=0.75, tokens=0.75, usd=0.75, seconds=0.25) if count == len(examples) else cost.combine(lambda _: 1)
    )
    check_budget(plan.options.budget, setup_cost * 2 + cost * count_min_rollouts(len(plan.predictor_names)), tolerance)
    return rollouts, cost
