"""Conversion of upstream source files to task files."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.datasets.conversion import ParsedTask, Row, build_splits, normalize_text
from benchmarks.datasets.registry import TASKS, select_tasks
from benchmarks.datasets.sources import SourceCache, SourceError
from tests.support import upstream

# A directory of converted tasks, with samples of the real files in its upstream/. The data isn't ours to commit.
DATA_DIRECTORY = Path(os.environ.get("L2I_DATA_DIR", Path(__file__).parents[3] / "shared" / "data"))
requires_data = pytest.mark.skipif(
    not (DATA_DIRECTORY / "upstream").is_dir(), reason="set L2I_DATA_DIR to check real samples"
)


@pytest.fixture
def convert(tmp_path):
    def convert_task(name, *texts):
        (task,) = select_tasks([name])
        upstream.write_source_files(tmp_path, task, texts)
        return task.convert(SourceCache(tmp_path, None))

    return convert_task


def get_outputs_by_input(data):
    return {row["input"]: row["outputs"] for row in data["train"] + data["test"]}


def test_registry_lists_each_task_once():
    counts = {"instruction_induction": 24, "bigbench": 11, "math": 3, "sni": 15, "applied": 10}
    assert Counter(task.suite for task in TASKS) == counts
    assert len({task.name for task in TASKS}) == len(TASKS)


@pytest.mark.parametrize("name", [task.name for task in TASKS])
def test_conversion_of_each_task_produces_a_valid_task_file(convert, name):
    data = convert(name)
    assert data["name"] == name
    assert data["metric"] in ("exact_match", "contains", "f1", "set_match", "numeric", "choice", "rouge_l")
    assert data["licence"] and data["credit"] and len(data["source"]["commit"]) == 40
    assert bool(data["reference_instructions"]) == (data["suite"] not in ("math", "applied"))
    assert ("canary" in data) == (data["suite"] == "bigbench")
    assert len(get_outputs_by_input(data)) == len(data["train"]) + len(data["test"]) >= upstream.ROW_COUNT
    assert convert(name) == data


@pytest.mark.parametrize(
    ("name", "input_text", "expected_outputs"),
    [
        ("antonyms", "in0", ["out0"]),
        ("cause_and_effect", "Sentence 1: Tap 0 ran. Sentence 2: Bath 0 filled.", ["Tap 0 ran."]),
        ("cause_and_effect", "Sentence 1: Bath 0 filled. Sentence 2: Tap 0 ran.", ["Tap 0 ran."]),
        ("common_concept", "a0, b, c", ["roll.", "x"]),
        ("rhymes", "in0", ["out0", "tin0"]),
        ("translation_en-de", "in0", ["out0", "Grüße"]),
        ("word_in_context", "in0", ["same", "yes"]),
        ("presuppositions_as_nli", "Is 0 odd?\nOptions:\n- no\n- yes", ["no"]),
        ("presuppositions_as_nli", "Is 1 odd?\nOptions:\n- no\n- yes", ["yes"]),
        ("object_counting", "I have a pen and cup 0.", ["2", "two"]),
        ("hyperbaton", "Which?\nOptions:\n(A) red big 0\n(B) big red 0", ["big red 0", "B", "(B)"]),
        ("gsm8k", "Add\u20285.", ["1005"]),
        ("aqua", "Sum 0?\nOptions:\n(A) 1\n(B) A + B\n(C) 3\n(D) 4\n(E) None of these", ["3", "C", "(C)"]),
        ("svamp", "Jo has 1. Part 4?", ["10"]),
        ("svamp", "Jo has 1. Part 5?", ["12.5"]),
        ("task1146_country_capital", "in3", ["3", "x"]),
        ("banking77_8", 'Help, "now"\nplease 1', ["card_delivery_estimate"]),
        ("snips_weather_slots", "Rain 0 today in Zürich", ['{"city": "Zürich", "timeRange": "today"}']),
        ("banking77_transfers", 'Help, "now"\nplease 20', ["cancel_transfer"]),
        ("clinc_banking", "test balance 0", ["balance"]),
        ("clinc_home", "train order 0", ["order"]),
        ("hint3_sofmattress", "Ship to 400001?", ["COD"]),
        ("restaurants8k_slots", "Noon for two, table 0", ['{"people": "two", "time": "Noon"}']),
        ("dates_timex", "Today: 2020-01-02\nText: Wait 1 days", ["P1D"]),
        ("disfl_qa", "What no who is 0?", ["Who is 0?"]),
    ],
)
def test_conversion_of_each_record_format_gives_expected_outputs(convert, name, input_text, expected_outputs):
    assert get_outputs_by_input(convert(name))[input_text] == expected_outputs


def test_conversion_with_upstream_split_preserves_it(convert):
    assert {row["input"] for row in convert("antonyms")["test"]} == {f"in{n}" for n in range(100, 121)}


@pytest.mark.parametrize("name", ["question_selection", "timedial", "movie_recommendation"])
def test_choice_row_with_shuffled_options_accepts_the_correct_letter(convert, name):
    rows = get_outputs_by_input(convert(name))
    assert {letter for _, letter, _ in rows.values()} == {"A", "B", "C"}
    assert all(
        text.startswith("right") and f"{label} {text}" in row.split("\n") for row, (text, _, label) in rows.items()
    )


def test_question_repeated_with_other_options_is_deduplicated(convert):
    examples = [
        {"input": f"Context:{separator}\nA: Wait {n} <MASK>.", "target_scores": {"years": 0, right: 1}}
        for n in range(10)
        for separator, right in ((" ", "hours"), ("", "days"))
    ]
    assert len(get_outputs_by_input(convert("timedial", upstream.format_big_bench(examples)))) == 10


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("question_selection", "Short Answer: {variant} Context: #{passage}# is a long passage about a river."),
        ("timedial", "Context: \nA: #{passage}# is where we will meet, in {variant} or <MASK>."),
        ("winowhy", "#{passage}# did not fit in the box. The 'it' refers to the box because {variant}."),
        ("presuppositions_as_nli", "Sentence 1: #{passage}# left.\nSentence 2: {variant}\nThe answer is: "),
    ],
)
def test_rows_with_shared_passage_go_to_one_split(convert, name, template):
    examples = [
        {"input": template.format(passage=passage, variant=variant), "target_scores": {"yes": 1, "no": 0}}
        for passage in range(14)
        for variant in range(5)
    ]
    data = convert(name, upstream.format_big_bench(examples))
    train, test = ({row["input"].split("#")[1] for row in data[split]} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (8, 6, set())


def test_svamp_rows_with_shared_body_go_to_one_split(convert):
    data = convert("svamp")
    train, test = ({row["input"].split(".")[0] for row in data[split]} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (4, 3, set())


def test_timex_rows_with_shared_text_go_to_one_split(convert):
    data = convert("dates_timex")
    train, test = ({row["input"].split("\n")[1] for row in data[split]} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (5, 2, set())


def test_banking_splits_from_unbalanced_source_are_balanced(convert):
    data = convert("banking77_8")
    for split in ("train", "test"):
        assert Counter(row["outputs"][0] for row in data[split]) == dict.fromkeys(data["labels"], 2)


def test_snips_utterance_with_repeated_slot_is_dropped(convert):
    data = convert("snips_weather_slots")
    assert "ZürichZürich" not in get_outputs_by_input(data)
    assert data["slots"] == ["city", "timeRange"]


def test_sni_metric_follows_label_count_in_current_and_legacy_files(convert):
    tense = convert("task429_senteval_tense")
    assert (tense["metric"], tense["labels"]) == ("exact_match", ["Past", "Present"])
    assert tense["licence"].startswith("MIT") and "its contributor" in tense["credit"]
    instances = [{"input": f"in{n}", "output": [f"out{n}"]} for n in range(7)]
    legacy_task = convert("task9_any_other", json.dumps({"Definition": "Do it.", "Instances": instances}))
    assert (legacy_task["metric"], legacy_task["reference_instructions"]) == ("rouge_l", ["Do it."])
    assert legacy_task["licence"].startswith("unknown")


@pytest.mark.parametrize("text", ["", "<html>Sign in</html>", "{}", "[]", '{"canary": "", "examples": []}'])
def test_conversion_of_malformed_file_raises_with_its_path(convert, text):
    with pytest.raises(SourceError, match=r"Cannot convert .*navigate.task\.json"):
        convert("navigate", text)


def test_splits_of_large_task_are_shuffled_and_truncated():
    train, test = build_splits(ParsedTask([Row(str(n), ["a"]) for n in range(2000)]))
    assert (len(train), len(test)) == (400, 300)
    assert max(int(row.input) for row in train) > 1500


rows = st.lists(
    st.builds(Row, st.text("aA b", max_size=3), st.lists(st.sampled_from(["x", "X", "y", " "]), max_size=2))
)


@given(rows, st.none() | rows)
def test_splits_of_arbitrary_rows_have_no_duplicate_or_conflicting_inputs(train, test):
    train = [*train, *(Row(f"train {n}", ["x"]) for n in range(5))]
    test = test if test is None else [*test, Row("test", ["x"])]
    splits = build_splits(ParsedTask(train, test))
    keys = [normalize_text(row.input) for split in splits for row in split]
    assert len(set(keys)) == len(keys) >= 5
    for split, source in zip(splits, (train, test or train), strict=True):
        for row in split:
            output_sets = {
                frozenset(map(normalize_text, other.outputs)) - {""}
                for other in source
                if normalize_text(other.input) == normalize_text(row.input)
            }
            assert output_sets - {frozenset()} == {frozenset(map(normalize_text, row.outputs))}


@requires_data
@pytest.mark.parametrize(
    "name",
    """antonyms cause_and_effect common_concept rhymes translation_en-de word_in_context hyperbaton navigate
    movie_recommendation object_counting gsm8k aqua svamp banking77_8 snips_weather_slots""".split(),  # noqa: SIM905
)
def test_real_source_rows_match_independent_conversion(name):
    (task,) = select_tasks([name])
    paths = [DATA_DIRECTORY / "upstream" / task.origin.local_prefix / file for file in task.files]
    # Some tasks have a sample of the test file only.
    parsed = task.parse(*((path if path.exists() else paths[-1]).read_text(encoding="utf-8") for path in paths))
    reference = json.loads((DATA_DIRECTORY / f"{task.qualified_name}.json").read_text(encoding="utf-8"))
    metadata = task.metadata | parsed.metadata
    for field_name in ("metric", "reference_instructions", "labels", "canary"):
        assert (metadata.get(field_name) or None) == (reference.get(field_name) or None)
    reference_outputs = get_outputs_by_input(reference)
    parsed_rows = {
        row.input: row for row in reversed(parsed.train + (parsed.test or []))
    }.values()  # the first of duplicates
    shared = [row for row in parsed_rows if row.input.strip() in reference_outputs]  # the reference is truncated
    assert len(shared) >= 0.2 * len(parsed_rows)
    for row in shared:
        expected = [text for text in reference_outputs[row.input.strip()] if name != "rhymes" or text != row.input]
        assert list(dict.fromkeys(map(str.strip, row.outputs))) == expected


@requires_data
@pytest.mark.parametrize("name", [task.name for task in select_tasks(["applied"])])
def test_applied_task_settings_match_independent_conversion(convert, name):
    data, reference = convert(name), json.loads((DATA_DIRECTORY / f"applied/{name}.json").read_text(encoding="utf-8"))
    assert data.keys() == reference.keys()
    assert data["licence"].startswith(reference["licence"])
    for field_name in ("start_instruction", "credit", *(["labels"] if name.startswith("banking77") else [])):
        assert data.get(field_name) == reference.get(field_name)


@requires_data
def test_real_sni_file_converts_with_metric_and_licence():
    (task,) = select_tasks(["task639_multi_woz_user_utterance_generation"])
    data = task.convert(SourceCache(DATA_DIRECTORY / "upstream", None))
    assert (data["metric"], len(data["reference_instructions"])) == ("rouge_l", 1)
    assert data["licence"].startswith("Apache 2.0")
    assert len(get_outputs_by_input(data)) >= 15


@requires_data
def test_metrics_and_commits_match_independent_conversion():
    compared = [task for task in TASKS if (DATA_DIRECTORY / f"{task.qualified_name}.json").exists()]
    assert len(compared) == 52
    for task in compared:
        reference = json.loads((DATA_DIRECTORY / f"{task.qualified_name}.json").read_text(encoding="utf-8"))
        source = reference.get("original", reference["source"])
        assert (task.origin.repo, task.origin.commit) == (source["repo"], source["commit"])
        assert source["path"].startswith(task.origin.remote_prefix)
        assert task.metadata.get("metric", reference["metric"]) == reference["metric"]
