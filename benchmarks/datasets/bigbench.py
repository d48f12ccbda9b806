"""The AIO paper's 11 BIG-bench tasks, from the copies that APE and BIG-Bench Hard publish."""

import json
import random
import re
from functools import partial
from typing import Any

from benchmarks.datasets.conversion import ParsedTask, Row, TaskSpec, create_choice_row, normalize_text
from benchmarks.datasets.sources import Origin

APE = Origin(
    "keirp/automatic_prompt_engineer", "eac521c79a78965245ce7745dcc9f6b0792c7ec7", "data/bigbench-ii/", "bigbench/"
)
BIG_BENCH_HARD = Origin(
    "suzgunmirac/BIG-Bench-Hard", "9ee07bd481feebf959a6b59d61ea57bdcf30964d", "bbh/", "bigbench/bbh/"
)
CREDIT = "The BIG-bench task authors; Srivastava et al. (2022), Beyond the Imitation Game, arXiv:2206.04615"
ATTRIBUTIONS = {  # by task: the suffixes of its credit and of its licence
    "epistemic_reasoning": ("", "; its sentences appear to come from SNLI, CC BY-SA 4.0"),
    "implicatures": ("; dialogues: Elizabeth Jasmi George, Radhika Mamidi (2020)", ""),
    "logical_fallacy_detection": ("", ""),
    "movie_recommendation": ("; MovieLens (GroupLens)", "; derived from MovieLens, which restricts commercial use"),
    "navigate": ("", ""),
    "object_counting": ("", ""),
    "presuppositions_as_nli": ("; NOPE: Parrish et al. (2021) and crowd workers", "; premises come from COCA"),
    "question_selection": ("; SQuAD (Rajpurkar et al. 2016) and Wikipedia contributors", "; passages are CC BY-SA"),
    "timedial": ("; TimeDial: Qin et al. (2021)", "; the original release is CC BY-NC-SA 4.0"),
    "winowhy": ("; WinoWhy: Hongming Zhang, Xinran Zhao, Yangqiu Song (2020) and crowd workers", ""),
}
TASKS_WITH_SHARED_PASSAGES = ("presuppositions_as_nli", "question_selection", "timedial", "winowhy")
PASSAGE_PREFIX_CHARS = 30  # variants of one passage differ only after this prefix


def parse_ape_task(name: str, text: str) -> ParsedTask:
    data = json.loads(text)
    examples = [
        example | {"input": example["input"].strip().removesuffix("The answer is:").strip()}
        for example in data["examples"]
    ]
    instructions = [
        data[field_name].strip() for field_name in ("task_prefix", "description") if data.get(field_name, "").strip()
    ]
    metadata = {"metric": "choice", "canary": data["canary"], "reference_instructions": instructions}
    if "target" in examples[0]:  # a count, as a word and in digits
        rows = [Row(example["input"], sorted(example["target"], key=str.isdigit)[::-1]) for example in examples]
        return ParsedTask(rows, metadata=metadata | {"metric": "exact_match"})
    groups = {
        example["input"]: _get_passage_prefix(example["input"]) if name in TASKS_WITH_SHARED_PASSAGES else ""
        for example in examples
    }
    labels = list(examples[0]["target_scores"])
    if all(example["target_scores"].keys() == set(labels) for example in examples):
        options = "\nOptions:" + "".join(f"\n- {label}" for label in labels)
        rows = [
            Row(example["input"] + options, _get_correct_options(example), groups[example["input"]])
            for example in examples
        ]
        return ParsedTask(rows, metadata=metadata | {"labels": labels})
    # Upstream repeats a question with other options, and may always have the correct one first, or last.
    questions, rng = {normalize_text(example["input"]): example for example in examples}.values(), random.Random(0)
    return ParsedTask(
        [_create_shuffled_row(example, groups[example["input"]], rng) for example in questions], metadata=metadata
    )


def parse_hard_task(text: str) -> ParsedTask:
    data, rows = json.loads(text), []
    for example in data["examples"]:
        question, options = example["input"].split("\nOptions:\n")
        letters, texts = zip(*(line.split(" ", 1) for line in options.split("\n")), strict=True)
        rows.append(create_choice_row(question, texts, [letters.index(example["target"])], " ".join(sorted(texts))))
    return ParsedTask(rows, metadata={"canary": data["canary"]}, test_fraction=0.6)


def _get_correct_options(example: dict[str, Any]) -> list[str]:
    return [option for option, score in example["target_scores"].items() if score == 1]


def _create_shuffled_row(example: dict[str, Any], group: str, rng: random.Random) -> Row:
    options = list(example["target_scores"])
    rng.shuffle(options)
    return create_choice_row(
        example["input"], [text.strip() for text in options], map(options.index, _get_correct_options(example)), group
    )


def _get_passage_prefix(text: str) -> str:
    passage = re.split(r"Context:|Sentence 1:", text, maxsplit=1)[-1].partition("Sentence 2:")[0]
    return normalize_text(passage)[:PASSAGE_PREFIX_CHARS]


TASKS = [
    *(
        TaskSpec(
            "bigbench",
            name,
            APE,
            [f"{name}/task.json"],
            partial(parse_ape_task, name),
            {"licence": f"Apache-2.0 (BIG-bench){terms}", "credit": CREDIT + credit},
        )
        for name, (credit, terms) in ATTRIBUTIONS.items()
    ),
    TaskSpec(
        "bigbench",
        "hyperbaton",
        BIG_BENCH_HARD,
        ["hyperbaton.json"],
        parse_hard_task,
        {
            "metric": "choice",
            "licence": "MIT (BIG-Bench Hard); Apache-2.0 (BIG-bench)",
            "credit": f"{CREDIT}; subset: Mirac Suzgun et al. (2022), arXiv:2210.09261",
            "reference_instructions": ["Order adjectives correctly in English sentences."],
        },
    ),
]
