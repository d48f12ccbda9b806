"""Ablation of an earlier compile's rules under the current LM and data."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dspy_l2i.candidate import Rule
from dspy_l2i.proposal.failure_groups import FailureGroup
from dspy_l2i.proposal.rules import Change
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.error_learning import ROLLOUTS_PER_GROUP, ErrorLearner
from dspy_l2i.search.lineage import Lineage
from dspy_l2i.search.variants import MIN_GAIN, try_variant

SCAN_SHARE = 0.15  # of the affordable rollouts
MAX_SCAN_SIZE = 80
ABLATION_SHARE = 0.4  # of those after the scan, at most, unless the rules do severe harm
SEVERE_REGRESSION_RATE = 0.3  # of the examples, which fail with the rules and pass without them
MAX_BISECTED_FAILURES = 8  # per pass

type Removal = tuple[list[Rule], list[int]]  # the rules, and the columns that their removal should fix


def drop_harmful_rules(lineage: Lineage, learner: ErrorLearner, allowance: Allowance) -> None:
    """Remove a shortlist and the rules that cause failures. Bisection finds one among n rules in log2(n) rollouts.

    A rule without effect on the examples is kept, because it may serve inputs that they lack.
    """
    evaluator = lineage.context.evaluator
    scan_size = min(int(evaluator.count_affordable(allowance) * SCAN_SHARE), MAX_SCAN_SIZE)
    if len(lineage.failures) <= len(lineage.latest) / 2:  # otherwise there are enough failures
        lineage.evaluate_columns(range(min(len(lineage.latest) + scan_size, len(lineage.vectors))), allowance)
    share = allowance.reserve(evaluator.rollout_cost * (evaluator.count_affordable(allowance) * (1 - ABLATION_SHARE)))
    if lineage.candidate.shortlists_labels and lineage.failures:
        variant, columns = replace(lineage.candidate, shortlists_labels=False), sorted(lineage.latest)
        try_variant(lineage, variant, "without a label shortlist", columns, MIN_GAIN * len(columns), share)
    tested_columns: set[int] = set()
    while lineage.rules:
        failures = [column for column in learner.list_open_failures() if column not in tested_columns]
        test = _test_rules(lineage, [], failures[: evaluator.count_affordable(share) // 3], share)
        if not test:
            return
        regressed_columns = [column for column, is_fixed in test.items() if is_fixed]
        rate = len(regressed_columns) / len(test) * len(lineage.failures) / len(lineage.latest)
        if is_severe := rate >= SEVERE_REGRESSION_RATE:
            share = allowance.release()  # nothing else would gain as much
        count = evaluator.count_affordable(share) // (len(lineage.rules).bit_length() + ROLLOUTS_PER_GROUP)
        columns = regressed_columns[: min(count, MAX_BISECTED_FAILURES)]
        if regressed_columns and not columns:
            return
        tested_columns.update(columns, test.keys() - regressed_columns)
        lineage.evaluate_columns(columns, share)  # a removal in the last pass may have fixed them
        columns = [column for column in columns if column in lineage.failures]
        removals = (_find_joint_removal if is_severe else _find_single_removals)(lineage, columns, share)
        groups = [
            FailureGroup("", list(dict.fromkeys([*each, *lineage.sort_by_similarity(regressed_columns, each)])))
            for _, each in removals
        ]
        learner.try_edits(groups, [[Change(rule, None) for rule in rules] for rules, _ in removals], share)


def _find_single_removals(lineage: Lineage, columns: list[int], allowance: Allowance) -> list[Removal]:
    columns_by_index = defaultdict(list)
    for column, index in _bisect_rules(lineage, lineage.rules, columns, allowance).items():
        columns_by_index[index].append(column)
    return [([lineage.rules[index]], each) for index, each in columns_by_index.items()]


def _find_joint_removal(lineage: Lineage, columns: list[int], allowance: Allowance) -> list[Removal]:
    """Remove rules until `columns` pass, because an example that two rules break is fixed by neither removal alone."""
    rules, failing_columns, removed = list(lineage.rules), columns, []
    while rules and (indices := set(_bisect_rules(lineage, rules, failing_columns, allowance).values())):
        removed += [rules.pop(index) for index in sorted(indices, reverse=True)]
        test = _test_rules(lineage, rules, failing_columns, allowance)
        failing_columns = [column for column, is_fixed in test.items() if not is_fixed]
    return [(removed, columns)] if removed else []


def _test_rules(lineage: Lineage, rules: Sequence[Rule], columns: list[int], allowance: Allowance) -> dict[int, bool]:
    """Return whether `rules` fix each of the failing `columns` that `allowance` covers."""
    if not columns or (row := lineage.add_child(lineage.candidate.with_rules(rules), "bisected")) is None:
        return {}
    [test] = lineage.test_children([(row, columns)], allowance)
    return {column: difference > 0 for column, difference in test.differences.items()}


def _bisect_rules(lineage: Lineage, rules: Sequence[Rule], columns: list[int], allowance: Allowance) -> dict[int, int]:
    """Return, for each column, the index of a rule before which `rules` pass it and with which they fail it."""
    bounds = dict.fromkeys(columns, (0, len(rules)))  # the lengths of a prefix that passes and of one that fails
    while middles := {column: (low + high) // 2 for column, (low, high) in bounds.items() if high - low > 1}:
        tests = []
        for column, middle in middles.items():
            row = lineage.add_child(lineage.candidate.with_rules(rules[:middle]), "bisected")
            tests.append((row or 0, [] if row is None else [column]))
        for (column, middle), test in zip(middles.items(), lineage.test_children(tests, allowance), strict=True):
            low, high = bounds.pop(column)
            if test.differences:  # otherwise the allowance is spent, or the user vetoed the prefix
                bounds[column] = (middle, high) if test.fixed_columns else (low, middle)
    return {column: low for column, (low, _) in bounds.items()}
