"""Paired tests of what a router can add to a list of rules: a shortlist of labels, and a number of demos."""

from dataclasses import replace
from functools import cache

import numpy as np

from dspy_l2i.adain.policy_builder import AUTO_DEMO_COUNT, PolicyBuilder
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.lineage import Lineage, PairedTest
from dspy_l2i.search.variants import FIRST_BATCH_SIZE, MIN_GAIN, try_variant

MAX_SHORTLIST_DEFICIT = 0.15  # a shortlist whose first label is less accurate than the LM by more is not tested
MIN_EXAMPLES_FOR_MORE, MIN_EXAMPLES_FOR_FEWER = 12, 30  # demos; a tie on fewer examples is no evidence
ACCURACY_SAMPLE_SIZE = 200
MAX_CLOSE_LOSS = 2  # in examples
RETEST_SHARE = 0.65  # of the affordable rollouts, for new examples; the rest pays for the shortlist on some of them


def select_routing(builder: PolicyBuilder, lineage: Lineage, allowance: Allowance) -> None:
    """Advance `lineage` to each variant that wins."""
    if builder.can_shortlist and lineage.latest and not lineage.candidate.shortlists_labels:
        _try_shortlist(builder, lineage, allowance)
    if builder.config.demos == "auto" and builder.demo_count:
        _select_demo_count(lineage, allowance)


def _try_shortlist(builder: PolicyBuilder, lineage: Lineage, allowance: Allowance) -> None:
    """Test a shortlist on the evaluated examples. If that is undecided, evaluate more and test it once again."""
    example_count, count_affordable = len(builder.vectors), lineage.context.evaluator.count_affordable
    find_shortlists = cache(builder.find_shortlists)
    sample = map(find_shortlists, range(min(example_count, ACCURACY_SAMPLE_SIZE)))
    miss_rate = np.mean([any([label] != labels[:1] for label, labels in pairs) for pairs in sample])
    if miss_rate - len(lineage.failures) / len(lineage.latest) > MAX_SHORTLIST_DEFICIT:
        return
    variant = replace(lineage.candidate, shortlists_labels=True)
    for is_first_test in (True, False):
        failures, evaluated = lineage.failures, [column for column in sorted(lineage.latest) if column < example_count]
        # A shortlist is not expected to fix an example whose label it lacks, or to break one that it gets exactly.
        columns = [
            column
            for column in evaluated
            if any(
                label in labels if column in failures else [label] != labels
                for label, labels in find_shortlists(column)
            )
        ]
        test = try_variant(lineage, variant, "with a label shortlist", columns, MIN_GAIN * len(evaluated), allowance)
        if not is_first_test or (test and not _is_undecided(test, lineage)):
            return
        new_count = min(int(count_affordable(allowance) * RETEST_SHARE), len(evaluated))
        lineage.evaluate_columns(range(min(len(evaluated) + new_count, example_count)), allowance)


def _is_undecided(test: PairedTest, lineage: Lineage) -> bool:
    tested_failures = lineage.failures.keys() & test.differences.keys()
    is_ignored = not test.fixed_columns and len(tested_failures) >= FIRST_BATCH_SIZE - 1
    return test.row != lineage.row and not is_ignored and test.net_gain > -MAX_CLOSE_LOSS


def _select_demo_count(lineage: Lineage, allowance: Allowance) -> None:
    """More demos must gain, and fewer win a tie."""
    for count in (2 * AUTO_DEMO_COUNT, 0, AUTO_DEMO_COUNT // 2):
        columns = sorted(lineage.latest)[: lineage.context.evaluator.count_affordable(allowance) // 2]
        has_more = count > AUTO_DEMO_COUNT
        if len(columns) < (MIN_EXAMPLES_FOR_MORE if has_more else MIN_EXAMPLES_FOR_FEWER):
            continue
        variant, min_gain = (
            replace(lineage.candidate, nearest_demo_count=count),
            MIN_GAIN * len(columns) if has_more else 0,
        )
        test = try_variant(lineage, variant, f"with {count} demos", columns, min_gain, allowance)
        if test and test.row == lineage.row:
            return
