"""Stores the selection of a search in the session, and emits what the report shows of it."""

from collections.abc import Iterable

from dspy_l2i.candidate import Policy
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.program.instructions import compose_instruction
from dspy_l2i.program.rendering import render_fields
from dspy_l2i.report.events import NoteAdded, SearchFinished
from dspy_l2i.report.schema import CandidateRecord, RuleRecord
from dspy_l2i.routing.policies import ConstantPolicy
from dspy_l2i.search.algorithm import Search
from dspy_l2i.search.context import SearchContext
from dspy_l2i.search.session import CompileSession

MAX_INPUT_CHARS = 200  # in the report


def record_selection(session: CompileSession, context: SearchContext, search: Search, baseline: Policy) -> Policy:
    selection, name, screen = search.build_selection(), context.name, context.screen
    policy, records, rule_records = selection.policy, [], []
    best_rollouts: list[Rollout] = []
    if policy != baseline:
        session.tuned_predictors[name] = policy.build_predictor(context.predictor)
    for algorithm, chosen_rows in zip(search.algorithms, selection.rows, strict=True):
        scores, cluster = algorithm.context.scores, algorithm.context.cluster
        matrix = scores.values
        rule_records += _describe_rules(algorithm.context, chosen_rows)
        if len(chosen_rows) == 1:  # of several rows, each also ran on examples that are routed to another
            best_rollouts += scores.rollouts[chosen_rows[0]].values()
        for row in dict.fromkeys([*chosen_rows[:1], *successive_halving.rank_candidates(matrix), *range(len(matrix))]):
            proposal, rollouts = scores.proposals[row], scores.rollouts[row]
            known = {column: context.evaluator.score_range.get_score(each) for column, each in rollouts.items()}
            values = [known.get(column) for column in range(max(known, default=-1) + 1)]
            fields = (scores.compute_mean(row), len(rollouts), row in chosen_rows, values, cluster)
            records.append(CandidateRecord(name, scores.get_instruction(row), proposal.origin, proposal.round, *fields))
    best, instruction = policy.candidates[0], context.predictor.signature.instructions
    if isinstance(policy, ConstantPolicy):
        instruction = policy.compose_instruction(instruction)
    else:
        instruction = compose_instruction(instruction, best.instruction, rewrite=context.task.rewrite)
    session.label_fields.update(topic.field for topic in context.topics if topic.label is not None)
    failures = session.error_analyzer.sample_failures(best_rollouts)
    dropped = screen.unusable_counts + screen.rejection_counts
    details = (selection.routing, policy.demo_count, screen.leak_filter.removed_texts, rule_records)
    session.emit_event(SearchFinished(name, records, dropped, instruction, *details, best.shortlists_labels, failures))
    if selection.note:
        session.emit_event(NoteAdded(name, selection.note))
    return policy


def _describe_rules(context: SearchContext, rows: Iterable[int]) -> list[RuleRecord]:
    def render_inputs(columns: Iterable[int]) -> list[str]:
        return [render_fields(context.examples[column].inputs, MAX_INPUT_CHARS) for column in columns]

    return [
        RuleRecord(
            rule.text, rule.origin, rule.source, render_inputs(rule.fixed_columns), render_inputs(rule.broken_columns)
        )
        for row in rows
        for rule in context.scores.proposals[row].candidate.rules
        if rule.text.strip()
    ]
