"""GSM8K, AQuA and SVAMP."""

import json
import re

from benchmarks.datasets.conversion import ParsedTask, Row, TaskSpec, create_choice_row, parse_json_lines
from benchmarks.datasets.sources import Origin


def parse_gsm8k(*texts: str) -> ParsedTask:
    train, test = (
        [Row(line["question"], [line["answer"].split("####")[1].replace(",", "")]) for line in parse_json_lines(text)]
        for text in texts
    )
    return ParsedTask(train, test)


def parse_aqua(*texts: str) -> ParsedTask:
    """The files are JSON Lines, despite their names. Each option starts with its letter."""
    train, test = (
        [
            create_choice_row(
                line["question"].strip(),
                [re.sub(r"^(?:[A-E]\)\s*)+", "", option).strip() for option in line["options"]],
                ["ABCDE".index(line["correct"])],
            )
            for line in parse_json_lines(text)
        ]
        for text in texts
    )
    return ParsedTask(train, test)


def parse_svamp(text: str) -> ParsedTask:
    """Problems are variations on a shared body, which often lacks its full stop."""
    rows = []
    for problem in json.loads(text):
        body, answer = problem["Body"].strip(), str(problem["Answer"]).removesuffix(".0")
        body += "" if body.endswith((".", "?", "!")) else "."
        rows.append(Row(f"{body} {problem['Question']}", [answer], body))
    return ParsedTask(rows)


TASKS = [
    TaskSpec(
        "math",
        "gsm8k",
        Origin(
            "openai/grade-school-math",
            "3101c7d5072418e28b9008a6636bde82a006892c",
            "grade_school_math/data/",
            "math/gsm8k/",
        ),
        ["train.jsonl", "test.jsonl"],
        parse_gsm8k,
        {
            "metric": "numeric",
            "licence": "MIT",
            "credit": "Karl Cobbe et al. (2021), Training Verifiers to Solve Math Word Problems, arXiv:2110.14168; "
            "OpenAI and its contracted problem writers",
        },
    ),
    TaskSpec(
        "math",
        "aqua",
        Origin("google-deepmind/AQuA", "26b64ed1f22208c6742f47df547dfd65088ec30d", "", "math/aqua/"),
        ["dev.json", "test.json"],
        parse_aqua,
        {
            "metric": "choice",
            "licence": "Apache-2.0",
            "credit": "Wang Ling, Dani Yogatama, Chris Dyer, Phil Blunsom (2017), Program Induction by Rationale "
            "Generation; Google/DeepMind and crowd workers",
            "notes": "train is upstream's dev split.",
        },
    ),
    TaskSpec(
        "math",
        "svamp",
        Origin("arkilpatel/SVAMP", "689d7ccac74b9983a2ac7cc3b264f441b99e7c53", "", "math/svamp/"),
        ["SVAMP.json"],
        parse_svamp,
        {
            "metric": "numeric",
            "licence": "MIT",
            "credit": "Arkil Patel, Satwik Bhattamishra, Navin Goyal (2021), Are NLP Models really able to Solve "
            "Simple Math Word Problems?",
        },
    ),
]
