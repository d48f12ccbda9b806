"""A round of learning from errors: one edit per group of failures, each tested, and the good ones combined."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import dspy

from dspy_l2i.proposal.failure_groups import FailureGroup, group_failures
from dspy_l2i.proposal.records import build_rollout_record
from dspy_l2i.proposal.rule_writer import EditRequest, RuleWriter, SendPrompts
from dspy_l2i.proposal.rules import Change, Edit, apply_edit
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.lineage import Lineage, PairedTest

MAX_ATTEMPTS = 2  # per failure; after that its label is likely wrong, or out of the model's reach
ROLLOUTS_PER_GROUP = 7  # the least that one edit and its tests take
COMBINATION_ROLLOUTS = 2  # per edit
CONFLICT_PROBE_SIZE = 3  # successes that show a severe conflict before the rest are paid for
MAX_TESTED_FAILURES = 6
MIN_REGRESSION_SAMPLE, MAX_REGRESSION_SAMPLE = 2, 12
LOSS_WEIGHT = 2  # the examples that an edit could break are sampled, and outnumber those that it should fix


@dataclass(frozen=True)
class _Child:
    group: FailureGroup
    edit: Edit
    row: int


class ErrorLearner:
    def __init__(self, lineage: Lineage, writer: RuleWriter, max_group_count: int, group_size: int) -> None:
        self._lineage, self._context, self._writer = lineage, lineage.context, writer
        self._max_group_count, self._group_size = max_group_count, group_size
        self._attempt_counts: Counter[int] = Counter()  # by column
        self._rejected_texts: dict[int, list[str]] = defaultdict(list)  # by column

    def list_open_failures(self) -> list[int]:
        """Return the columns of the failures that a rule may still correct. A provider's error is not one."""
        return [
            column
            for column, rollout in self._lineage.failures.items()
            if self._attempt_counts[column] < MAX_ATTEMPTS and not isinstance(rollout.error, dspy.LMError)
        ]

    def run_round(self, send: SendPrompts, allowance: Allowance) -> bool:
        """Return False if `allowance` covered no request to the writer."""
        lineage, affordable_count = self._lineage, self._context.evaluator.count_affordable(allowance)
        columns = sorted(filter(lineage.is_current, self.list_open_failures()), key=self._attempt_counts.__getitem__)
        group_count = min(self._max_group_count, max(affordable_count // ROLLOUTS_PER_GROUP, 1))
        failures = {column: lineage.latest[column] for column in columns}
        groups = group_failures(failures, self._context.topics, lineage.vectors, group_count)
        edits = self._writer.propose_edits(lineage.rules, [self._build_request(group) for group in groups], send)
        self.try_edits(groups, edits, allowance)
        return bool(edits or not groups)

    def try_edits(self, groups: Sequence[FailureGroup], edits: Sequence[Edit], allowance: Allowance) -> None:
        """Test each edit on its group and on what it could break, and advance the lineage by those that pass."""
        lineage, children = self._lineage, []
        for group, edit in zip(groups, edits, strict=False):
            rules = apply_edit(lineage.rules, edit)
            candidate = None if rules is None or not edit else lineage.candidate.with_rules(rules)
            if candidate and (row := lineage.add_child(candidate, "edited")) is not None:
                children.append(_Child(group, edit, row))
            else:
                self._attempt_counts.update(self._select_shown_failures(group))
        # An edit that cannot be tested completely is left for a later round, so that it takes no calls from the others.
        del children[max(self._context.evaluator.count_affordable(allowance) // (ROLLOUTS_PER_GROUP - 1), 1) :]
        accepted = self._test_children(children, allowance)
        for child in children:
            self._attempt_counts.update(self._select_shown_failures(child.group))
            if all(child is not each for each, _ in accepted):
                self._rejected_texts[child.group.columns[0]] += [each.new.text for each in child.edit if each.new]
        if accepted:
            self._combine_edits(accepted, allowance)

    def _select_shown_failures(self, group: FailureGroup) -> list[int]:
        """A third of a group is not shown, so that the test also measures whether an edit generalizes."""
        return group.columns[: min(self._group_size - 1, len(group.columns) - len(group.columns) // 3) or 1]

    def _build_request(self, group: FailureGroup) -> EditRequest:
        lineage, shown = self._lineage, self._select_shown_failures(group)
        describe_error = partial(self._context.evaluator.failures.describe_error, max_chars=None)
        records = [build_rollout_record(lineage.latest[column], "Failure", describe_error) for column in shown]
        for column in lineage.sort_by_similarity(lineage.latest.keys() - lineage.failures.keys(), shown)[:1]:
            records.insert(1, build_rollout_record(lineage.latest[column], "A similar success", describe_error))
        rejected_texts = dict.fromkeys(text for column in shown for text in self._rejected_texts[column])
        return EditRequest(group.description, records, list(rejected_texts))

    def _test_children(self, children: Sequence[_Child], allowance: Allowance) -> list[tuple[_Child, PairedTest]]:
        """Return the children that fix failures of their group and break little else, in descending gain."""
        lineage, count_affordable = self._lineage, self._context.evaluator.count_affordable
        size = count_affordable(allowance) // max(len(children), 1) - MIN_REGRESSION_SAMPLE - 1 - COMBINATION_ROLLOUTS
        tests = [(child.row, child.group.columns[: min(max(size, 1), MAX_TESTED_FAILURES)]) for child in children]
        results = zip(children, lineage.test_children(tests, allowance), strict=True)
        improving = sorted((each for each in results if each[1].net_gain > 0), key=lambda each: -each[1].net_gain)
        share = count_affordable(allowance) // max(len(improving), 1)
        size = min(max(share // 3, MIN_REGRESSION_SAMPLE + (share >= ROLLOUTS_PER_GROUP)), MAX_REGRESSION_SAMPLE)
        tests, sampled = [], set[int]()
        for child, _ in improving:
            tests.append((child.row, self._sample_at_risk(child, size, sampled)))
            sampled.update(tests[-1][1])
        accepted = []
        regressions = lineage.test_children(tests, allowance)
        for (child, gain), regression, (_, columns) in zip(improving, regressions, tests, strict=True):
            is_tested = len(regression.differences) >= min(MIN_REGRESSION_SAMPLE, len(columns))
            if is_tested and gain.net_gain > LOSS_WEIGHT * regression.loss:
                accepted.append((child, PairedTest(child.row, gain.differences | regression.differences)))
        return accepted

    def _sample_at_risk(self, child: _Child, size: int, sampled: set[int]) -> list[int]:
        """Return what the changed rules had fixed, near examples with other labels, and a third of any kind.

        The last are new examples that are not in `sampled`, so that they also reveal failures for the next round.
        """
        lineage, examples, failures = self._lineage, self._context.examples, self._lineage.failures
        columns = [column for column in range(len(lineage.vectors)) if column not in failures]
        strata = {examples[column].stratum for column in child.group.columns} - {""}
        others = [column for column in columns if examples[column].stratum not in strata]
        fixed_before = [column for change in child.edit if change.old for column in change.old.fixed_columns[:2]]
        near = dict.fromkeys([*fixed_before, *lineage.sort_by_similarity(others, child.group.columns)])
        sample = [column for column in near if column not in failures][: size - size // 3]
        columns.sort(key=lambda column: column in lineage.latest or column in sampled)
        return list(dict.fromkeys([*sample, *columns]))[:size]

    def _combine_edits(self, accepted: Sequence[tuple[_Child, PairedTest]], allowance: Allowance) -> None:
        """Apply the edits that change distinct rules. While they fail together, drop the worse half."""
        lineage, rules, applied = self._lineage, self._lineage.rules, []
        for child, test in accepted:
            add_evidence = partial(replace, fixed_columns=test.fixed_columns, broken_columns=test.broken_columns)
            edit = [Change(change.old, change.new and add_evidence(change.new)) for change in child.edit]
            if (edited := apply_edit(rules, edit)) is not None:
                rules = edited
                applied.append((test, lineage.candidate.with_rules(rules)))
        while len(applied) > 1:
            row = lineage.add_child(applied[-1][1], "combined")
            if row is not None and self._test_combination(row, [test for test, _ in applied], allowance):
                break
            del applied[len(applied) // 2 :]
        else:
            row = applied[0][0].row
        self._context.scores.set_rules(row, applied[-1][1].rules)
        lineage.advance(row, [test.row for test, _ in applied])

    def _test_combination(self, row: int, tests: Sequence[PairedTest], allowance: Allowance) -> bool:
        """Return whether `row` keeps half of the gain on one fixed example per edit, net of as many successes."""
        lineage = self._lineage
        fixed = [test.fixed_columns[0] for test in tests]
        passing = sorted(lineage.latest.keys() - lineage.failures.keys())[: len(tests)]
        if self._context.evaluator.count_affordable(allowance) < len(fixed) + len(passing):
            return False
        [probe] = lineage.test_children([(row, passing[:CONFLICT_PROBE_SIZE])], allowance)
        if 2 * probe.loss > CONFLICT_PROBE_SIZE:
            return False
        [combined] = lineage.test_children([(row, fixed + passing)], allowance)
        expected_gain = sum(test.differences[test.fixed_columns[0]] for test in tests)
        is_complete = len(combined.differences) == len({*fixed, *passing})
        return is_complete and combined.net_gain - (LOSS_WEIGHT - 1) * combined.loss >= expected_gain / 2
