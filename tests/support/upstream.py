"""Synthetic source files in the formats of the upstream benchmark suites."""

import csv
import io
import json

from benchmarks.datasets.applied import BANKING_INTENTS, TRANSFER_INTENTS

ROW_COUNT = 21


def create_source_texts(task):
    """Return the text of each file in `task.files`."""
    return [_FILE_FACTORIES[task.suite](task.name, file_index) for file_index in range(len(task.files))]


def write_source_files(directory, task, texts=None):
    for name, text in zip(task.files, texts or create_source_texts(task), strict=True):
        path = directory / task.origin.local_prefix / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())


def format_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def format_big_bench(examples):
    metadata = {"canary": "a canary", "description": "What it tests", "task_prefix": "Do this.\n"}
    return json.dumps(metadata | {"examples": examples})


def format_csv(rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def create_timex_case(text, mentions, reference_date):
    """`mentions` lists (type name, TIMEX values). A mention with no values has a null resolution."""
    results = [
        {
            "TypeName": f"datetimeV2.{type_name}",
            "Resolution": {"values": [{"timex": timex} for timex in timexes]} if timexes else None,
        }
        for type_name, timexes in mentions
    ]
    context = {"Context": {"ReferenceDateTime": f"{reference_date}T12:00:00"}} if reference_date else {}
    return {"Input": text, "Results": results} | context


def _get_row_ids(file_index):
    return range(100 * file_index, 100 * file_index + ROW_COUNT)


def _create_induction_file(name, file_index):
    def create_example(n):
        pair = {"input": f"in{n}", "output": f"out{n}"}
        return {
            "cause_and_effect": {"cause": f"Tap {n} ran.", "effect": f"Bath {n} filled."},
            "common_concept": {"items": [f"a{n}", "b", "c"], "concept": "roll.", "all_common_concepts": ["x", "roll."]},
            "rhymes": pair | {"other_rhymes": [f"in{n}", f"tin{n}", f"out{n}"]},
            "translation_en-de": pair | {"possible_translations": ["Grüße", f"out{n}"]},
            "word_in_context": pair | {"output": "same", "possible_outputs": ["same", "yes"]},
        }.get(name, pair)

    if file_index == 2:
        return json.dumps({"annotations": ["Do it."]})
    return json.dumps(
        {
            "metadata": {"num_examples": ROW_COUNT},
            "examples": {n + 1: create_example(n) for n in _get_row_ids(file_index)},
        }
    )


def _create_big_bench_file(name, file_index):
    def create_example(n):
        if name == "hyperbaton":
            return {"input": f"Which?\nOptions:\n(A) red big {n}\n(B) big red {n}", "target": "(B)"}
        if name == "object_counting":
            return {"input": f"I have a pen and cup {n}.", "target": ["two", "2"]}
        if name in ("movie_recommendation", "question_selection", "timedial"):
            return {"input": f"Question {n}", "target_scores": {f"right {n} ": 1, "wrong": 0, "worse": 0}}
        scores = {"yes": 1, "no": 0} if n % 2 else {"no": 1, "yes": 0}
        return {"input": f"Is {n} odd?\nThe answer is: ", "target_scores": scores}

    return format_big_bench([create_example(n) for n in _get_row_ids(file_index)])


def _create_math_file(name, file_index):
    row_ids = _get_row_ids(file_index)
    if name == "gsm8k":
        return format_json_lines(
            {"question": f"Add\u2028{n}.", "answer": f"<<1+1=2>>2\n#### 1,{n:03}"} for n in row_ids
        )
    if name == "aqua":
        options = ["A)1", "B) A + B", "C)C)3", "D)4", "E)None of these"]
        return format_json_lines({"question": f"Sum {n}?", "options": options, "correct": "C"} for n in row_ids)
    return json.dumps([{"Body": f"Jo has {n // 3}", "Question": f"Part {n}?", "Answer": n * 2.5} for n in row_ids])


def _create_sni_file(name, file_index):
    instances = [
        {"id": str(n), "input": f"in{n}", "output": [["Past", "Present"][n % 2]] if "tense" in name else [f"{n}", "x"]}
        for n in _get_row_ids(file_index)
    ]
    metadata = {"Contributors": ["its contributor"], "Source": ["its source"], "Instance License": ["MIT"]}
    return json.dumps(metadata | {"Definition": ["Do it."], "Instances": instances})


def _create_applied_file(name, file_index):
    return _APPLIED_FILE_FACTORIES[name.partition("_")[0]](file_index)


def _create_banking_file(file_index):
    intents = BANKING_INTENTS.split()
    labels = [*intents * 2, intents[0], "top_up_failed", *TRANSFER_INTENTS.split()]
    rows = [(f'\nHelp, "now"\nplease {n}', label) for n, label in enumerate(labels, 100 * file_index)]
    return format_csv([("text", "category"), *rows])


def _create_clinc_file(file_index):
    if file_index == 1:
        return json.dumps({"banking": ["transfer", "balance"], "home": ["order"], "travel": ["timezone"]})
    intents = ["transfer", "balance", "order", "timezone"]
    splits = {
        split: [[f"{split} {intent} {n}", intent] for intent in intents for n in range(ROW_COUNT)]
        for split in ("train", "val", "test")
    }
    return json.dumps(splits | {"oos_train": [["sing", "oos"]]})


def _create_hint3_file(file_index):
    rows = [(f"Ship to 400{n:03}?", ["PINCODE", "COD"][n % 2], "") for n in _get_row_ids(file_index)]
    return format_csv([("sentence", "label", ""), *rows, ("Hmm", "NO_NODES_DETECTED", "a comment")])


def _create_snips_file(file_index):
    time_range, city = {"text": "today ", "entity": "timeRange"}, {"text": "Zürich", "entity": "city"}
    utterances = [[{"text": f"Rain {n} "}, time_range, {"text": "in "}, city] for n in _get_row_ids(file_index)]
    return json.dumps({"GetWeather": [{"data": chunks} for chunks in [*utterances, [city, city]]]})


def _create_restaurants_file(file_index):
    labels = [
        {"slot": "time", "valueSpan": {"endIndex": 4}},
        {"slot": "people", "valueSpan": {"startIndex": 9, "endIndex": 12}},
    ]
    records = [{"userInput": {"text": f"Noon for two, table {n}"}, "labels": labels} for n in _get_row_ids(file_index)]
    return json.dumps([*records, {"userInput": {}}])


def _create_timex_file(file_index):
    cases = [
        create_timex_case(f"Wait {n // 3} days", [("duration", [f"P{n // 3}D"])], f"2020-01-0{n % 3 + 1}")
        for n in _get_row_ids(file_index)
    ]
    return "\ufeff" + json.dumps(cases)


def _create_disfl_qa_file(file_index):
    pairs = {n: {"original": f"Who is {n}? ", "disfluent": f"What no who is {n}?"} for n in _get_row_ids(file_index)}
    return json.dumps(pairs)


_APPLIED_FILE_FACTORIES = {
    "banking77": _create_banking_file,
    "clinc": _create_clinc_file,
    "hint3": _create_hint3_file,
    "snips": _create_snips_file,
    "restaurants8k": _create_restaurants_file,
    "dates": _create_timex_file,
    "disfl": _create_disfl_qa_file,
}
_FILE_FACTORIES = {
    "instruction_induction": _create_induction_file,
    "bigbench": _create_big_bench_file,
    "math": _create_math_file,
    "sni": _create_sni_file,
    "applied": _create_applied_file,
}
