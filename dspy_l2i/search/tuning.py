"""Tuning of one predictor: collect its dataset, search, and record the selected policy."""

from collections.abc import Iterable
from functools import partial

import dspy
import numpy as np

from dspy_l2i.candidate import Policy
from dspy_l2i.evaluation.holdout_test import compare_programs
from dspy_l2i.evaluation.rollout import create_evaluation_copy
from dspy_l2i.evaluation.score_matrix import ScoreMatrix
from dspy_l2i.evaluation.significance import FIRST_SAMPLE_SIZE
from dspy_l2i.program.copying import copy_program
from dspy_l2i.program.instructions import split_instruction
from dspy_l2i.program.predictors import get_predictor, get_task_signature
from dspy_l2i.program.rendering import describe_fields
from dspy_l2i.proposal.dataset import MIN_EXEMPLARS, collect_dataset
from dspy_l2i.proposal.leak_filter import LeakFilter, collect_label_names
from dspy_l2i.proposal.prompts import TaskContext, find_label_set
from dspy_l2i.proposal.screening import ProposalScreen
from dspy_l2i.report.events import NoteAdded, TuningStarted
from dspy_l2i.report.schema import StopReason
from dspy_l2i.routing.policies import ConstantPolicy, RoutedPolicy, extract_policy
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.search.algorithm import Search, SearchFactory
from dspy_l2i.search.context import SearchContext
from dspy_l2i.search.recording import record_selection
from dspy_l2i.search.session import CompileSession

MAX_COMPARISON_PAIRS = 100
COMPARISON_SHARE = 0.2  # of the predictor's allowance
_REASON_PRIORITY: list[StopReason] = ["budget", "rounds", "converged", "perfect", "unreached"]


def tune_predictor(
    session: CompileSession,
    name: str,
    teacher: dspy.Module | None,
    create_search: SearchFactory,
    allowance: Allowance,
    is_task_stated: bool,
) -> StopReason:
    """Search for a better policy than the baseline, which is the one that the predictor follows now.

    The user's own instruction competes as row 0 of the search. The result of an earlier compile, unless the search
    starts from it, is compared with the selected policy afterwards: by the holdout test if `name` is the only tuned
    predictor, and otherwise here, because one predictor's gain could hide another's loss from the holdout test.
    """
    base, baseline = extract_policy(get_predictor(session.plan.student, name), rewrite=session.plan.options.rewrite)
    inherited = [] if baseline == ConstantPolicy() else [candidate.instruction for candidate in baseline.candidates]
    is_routed = isinstance(baseline, RoutedPolicy)
    rules = [] if is_routed else [line for text in inherited for line in text.split("\n") if line.strip()]
    session.emit_event(TuningStarted(name, base.signature.instructions, inherited if is_routed else [], rules))
    context = _create_context(session, name, base, baseline, teacher, allowance, is_task_stated)
    dataset = context.dataset
    if len(dataset.exemplars) < MIN_EXEMPLARS:
        note = f"not tuned, as {len(dataset.exemplars)} of {dataset.traced_count} examples tried reached it."
        hint = (
            ""
            if dataset.examples
            else " If a lambda or a thread made in __init__ calls it, call it from forward instead."
        )
        session.emit_event(NoteAdded(name, note + hint))
        return "unreached" if dataset.traced_count else "budget"
    search = create_search(context, allowance)
    seeds = [(text.strip(), "user") for text in session.plan.user_candidates[name]]
    seeds += [(text, "inherited") for text in inherited]
    if inherited and not search.starts_from_baseline:
        session.uncompared_names.add(name)
    needs_comparison = name in session.uncompared_names and len(session.plan.predictor_names) > 1
    reserved = _estimate_comparison_cost(context, allowance) if needs_comparison else Cost()
    try:
        reason = _run_algorithms(search, seeds, allowance.reserve(reserved))
    finally:  # an interrupted search also has a best policy
        policy = record_selection(session, context, search, baseline)
    has_candidates = any(len(algorithm.context.scores.proposals) > 1 for algorithm in search.algorithms)
    notes = [context.screen.check_writer(name, has_candidates)]
    if count := context.screen.leak_filter.filtered_count:
        notes.append(f"{count} proposal(s) had private text of the examples removed. See removed_text.")
    earlier_result = "router" if is_routed else "learned rules"
    if needs_comparison and not _beats_baseline(context, policy, baseline, allowance):
        session.reject_policy(name)
        notes.insert(0, f"keeps its {earlier_result}, as no candidate scored significantly higher.")
    elif inherited and policy != baseline:
        notes[:0] = [
            f"the search offered a replacement for its {earlier_result}.",
            _describe_omissions(baseline, policy),
        ]
    if needs_comparison:
        session.uncompared_names.remove(name)
    session.emit_event(NoteAdded(name, " ".join(filter(None, notes))))
    return reason


