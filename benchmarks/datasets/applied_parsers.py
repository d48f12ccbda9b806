"""Parsers of the applied suite's upstream files. `*texts` is the train file's text, then the test file's."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.datasets.conversion import ParsedTask, Row

type Utterance = tuple[str, list[tuple[str, str]]]  # the text, and its (slot, span) pairs

HINT3_OUT_OF_SCOPE_LABEL = "NO_NODES_DETECTED"
CONTACT_DETAILS_PATTERN = re.compile(r"\S@\S|\d{7}")  # an email address or a phone number; a postal code has 6 digits
BOOKING_SLOTS = {"date", "people", "time"}
MIN_BOOKING_WORDS = 4
TIMEX_TYPES = {"datetimeV2.date", "datetimeV2.time", "datetimeV2.duration"}
MAX_QUESTION_WORDS = 16
SPREADSHEET_ERROR = "#VALUE!"  # Disfl-QA has it instead of some questions


def parse_banking(labels: list[str], *texts: str, balanced: bool = False) -> ParsedTask:
    train, test = (
        [row for row in _parse_csv_rows(text, "text", "category") if row.outputs[0] in labels] for text in texts
    )
    return ParsedTask(train, test, {"labels": labels}, balanced=balanced)


def parse_clinc(domain: str, data_text: str, domains_text: str) -> ParsedTask:
    data, labels = json.loads(data_text), sorted(json.loads(domains_text)[domain])
    train, test = (
        [Row(text, [intent]) for text, intent in data[split] if intent in labels] for split in ("train", "test")
    )
    return ParsedTask(train, test, {"labels": labels})


def parse_hint3(*texts: str) -> ParsedTask:
    train, test = (
        [
            row
            for row in _parse_csv_rows(text, "sentence", "label")
            if row.outputs[0] != HINT3_OUT_OF_SCOPE_LABEL and not CONTACT_DETAILS_PATTERN.search(row.input)
        ]
        for text in texts
    )
    return ParsedTask(train, test, {"labels": sorted({row.outputs[0] for row in train + test})})


def parse_snips(*texts: str) -> ParsedTask:
    return _create_slot_task(map(_parse_weather_utterances, texts))


def parse_restaurants(*texts: str) -> ParsedTask:
    return _create_slot_task(map(_parse_booking_utterances, texts))


def parse_timex(text: str) -> ParsedTask:
    """Cases that differ only in their reference date go to the same split."""
    rows = [
        Row(f"Today: {case['Context']['ReferenceDateTime'][:10]}\nText: {case['Input']}", [timex], case["Input"])
        for case in json.loads(text)
        if "ReferenceDateTime" in case.get("Context", {}) and (timex := _find_unique_timex(case["Results"]))
    ]
    return ParsedTask(rows, test_fraction=0.4)


def parse_disfl_qa(*texts: str) -> ParsedTask:
    train, test = (
        [
            Row(pair["disfluent"], [pair["original"]])
            for pair in json.loads(text).values()
            if len(pair["disfluent"].split()) <= MAX_QUESTION_WORDS and SPREADSHEET_ERROR not in pair.values()
        ]
        for text in texts
    )
    return ParsedTask(train, test)


def _parse_csv_rows(text: str, input_column: str, label_column: str) -> list[Row]:
    return [Row(line[input_column], [line[label_column].strip()]) for line in csv.DictReader(io.StringIO(text))]


def _parse_weather_utterances(file_text: str) -> Iterator[Utterance]:
    for record in json.loads(file_text)["GetWeather"]:
        spans = [(chunk["entity"], chunk["text"]) for chunk in record["data"] if "entity" in chunk]
        yield "".join(chunk["text"] for chunk in record["data"]), spans


def _parse_booking_utterances(file_text: str) -> Iterator[Utterance]:
    """Skip replies to a prompt, whose slots depend on that prompt. Upstream omits every empty or zero field."""
    for record in json.loads(file_text):
        text, labels = record["userInput"].get("text", ""), record.get("labels", [])
        is_reply = bool(record.get("context", {}).get("requestedSlots"))
        has_only_booking_slots = bool(labels) and all(label["slot"] in BOOKING_SLOTS for label in labels)
        if has_only_booking_slots and not is_reply and len(text.split()) >= MIN_BOOKING_WORDS:
            yield text, [(label["slot"], _get_span_text(text, label["valueSpan"])) for label in labels]


def _get_span_text(text: str, span: dict[str, int]) -> str:
    return text[span.get("startIndex", 0) : span.get("endIndex", 0)]


def _create_slot_task(splits: Iterable[Iterable[Utterance]]) -> ParsedTask:
    """An output is the JSON object {slot: span}, so an utterance that repeats a slot is dropped."""
    train, test = (
        [
            Row(text, [json.dumps(slots, sort_keys=True, ensure_ascii=False)])
            for text, spans in utterances
            if len(slots := {slot: span.strip() for slot, span in spans}) == len(spans)
        ]
        for utterances in splits
    )
    slot_names = {slot for row in train + test for slot in json.loads(row.outputs[0])}
    return ParsedTask(train, test, {"slots": sorted(slot_names)})


def _find_unique_timex(results: list[dict[str, Any]]) -> str | None:
    """Return the TIMEX value if `results` is one date, time or duration whose resolutions all share that value."""
    if len(results) != 1 or results[0]["TypeName"] not in TIMEX_TYPES:
        return None
    timexes = {value.get("timex") for value in (results[0].get("Resolution") or {}).get("values", [])}
    return timexes.pop() if len(timexes) == 1 else None
