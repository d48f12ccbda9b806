"""The split into search and holdout examples."""

import re

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.errors import SetupError
from dspy_l2i.search import splitting
from dspy_l2i.search.splitting import split_examples
from tests.support import fakes


@given(
    st.lists(st.integers(0, 40), min_size=30, max_size=90).filter(lambda ids: len(set(ids)) >= 10), st.integers(0, 9)
)
def test_split_keeps_duplicate_inputs_on_one_side(ids, seed):
    spellings = ["item {}", "Item  {}", " ITEM {}."]
    examples = [dspy.Example(text=spellings[i % 3].format(n), answer=i).with_inputs("text") for i, n in enumerate(ids)]
    for valset in ([], examples, examples[::-1][:25] + fakes.make_number_examples(5)):
        parts = split_examples(examples, valset, seed)
        search, holdout = (
            [re.search(r"\d+", item.example.text)[0] for item in part] for part in (parts.search, parts.holdout)
        )
        assert search
        assert not set(search) & set(holdout)
        assert len(set(holdout)) == len(holdout) >= 5


def make_examples(pairs):
    return [dspy.Example(text=text, answer=answer).with_inputs("text") for text, answer in pairs]


def get_texts(part):
    return [item.example.text for item in part]


def make_messages(count):
    return [" ".join(example.text for example in fakes.make_word_examples(8, seed)) for seed in range(count)]


def test_split_of_an_oversized_dataset_samples_down_to_the_limits(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_SEARCH_EXAMPLES", 40)
    monkeypatch.setattr(splitting, "MAX_HOLDOUT_EXAMPLES", 10)
    parts = split_examples(fakes.make_mixed_examples(100), [], 0)
    assert len(parts.search) == 40
    assert 5 <= len(parts.holdout) <= 10
    assert 8 < sum(text.isdigit() for text in get_texts(parts.search)) < 32


@pytest.mark.parametrize(
    "template", ["{message} (ticket {index})", "REF-{index}A: {message}!", "Hi, {name} {name}s here. {message}"]
)
def test_near_duplicates_stay_on_one_side_and_are_held_out_once(template):
    messages, names = make_messages(20), [example.text for example in fakes.make_word_examples(200, 99)]
    texts = [template.format(message=messages[index % 20], index=index, name=names[index]) for index in range(200)]
    parts = split_examples(make_examples((text, "yes") for text in texts), [], 0)
    search, holdout = (
        [next(message for message in messages if message in text) for text in get_texts(part)]
        for part in (parts.search, parts.holdout)
    )
    assert not set(search) & set(holdout)
    assert len(holdout) == len(set(holdout)) == 20 - len(set(search))
    assert len(set(search[: len(set(search))])) == len(set(search))


@pytest.mark.parametrize(
    "pairs",
    [
        [(f"What is the sum of {n} and 7?", str(n + 7)) for n in range(60)],
        [(f"Is the amount of {n} dollars above the limit?", str(n > 30)) for n in range(60)],
        [(f"Is the amount of {n} dollars above the limit?", str(n > 57)) for n in range(60)],
        [(f"Name the opposite of the word {each.text}", "none") for each in fakes.make_word_examples()],
    ],
    ids=["arithmetic", "threshold", "rare positive", "template"],
)
def test_inputs_that_share_a_template_are_distinct(pairs):
    parts = split_examples(make_examples(pairs), [], 0)
    assert len(parts.search) + len(parts.holdout) == 60
    assert len(parts.holdout) > 15


def test_near_duplicates_with_a_few_other_labels_are_held_out_once():
    pairs = [(f"#{index} {message}", str(index < 2)) for message in make_messages(12) for index in range(12)]
    parts = split_examples(make_examples(pairs), [], 0)
    search, holdout = ({text.partition(" ")[2] for text in get_texts(part)} for part in (parts.search, parts.holdout))
    assert (len(holdout), search & holdout) == (len(parts.holdout), set())


def test_questions_on_shared_documents_are_distinct_whatever_their_metadata():
    documents = [" ".join(make_messages(80)[index::4]) for index in range(4)]
    questions = make_messages(200)[80:]
    examples = make_examples((f"{documents[index % 4]} {text}", "yes") for index, text in enumerate(questions))
    parts = split_examples([each.copy(source="web").with_inputs("text") for each in examples], [], 0, ["answer"])
    assert len(parts.search) + len(parts.holdout) == 120
    assert len(parts.holdout) > 25


def test_few_messages_under_many_ticket_numbers_are_refused():
    pairs = [(f"{message} (ticket {index})", "yes") for message in make_messages(6) for index in range(20)]
    with pytest.raises(SetupError, match=r"6 distinct inputs.*Near-duplicates count as one"):
        split_examples(make_examples(pairs), [], 0)


@given(st.integers(60, 200), st.integers(1, 300), st.integers(0, 99))
def test_added_examples_move_no_search_example_into_the_holdout(count, added_count, seed):
    words = fakes.make_word_examples(count + added_count)
    examples = make_examples((each.text, "abc"[index % 3]) for index, each in enumerate(words))
    earlier, later = split_examples(examples[:count], [], seed), split_examples(examples[::-1], [], seed)
    assert not set(get_texts(earlier.search)) & set(get_texts(later.holdout))


@given(st.integers(1, 3), st.integers(0, 99))
def test_rare_label_is_searched_first_and_holdout_prefixes_are_proportional(rare_count, seed):
    labels = ["rare"] * rare_count + ["large"] * 150 + ["small"] * 50
    words = fakes.make_word_examples(len(labels))
    parts = split_examples(make_examples(zip((each.text for each in words), labels, strict=True)), [], seed)
    assert {item.example.answer for item in parts.search[:3]} == {"rare", "large", "small"}
    holdout = [item.example.answer for item in parts.holdout]
    assert abs(holdout[:12].count("small") - 12 * holdout.count("small") / len(holdout)) < 2


@pytest.mark.parametrize("valset_size", [0, 1, 4])
def test_valset_below_the_minimum_is_held_out_with_a_part_of_trainset(valset_size):
    valset = fakes.make_number_examples(valset_size)
    holdout = get_texts(split_examples(fakes.make_word_examples(), valset, 0).holdout)
    assert {each.text for each in valset} <= set(holdout)
    assert len(holdout) > 15
