"""Properties of the applied suite's parsers. The Hypothesis profile in conftest.py fixes the seed."""

import json

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.datasets import applied_parsers as parsers
from tests.support import upstream

texts = st.text('aZü😀 ,"\n\u2028', max_size=8)
words = st.text("aZü😀", min_size=1, max_size=3)
intents = st.sampled_from(["refund", "balance", "order"])


def draw_splits(records):
    return st.tuples(st.lists(records, max_size=6), st.lists(records, max_size=6))


def get_pairs(parsed, decode=str):
    """Return the (input, output) pairs of the train split and of the test split."""
    return [[(row.input, *map(decode, row.outputs)) for row in rows] for rows in (parsed.train, parsed.test or [])]


@given(draw_splits(st.tuples(texts, intents)), st.lists(intents, unique=True))
def test_banking_parser_keeps_exactly_the_rows_of_the_selected_labels(splits, labels):
    parsed = parsers.parse_banking(labels, *(upstream.format_csv([("text", "category"), *rows]) for rows in splits))
    assert get_pairs(parsed) == [[row for row in rows if row[1] in labels] for rows in splits]
    assert parsed.metadata == {"labels": labels}


@given(draw_splits(st.tuples(texts, intents)), st.lists(intents, unique=True))
def test_clinc_parser_keeps_exactly_the_train_and_test_rows_of_the_domain(splits, labels):
    data = {"train": splits[0], "val": [["unused", "refund"]], "test": splits[1]}
    parsed = parsers.parse_clinc("home", json.dumps(data), json.dumps({"home": labels, "work": ["refund"]}))
    assert get_pairs(parsed) == [[row for row in rows if row[1] in labels] for rows in splits]
    assert parsed.metadata == {"labels": sorted(labels)}


IS_KEPT_BY_SUFFIX = {"": True, " pin 400001": True, " 2 @ 50": True, " call 5550100": False, " jo@shop.example": False}


@given(
    draw_splits(st.tuples(texts, st.sampled_from(list(IS_KEPT_BY_SUFFIX)), intents | st.just("NO_NODES_DETECTED"))),
)
def test_hint3_parser_drops_exactly_the_out_of_scope_rows_and_contact_details(splits):
    files = [[(text + suffix, label, "a comment") for text, suffix, label in rows] for rows in splits]
    parsed = parsers.parse_hint3(*(upstream.format_csv([("sentence", "label", ""), *rows]) for rows in files))
    expected = [
        [(text + suffix, label) for text, suffix, label in rows if IS_KEPT_BY_SUFFIX[suffix] and label.islower()]
        for rows in splits
    ]
    assert get_pairs(parsed) == expected
    assert parsed.metadata == {"labels": sorted({label for rows in expected for _, label in rows})}


def draw_chunks(*slots):
    """An utterance is a list of (word, slot or None)."""
    return st.lists(st.tuples(words, st.none() | st.sampled_from(slots)), min_size=2, max_size=6)


def join_chunks(chunks):
    return "".join(f"{word} " for word, _ in chunks)


def assert_slot_rows(parsed, splits):
    expected = [
        [
            (join_chunks(chunks), {slot: word for word, slot in chunks if slot})
            for chunks in utterances
            if len(slots := [slot for _, slot in chunks if slot]) == len(set(slots))
        ]
        for utterances in splits
    ]
    assert get_pairs(parsed, json.loads) == expected
    assert parsed.metadata == {"slots": sorted({slot for rows in expected for _, slots in rows for slot in slots})}


@given(draw_splits(draw_chunks("city", "state", "timeRange")))
def test_snips_parser_recovers_the_text_and_spans_of_utterances_with_distinct_slots(splits):
    def create_record(chunks):
        return {"data": [{"text": f"{word} "} | ({"entity": slot} if slot else {}) for word, slot in chunks]}

    files = [json.dumps({"GetWeather": list(map(create_record, utterances))}) for utterances in splits]
    assert_slot_rows(parsers.parse_snips(*files), splits)


contexts = st.sampled_from([{}, {"context": {}}, {"context": {"requestedSlots": ["time"]}}])


@given(draw_splits(st.tuples(draw_chunks("date", "people", "time", "first_name"), contexts)))
def test_restaurants_parser_recovers_the_spans_of_unprompted_booking_messages(splits):
    def create_record(chunks, context):
        labels = []
        for index, (word, slot) in enumerate(chunks):
            start = len(join_chunks(chunks[:index]))
            span = {"endIndex": start + len(word)} | ({"startIndex": start} if start else {})
            labels += [{"slot": slot, "valueSpan": span}] if slot else []
        return {"userInput": {"text": join_chunks(chunks)}} | context | ({"labels": labels} if labels else {})

    def is_selected(chunks, context):
        slots = {slot for _, slot in chunks if slot}
        return len(chunks) >= 4 and slots and "first_name" not in slots and not context.get("context")

    parsed = parsers.parse_restaurants(*(json.dumps([create_record(*row) for row in rows]) for rows in splits))
    assert_slot_rows(parsed, [[row[0] for row in rows if is_selected(*row)] for rows in splits])


mentions = st.tuples(
    st.sampled_from(["date", "time", "duration", "daterange", "datetime", "set"]),
    st.lists(st.sampled_from(["T07", "T19"]), max_size=2),
)


@given(st.lists(st.tuples(texts, st.lists(mentions, max_size=2), st.dates() | st.none()), min_size=5, max_size=20))
def test_timex_parser_keeps_exactly_the_cases_with_one_unambiguous_mention(cases):
    parsed = parsers.parse_timex(json.dumps([upstream.create_timex_case(*case) for case in cases]))
    expected = [
        (f"Today: {reference_date}\nText: {text}", timexes[0])
        for text, case_mentions, reference_date in cases
        for type_name, timexes in case_mentions
        if reference_date and len(case_mentions) == len(set(timexes)) == 1 and type_name in ("date", "time", "duration")
    ]
    assert get_pairs(parsed) == [expected, []]


@given(draw_splits(st.tuples(st.just(["#VALUE!"]) | st.lists(words, min_size=15, max_size=18), texts)))
def test_disfl_qa_parser_keeps_exactly_the_valid_questions_of_up_to_16_words(splits):
    def format_file(pairs):
        records = [{"disfluent": " ".join(tokens), "original": original} for tokens, original in pairs]
        return json.dumps(dict(enumerate(records)))

    expected = [
        [(" ".join(tokens), original) for tokens, original in pairs if len(tokens) in (15, 16)] for pairs in splits
    ]
    assert get_pairs(parsers.parse_disfl_qa(*map(format_file, splits))) == expected
