"""Validation of the user's examples, and their split into search and holdout sets."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import dspy

from dspy_l2i.dspy_compat import get_input_keys
from dspy_l2i.errors import SetupError
from dspy_l2i.evaluation.rollout import KeyedExample
from dspy_l2i.evaluation.significance import MIN_PAIRS
from dspy_l2i.program.rendering import render_value
from dspy_l2i.routing.routes import MAX_COPIES
from dspy_l2i.search.duplicates import DuplicateGroup, group_duplicates

MAX_EXAMPLES = 200_000
MAX_EXAMPLE_CHARS = 2_000_000
MAX_SEARCH_EXAMPLES = 4000  # larger sets change no decision, so they are sampled
MAX_HOLDOUT_EXAMPLES = 1000
MIN_HOLDOUT_RATIO = 0.6  # of the expected size of the holdout set


@dataclass(frozen=True)
class Split:
    search: list[KeyedExample]
    holdout: list[KeyedExample]  # one example per group of near-duplicates, and no group is also in `search`


def validate_examples(examples: Any, name: str, *, allow_empty: bool = False) -> list[dspy.Example]:
    if not isinstance(examples, Iterable) or isinstance(examples, str | Mapping | dspy.Example):
        raise SetupError(f"{name} must be a list of dspy.Example, not {type(examples).__name__}.")
    examples = list(islice(examples, MAX_EXAMPLES + 1))
    if not (examples or allow_empty):
        raise SetupError(f"{name} is empty. Give at least {2 * MIN_PAIRS} examples; 60 or more work best.")
    if len(examples) > MAX_EXAMPLES:
        raise SetupError(f"{name} exceeds the limit of {MAX_EXAMPLES:,} examples. Pass a sample of it.")
    for index, example in enumerate(examples):
        if problem := _find_problem(example):
            raise SetupError(f"{name}[{index}] {problem}")
    return list(examples)


def _find_problem(example: Any) -> str | None:
    if not isinstance(example, dspy.Example):
        return f"is a {type(example).__name__}. Make it a dspy.Example(...).with_inputs(...)."
    inputs = get_input_keys(example)
    if not inputs:
        return "has no inputs marked. Use example = example.with_inputs('field', ...), which returns a copy."
    if not inputs & set(example.keys()):
        return (
            f"marks {sorted(inputs, key=str)} as inputs, but its fields are {example.keys()}. Correct with_inputs(...)."
        )
    if sum(len(render_value(value)) for value in example.values()) > MAX_EXAMPLE_CHARS:
        return f"exceeds the limit of {MAX_EXAMPLE_CHARS:,} characters of text. Shorten it or leave it out."
    return None


def split_examples(
    trainset: list[dspy.Example], valset: list[dspy.Example], seed: int, label_names: Collection[str] = ()
) -> Split:
    """Hold out `valset`, or a part of `trainset` if `valset` is too small. Near-duplicates stay on one side.

    A group is held out if its seeded hash is below a share that never grows with the data. So adding examples moves
    no search example into the holdout set, except to reach the minimum sizes.
    """
    groups = group_duplicates([*valset, *trainset], len(valset), seed, 2 * MIN_PAIRS, label_names)
    if len(groups) < 2 * MIN_PAIRS and not valset:
        raise SetupError(
            f"There are {len(groups)} distinct inputs. Give at least {2 * MIN_PAIRS}. Near-duplicates count as one."
        )
    holdout, search = ([group for group in groups if group.is_in_valset is side] for side in (True, False))
    is_repeated = any(group.is_in_valset and group.is_in_trainset for group in groups)
    if len(search) < MIN_PAIRS and is_repeated:  # the same set is often passed twice
        return split_examples([*valset, *trainset], [], seed, label_names)
    if len(search) < MIN_PAIRS or len(groups) < 2 * MIN_PAIRS:
        raise SetupError(
            f"trainset has {len(search)} distinct inputs and valset has {len(holdout)}. Give at least {MIN_PAIRS} in "
            f"trainset, as valset isn't searched, and {2 * MIN_PAIRS} in all."
        )
    if len(holdout) < MIN_PAIRS:
        holdout += _select_holdout(search, _compute_holdout_share(len(groups)), MIN_PAIRS - len(holdout))
        search = sorted(set(search) - set(holdout), key=lambda group: group.position)
    # Later copies of an input come last, so that each prefix of the search examples is mostly independent evidence.
    ordered = _order_stratified(search[::-1], cover_first=True)
    copies = (group.examples[index] for index in range(MAX_COPIES) for group in ordered if index < len(group.examples))
    held_out = [group.examples[0] for group in _order_stratified(holdout, cover_first=False)]
    return Split(list(islice(copies, MAX_SEARCH_EXAMPLES)), held_out[:MAX_HOLDOUT_EXAMPLES])


def _compute_holdout_share(group_count: int) -> float:
    """Return a third of a large set, but half of a small one, because an unproven gain is not returned."""
    return min(max(min(1 / 2, 50 / group_count), 1 / 3), MAX_HOLDOUT_EXAMPLES / group_count)


def _select_holdout(groups: list[DuplicateGroup], share: float, min_count: int) -> list[DuplicateGroup]:
    """Return the leading `groups`, which are sorted by position, except for the last of each stratum."""
    last_groups = set({group.stratum: group for group in groups}.values())
    eligible = sorted(groups, key=last_groups.__contains__)[:-MIN_PAIRS]
    count = sum(group.position < share and group not in last_groups for group in eligible)
    return eligible[: max(count, min_count, int(MIN_HOLDOUT_RATIO * share * len(groups)))]


def _order_stratified(groups: list[DuplicateGroup], *, cover_first: bool) -> list[DuplicateGroup]:
    """Interleave the strata so that each prefix has their proportions. `cover_first` starts with one of each."""
    sizes, ranks, keys = Counter(group.stratum for group in groups), Counter[str](), {}
    offsets: dict[str, float] = {}
    for group in groups:
        offset = offsets.setdefault(group.stratum, group.position * 1e6 % 1)  # uniform, whatever the order of `groups`
        rank = ranks[group.stratum]
        keys[group] = (cover_first and rank > 0, (rank + offset) / sizes[group.stratum])
        ranks[group.stratum] += 1
    return sorted(groups, key=keys.__getitem__)
