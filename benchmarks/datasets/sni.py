"""Super-NaturalInstructions: the AdaIn paper's ten tasks, five more that suit small models, and any other by name."""

import json
from typing import Any

from benchmarks.datasets.conversion import ParsedTask, Row, TaskSpec
from benchmarks.datasets.sources import Origin

CREDIT = "Super-NaturalInstructions: Yizhong Wang, Swaroop Mishra et al. (2022), arXiv:2204.07705"
COMMIT = "ae457ac40dafe0cd3dcd1370f0a29da54f33df4a"
OTHER_COMMIT = "e0fd31052b21acea5bd95fb00253e1ee1f5d8259"
COMMITS = {  # each task is pinned to a commit that is known to hold it
    "task044_essential_terms_identifying_essential_words": COMMIT,
    "task095_conala_max_absolute_value": OTHER_COMMIT,
    "task110_logic2text_sentence_generation": COMMIT,
    "task181_outcome_extraction": COMMIT,
    "task240_tweetqa_question_generation": COMMIT,
    "task365_synthetic_remove_vowels": COMMIT,
    "task523_find_if_numbers_or_alphabets_are_more_in_list": COMMIT,  # the nearest name to the paper's short one
    "task672_nummersense": OTHER_COMMIT,
    "task1409_dart_text_generation": COMMIT,
    "task1664_winobias_text_generation": COMMIT,
    # Not in the paper:
    "task107_splash_question_to_sql": OTHER_COMMIT,
    "task114_is_the_given_word_longest": COMMIT,
    "task429_senteval_tense": OTHER_COMMIT,
    "task430_senteval_subject_count": OTHER_COMMIT,
    "task1146_country_capital": OTHER_COMMIT,
}
MAX_LABELS = 10
MIN_ROWS_PER_LABEL = 5  # on average; with fewer, the outputs are treated as free text


def parse_task(text: str) -> ParsedTask:
    """Upstream scores classification by exact match, and the rest by ROUGE-L."""
    data = json.loads(text)
    rows = [Row(instance["input"], _to_list(instance["output"])) for instance in data["Instances"]]
    labels = sorted({output.strip() for row in rows for output in row.outputs})
    is_classification = len(labels) <= min(MAX_LABELS, len(rows) / MIN_ROWS_PER_LABEL)
    contributors, sources, licences = (
        ", ".join(_to_list(data.get(name, "unknown"))) for name in ("Contributors", "Source", "Instance License")
    )
    metadata: dict[str, Any] = {
        "metric": "exact_match" if is_classification else "rouge_l",
        "licence": f"{licences} (instances); Apache-2.0 (definition)",
        "credit": f"{CREDIT}; task contributed by {contributors}; data: {sources}",
        "reference_instructions": [definition.strip() for definition in _to_list(data["Definition"])],
    }
    return ParsedTask(rows, metadata=metadata | ({"labels": labels} if is_classification else {}))


def create_task_spec(name: str) -> TaskSpec:
    origin = Origin("allenai/natural-instructions", COMMITS.get(name, COMMIT), "tasks/", "sni/tasks/")
    return TaskSpec("sni", name, origin, [f"{name}.json"], parse_task, {})


def _to_list(value: str | list[str]) -> list[str]:
    """Older files have a string where newer ones have a list."""
    return [value] if isinstance(value, str) else value


TASKS = [create_task_spec(name) for name in COMMITS]
