"""Instruction Induction: 24 tasks, with upstream's split and its annotators' instructions."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.datasets.conversion import ParsedTask, Row, TaskSpec, normalize_text
from benchmarks.datasets.sources import Origin

ORIGIN = Origin(
    "orhonovich/instruction-induction",
    "f7304ae0a35239c9819a08f93fd58426f6b4e4c1",
    "data/",
    "instruction_induction/data/",
)
CREDIT = "Or Honovich, Uri Shaham, Samuel R. Bowman, Omer Levy (2022), Instruction Induction, arXiv:2205.10782"
NAMES = """
active_to_passive antonyms cause_and_effect common_concept diff first_word_letter informal_to_formal larger_animal
letters_list negation num_to_verbal orthography_starts_with rhymes second_word_letter sentence_similarity sentiment
singular_to_plural sum synonyms taxonomy_animal translation_en-de translation_en-es translation_en-fr word_in_context
"""
METRICS = {
    "common_concept": "f1",
    "informal_to_formal": "f1",
    "orthography_starts_with": "set_match",
    "taxonomy_animal": "set_match",
    "synonyms": "contains",
}
EXTRA_METADATA = {
    "rhymes": {
        "notes": "Upstream accepts the input as its own rhyme, so echoing scores 100%. Here it is not accepted."
    },
    "word_in_context": {"licence": "Apache-2.0; the sentences come from WiC, CC BY-NC 4.0"},
}


def parse_task(induce: str, execute: str, annotations: str) -> ParsedTask:
    train, test = (
        [row for example in json.loads(text)["examples"].values() for row in _parse_example(example)]
        for text in (induce, execute)
    )
    return ParsedTask(train, test, {"reference_instructions": json.loads(annotations)["annotations"]})


def _parse_example(example: dict[str, Any]) -> Iterator[Row]:
    if "cause" in example:  # both orders, so that the position does not predict the label
        cause, effect = example["cause"], example["effect"]
        yield Row(f"Sentence 1: {cause} Sentence 2: {effect}", [cause])
        yield Row(f"Sentence 1: {effect} Sentence 2: {cause}", [cause])
    elif "items" in example:
        yield Row(", ".join(example["items"]), [example["concept"], *example["all_common_concepts"]])
    elif "other_rhymes" in example:
        word, rhymes = example["input"], [example["output"], *example["other_rhymes"]]
        yield Row(word, [rhyme for rhyme in rhymes if normalize_text(rhyme) != normalize_text(word)])
    else:
        alternatives = example.get("possible_translations") or example.get("possible_outputs") or []
        yield Row(str(example["input"]), [str(example["output"]), *alternatives])


TASKS = [
    TaskSpec(
        "instruction_induction",
        name,
        ORIGIN,
        [f"{directory}/{name}.json" for directory in ("raw/induce", "raw/execute", "annotations")],
        parse_task,
        {"metric": METRICS.get(name, "exact_match"), "licence": "Apache-2.0", "credit": CREDIT}
        | EXTRA_METADATA.get(name, {}),
    )
    for name in NAMES.split()
]