def combine_reasons(reasons: Iterable[StopReason]) -> StopReason:
    """Return the reason that is most useful to the user."""
    return min(reasons, key=_REASON_PRIORITY.index)


def _describe_omissions(baseline: Policy, policy: Policy) -> str:
    """Return a sentence on the rules and demos of `baseline` that `policy` lacks, if there are any."""
    before, after = (
        {line for candidate in each.candidates for line in candidate.instruction.split("\n") if line.strip()}
        for each in (baseline, policy)
    )
    omissions = [f"{len(before - after)} of {len(before)} earlier rules"] if before - after else []
    omissions += ["the earlier demos"] if baseline.demo_count and not policy.demo_count else []
    return f"The replacement omits {' and '.join(omissions)}." if omissions else ""


def _create_context(
    session: CompileSession,
    name: str,
    base: dspy.Predict,
    baseline: Policy,
    teacher: dspy.Module | None,
    allowance: Allowance,
    is_task_stated: bool,
) -> SearchContext:
    options, evaluator = session.plan.options, session.evaluator
    program = copy_program(session.plan.student, session.tuned_predictors)
    traced, traced_teacher = create_evaluation_copy(program), teacher and create_evaluation_copy(teacher)
    dataset = collect_dataset(evaluator, traced, name, session.plan.split.search, traced_teacher, allowance)
    exemplars = dataset.exemplars.values()
    user_instruction, tool_protocol = split_instruction(base.signature.instructions)
    fields = describe_fields(get_task_signature(program, name))
    labels, step_name = find_label_set(exemplars), name if len(program.predictors()) > 1 else ""
    task = TaskContext(options.task_description, user_instruction, options.rewrite, fields, labels, step_name)
    allowed_texts = [*task.render(), tool_protocol, *base.signature.fields, collect_label_names(exemplars)]
    leak_filter = LeakFilter("\n".join(allowed_texts), exemplars)
    review = options.review and partial(options.review, name)
    return SearchContext(
        program,
        name,
        base,
        task,
        dataset,
        ScoreMatrix(len(dataset.examples), evaluator.score_range),
        ProposalScreen(leak_filter, review, "" if options.rewrite else user_instruction),
        evaluator,
        allowance.gateway.store,
        np.random.default_rng([options.seed, *name.encode()]),
        session.emit_event,
        partial(ConstantPolicy, rewrite=options.rewrite),
        is_task_stated,
        baseline,
    )


def _run_algorithms(search: Search, seeds: list[tuple[str, str]], allowance: Allowance) -> StopReason:
    """A small cluster is as hard to search as a large one, so half of `allowance` is divided evenly."""
    if len(search.algorithms) > 1:  # a cluster that the baseline fails can gain much
        allowance = allowance.release()
    sizes = [len(algorithm.context.dataset.examples) for algorithm in search.algorithms]
    shares = allowance.split([size + sum(sizes) / len(sizes) for size in sizes])
    return combine_reasons(each.run(seeds, share) for each, share in zip(search.algorithms, shares, strict=True))


def _estimate_comparison_cost(context: SearchContext, allowance: Allowance) -> Cost:
    affordable_pairs = COMPARISON_SHARE * context.evaluator.count_affordable(allowance) / 2
    pair_count = max(min(len(context.dataset.examples), MAX_COMPARISON_PAIRS, affordable_pairs), FIRST_SAMPLE_SIZE)
    return context.evaluator.rollout_cost * 2 * pair_count


def _beats_baseline(context: SearchContext, policy: Policy, baseline: Policy, allowance: Allowance) -> bool:
    """Compare on the last search examples, which had the least influence on the selection of `policy`."""
    if policy == baseline:
        return False
    programs = [context.build_program(baseline), context.build_program(policy)]
    examples = context.dataset.examples[::-1][:MAX_COMPARISON_PAIRS]
    return compare_programs(context.evaluator, examples, programs, allowance).is_improved
