"""Shortening of a list of rules. A shorter list is kept if it scores no worse."""

from collections.abc import Sequence
from dataclasses import replace

from dspy_l2i.candidate import Rule
from dspy_l2i.proposal.rule_writer import RuleWriter, SendPrompts
from dspy_l2i.proposal.rules import apply_edit
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.lineage import Lineage

NEAR_EXAMPLES = 4  # per test, besides those that the changed rules had fixed
MIN_BLOCK_SAMPLE, MAX_BLOCK_SAMPLE = 24, 60  # examples on which a tie removes all rules from labels


def generalize_rules(lineage: Lineage, writer: RuleWriter, send: SendPrompts, allowance: Allowance) -> None:
    """Self-correction: have the writer merge and generalize the rules from errors."""
    learned = _list_learned_rules(lineage)
    if not learned or lineage.context.evaluator.count_affordable(allowance) <= len(_select_columns(lineage, learned)):
        return
    edit = writer.generalize_rules(learned, send)
    replaced = [change.old for change in edit if change.old]
    fixed = tuple(dict.fromkeys(column for rule in replaced for column in rule.fixed_columns))
    edit = [replace(change, new=change.new and replace(change.new, fixed_columns=fixed)) for change in edit]
    if fixed and (rules := apply_edit(lineage.rules, edit)):
        _try_rules(lineage, rules, "corrected", _select_columns(lineage, replaced), allowance)


def prune_rules(lineage: Lineage, allowance: Allowance) -> None:
    """Remove each rule from errors without which the examples that it fixed still pass."""
    learned = _list_learned_rules(lineage)
    if not learned or lineage.context.evaluator.count_affordable(allowance) <= len(learned) + NEAR_EXAMPLES:
        return
    # One example shows that most rules are needed, so all are first tested on one, in a single batch.
    children = {rule: lineage.candidate.with_rules(_omit_rule(lineage, rule)) for rule in learned}
    rows = {rule: row for rule, child in children.items() if (row := lineage.add_child(child, "pruned")) is not None}
    probes = lineage.test_children([(row, rule.fixed_columns[:1]) for rule, row in rows.items()], allowance)
    for rule, probe in zip(rows, probes, strict=True):
        if probe.differences and not probe.broken_columns:
            _try_rules(lineage, _omit_rule(lineage, rule), "pruned", _select_columns(lineage, [rule]), allowance)


def prune_label_rules(lineage: Lineage, allowance: Allowance) -> None:
    """Remove the rules from labels together, because one of them affects too few examples to test."""
    count = min(lineage.context.evaluator.count_affordable(allowance), len(lineage.latest), MAX_BLOCK_SAMPLE)
    rules = [rule for rule in lineage.rules if rule.origin != "labels"]
    if count >= MIN_BLOCK_SAMPLE and len(rules) < len(lineage.rules):
        _try_rules(lineage, rules, "pruned", sorted(lineage.latest)[:count], allowance)


def _list_learned_rules(lineage: Lineage) -> list[Rule]:
    return [rule for rule in lineage.rules if rule.fixed_columns]


def _omit_rule(lineage: Lineage, omitted: Rule) -> list[Rule]:
    return [rule for rule in lineage.rules if rule is not omitted]


def _select_columns(lineage: Lineage, rules: Sequence[Rule]) -> list[int]:
    fixed = list(dict.fromkeys(column for rule in rules for column in rule.fixed_columns[:3]))
    others = [column for column in sorted(lineage.latest) if column not in fixed]
    return fixed + lineage.sort_by_similarity(others, fixed)[: max(NEAR_EXAMPLES, len(rules))]


def _try_rules(
    lineage: Lineage, rules: Sequence[Rule], origin: str, columns: Sequence[int], allowance: Allowance
) -> None:
    is_shorter = sum(len(rule.text) for rule in rules) < sum(len(rule.text) for rule in lineage.rules)
    if lineage.context.evaluator.count_affordable(allowance) < len(columns):
        return
    if (row := lineage.add_child(lineage.candidate.with_rules(rules), origin)) is None:
        return
    [test] = lineage.test_children([(row, columns)], allowance)
    if len(test.differences) == len(columns) and (test.net_gain > 0 or (test.net_gain == 0 and is_shorter)):
        lineage.context.scores.set_rules(row, tuple(rules))
        lineage.advance(row)
