"""The labels and output fields for which rules are induced."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import dspy

from dspy_l2i.program.rendering import (
    describe_fields,
    get_choices,
    iterate_leaves,
    normalize,
    render_fields,
    to_json_data,
)
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.leak_filter import collect_label_names
from dspy_l2i.proposal.prompts import MAX_LABEL_CHARS
from dspy_l2i.proposal.value_patterns import find_confidential_values

MIN_EXAMPLES_PER_LABEL = 3  # on average, for a field whose type lists no choices
MAX_NUMERIC_LABELS = 5  # more distinct numbers are quantities
MIN_EXTRACTED_SHARE = 0.95


@dataclass(frozen=True)
class Topic:
    """One label of a categorical `field` or, if `label` is None, any other field. `field` is a dotted path."""

    field: str
    label: str | None
    name: str  # the label, "field=label" if there are several fields, or the field
    indices: Sequence[int]  # of the exemplars that have it
    is_extracted: bool = False  # its values are spans of the input
    is_optional: bool = False  # some exemplars leave it empty


def flatten_outputs(outputs: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the scalars in `outputs` by dotted path, without empty ones."""
    values: dict[str, list[str]] = defaultdict(list)
    for path, value in iterate_leaves(to_json_data(outputs)):
        if value not in (None, ""):
            values[path].append(str(value))
    return dict(values)


def find_topics(exemplars: Mapping[int, Exemplar], signature: type[dspy.Signature]) -> list[Topic]:
    """Return the topics of the labelled `exemplars`: by field, and within a field by descending frequency."""
    labelled = {index: exemplar for index, exemplar in exemplars.items() if not exemplar.rating}
    declared_names = set(re.findall(r"\w+", " ".join(describe_fields(signature))))
    values_by_path: dict[str, dict[int, list[str]]] = defaultdict(dict)
    mapping_paths = set()  # the keys below these are data, which must not become the names of rules
    for index, exemplar in labelled.items():
        for full_path, values in flatten_outputs(exemplar.outputs).items():
            name, *keys = full_path.split(".")
            path = ".".join([name, *takewhile(declared_names.__contains__, keys)])
            values_by_path[path].setdefault(index, []).extend(values)
            if path != full_path:
                mapping_paths.add(path)
    label_names, topics = set(collect_label_names(labelled.values()).split("\n")), []
    for path, values_by_index in values_by_path.items():
        counts = Counter(value for values in values_by_index.values() for value in values)
        annotation = getattr(signature.output_fields.get(path), "annotation", None)
        if path in mapping_paths or not _is_categorical(counts, annotation, label_names):
            topics.append(_describe_field(path, values_by_index, labelled))
            continue
        for label, _ in counts.most_common():
            indices = [index for index, values in values_by_index.items() if label in values]
            topics.append(Topic(path, label, f"{path}={label}" if len(values_by_path) > 1 else label, indices))
    return topics


def find_topic_name(rule_text: str, topics: Sequence[Topic]) -> str:
    """Return the name of the topic that a rule of the form "name: text" defines, or an empty string."""
    prefixes = {normalize(rule_text[:index]) for index, character in enumerate(rule_text) if character == ":"}
    return next((topic.name for topic in topics if normalize(topic.name) in prefixes), "")


def _is_categorical(counts: Counter[str], annotation: Any, label_names: set[str]) -> bool:
    """Labels are saved and sent in prompts, so undeclared ones must be short and hold no contact detail or secret."""
    if counts.keys() <= set(map(str, (True, False) if annotation is bool else get_choices(annotation))):
        return True
    if not (1 < len(counts) <= counts.total() / MIN_EXAMPLES_PER_LABEL and counts.keys() <= label_names):
        return False
    if any(len(label) > MAX_LABEL_CHARS or any(find_confidential_values(label)) for label in counts):
        return False
    return len(counts) <= MAX_NUMERIC_LABELS or any(character.isalpha() for label in counts for character in label)


def _describe_field(path: str, values_by_index: Mapping[int, list[str]], exemplars: Mapping[int, Exemplar]) -> Topic:
    is_span = [
        value.casefold() in render_fields(exemplars[index].inputs).casefold()
        for index, values in values_by_index.items()
        for value in values
    ]
    is_extracted = sum(is_span) >= MIN_EXTRACTED_SHARE * len(is_span)
    return Topic(path, None, path, list(values_by_index), is_extracted, len(values_by_index) < len(exemplars))
