"""The conversion steps that all suites share: deduplication, splitting and the task file's format."""

import json
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from benchmarks.datasets.sources import Origin, SourceCache, SourceError

MAX_TRAIN_ROWS, MAX_TEST_ROWS = 400, 300


@dataclass(frozen=True)
class Row:
    input: str
    outputs: list[str]
    group: str = ""  # rows with the same group go to the same split when `test` is None


@dataclass
class ParsedTask:
    """If `test` is None, `train` is split by `test_fraction`. `metadata` is copied into the task file."""

    train: list[Row]
    test: list[Row] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    test_fraction: float = 3 / 7
    balanced: bool = False  # keep the same number of rows for each of metadata["labels"]


@dataclass(frozen=True)
class TaskSpec:
    suite: str
    name: str
    origin: Origin
    files: Sequence[str]
    parse: Callable[..., ParsedTask]  # takes the text of each file
    metadata: dict[str, Any]  # the entries that do not depend on the source files

    @property
    def qualified_name(self) -> str:
        return f"{self.suite}/{self.name}"

    def convert(self, cache: SourceCache) -> dict[str, Any]:
        origin, paths = self.origin, [cache.fetch_file(self.origin, name) for name in self.files]
        try:
            rows = self.parse(*(path.read_text(encoding="utf-8-sig") for path in paths))
            train, test = build_splits(rows)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SourceError(
                f"Cannot convert {', '.join(map(str, paths))}: {type(error).__name__}: {error}"
            ) from error
        path = ", ".join(origin.remote_prefix + name for name in self.files)
        return {
            "name": self.name,
            "suite": self.suite,
            "source": {"repo": origin.repo, "path": path, "commit": origin.commit},
            "reference_instructions": [],
            **self.metadata,
            **rows.metadata,
            "train": [{"input": row.input, "outputs": row.outputs} for row in train],
            "test": [{"input": row.input, "outputs": row.outputs} for row in test],
        }


def build_splits(rows: ParsedTask) -> tuple[list[Row], list[Row]]:
    """Return the train and test splits: deduplicated, disjoint, shuffled and truncated to their maximum sizes."""
    rng = random.Random(0)
    if rows.test is None:
        train, test = _split_rows(_deduplicate_rows(rows.train), rows.test_fraction, rng)
    else:
        test_inputs = {normalize_text(row.input) for row in rows.test}
        train, test = (
            [row for row in _deduplicate_rows(rows.train) if normalize_text(row.input) not in test_inputs],
            _deduplicate_rows(rows.test),
        )
    for split, max_rows in ((train, MAX_TRAIN_ROWS), (test, MAX_TEST_ROWS)):
        rng.shuffle(split)
        split[:] = _balance_labels(split, rows.metadata["labels"], max_rows) if rows.balanced else split[:max_rows]
    if not train or not test:
        raise ValueError(f"there are too few usable examples ({len(train)} train, {len(test)} test)")
    return train, test


def normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def parse_json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line.strip()]  # splitlines() would split at U+2028 too


def create_choice_row(question: str, options: Sequence[str], correct_indices: Iterable[int], group: str = "") -> Row:
    """Return a multiple-choice row that accepts a correct option's text or its letter."""
    lines = [f"({ascii_uppercase[index]}) {option}" for index, option in enumerate(options)]
    outputs = [
        form
        for index in correct_indices
        for form in (options[index], ascii_uppercase[index], f"({ascii_uppercase[index]})")
    ]
    return Row("\n".join([question, "Options:", *lines]), outputs, group)


def _group_rows(rows: Iterable[Row], get_key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(get_key(row), []).append(row)
    return list(groups.values())


def _deduplicate_rows(rows: list[Row]) -> list[Row]:
    """Keep one row per input. Drop an input whose rows have conflicting outputs."""
    stripped_rows = [
        Row(row.input.strip(), list(dict.fromkeys(filter(None, map(str.strip, row.outputs)))), row.group)
        for row in rows
    ]
    groups = _group_rows(
        (row for row in stripped_rows if row.input and row.outputs), lambda row: normalize_text(row.input)
    )
    return [group[0] for group in groups if len({frozenset(map(normalize_text, row.outputs)) for row in group}) == 1]


def _split_rows(rows: list[Row], test_fraction: float, rng: random.Random) -> tuple[list[Row], list[Row]]:
    groups = _group_rows(rows, lambda row: normalize_text(row.group or row.input))
    rng.shuffle(groups)
    train: list[Row] = []
    test: list[Row] = []
    for group in groups:
        (test if len(test) + len(group) <= round(len(rows) * test_fraction) else train).extend(group)
    return train, test


def _balance_labels(rows: list[Row], labels: Sequence[str], max_rows: int) -> list[Row]:
    classes = [[row for row in rows if row.outputs[0] == label] for label in labels]
    rows_per_label = min(max_rows // len(labels), *map(len, classes))
    selected_inputs = {row.input for members in classes for row in members[:rows_per_label]}
    return [row for row in rows if row.input in selected_inputs]
