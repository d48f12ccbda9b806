"""Label shortlists and `demos="auto"` in a complete compile."""

import json
import random
import re

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget, InstructionRouter, load, to_plain
from dspy_l2i.errors import LoadError, SetupError
from tests.support import fakes
from tests.support import rule_worlds as worlds

LABELS = worlds.TOPICS[:6]


def make_examples(count=200, seed=0):
    """Each input has three words of its label's vocabulary, so its neighbours have its label."""
    rng, fillers = random.Random(seed), fakes.make_word_examples(count, seed)
    texts = {label: [f"{label[::-1]}{letter}" for letter in "abcd"] for label in LABELS}
    return [
        dspy.Example(text=" ".join([*rng.sample(texts[label], 3), filler.text]), answer=label).with_inputs("text")
        for label, filler in zip(LABELS * count, fillers, strict=False)
    ]


def answer_half(prompt):
    """Know the first three labels."""
    label = fakes.parse_field(prompt, "text").split()[0][-2::-1]
    return fakes.format_xml(answer=label if label in LABELS[:3] else LABELS[0])


def follow_shortlist(prompt):
    match = re.search(r"is most likely (\w+)", prompt)
    return fakes.format_xml(answer=match[1]) if match else answer_half(prompt)


def compile_classifier(script, calls=150, student=None, **options):
    optimizer = fakes.make_adain_with_writer(
        lambda prompt: "Choose with care.", embedder=worlds.embed_words, budget=Budget(calls=calls), **options
    )
    with dspy.context(lm=(lm := fakes.make_lm(script))):
        return optimizer.compile(student or dspy.Predict(worlds.Triage), trainset=make_examples()), lm


def test_winning_shortlist_ships_without_training_text_and_survives_a_reload(tmp_path):
    compiled, lm = compile_classifier(follow_shortlist)
    compiled.save(path := tmp_path / "program.json")
    loaded, unseen = load(dspy.Predict(worlds.Triage), path, embedder=worlds.embed_words), make_examples(30, seed=1)
    assert "names the labels" in str(compiled.l2i_report)
    assert not any(word in path.read_text() for example in make_examples() for word in example.text.split())
    assert all(prompt.count("<text>") == lm.engine.prompts[0].count("<text>") for prompt in lm.engine.prompts)
    with dspy.context(lm=lm):
        assert worlds.compute_accuracy(loaded, unseen) == 1
    assert loaded.explain(text=unseen[4].text).labels == {"answer": [unseen[4].answer]}
    assert "most likely" not in to_plain(loaded).signature.instructions


def test_shortlist_follows_the_fixed_part_of_the_prompt():
    compiled, lm = compile_classifier(follow_shortlist)
    for example in make_examples(2, seed=1):
        compiled(text=example.text, lm=lm)
    prefixes = {prompt.partition("For this input")[0] for prompt in lm.engine.prompts[-2:]}
    assert len(prefixes) == 1
    assert "Choose with care." in prefixes.pop()


def test_shortlist_that_changes_nothing_is_dropped_after_a_few_calls_and_demos_are_suggested():
    compiled, lm = compile_classifier(answer_half)
    assert not isinstance(compiled, InstructionRouter)
    assert 0 < sum("most likely" in prompt for prompt in lm.engine.prompts) <= 6
    assert 'demos="auto"' in str(compiled.l2i_report)


def test_single_mode_never_tries_a_shortlist():
    _, lm = compile_classifier(follow_shortlist, config=AdaInConfig(mode="single"))
    assert not any("most likely" in prompt for prompt in lm.engine.prompts)


def test_recompiling_a_shortlist_router_keeps_it():
    first, lm = compile_classifier(follow_shortlist)
    second, _ = compile_classifier(follow_shortlist, student=first, seed=1)
    with dspy.context(lm=lm):
        assert worlds.compute_accuracy(second, make_examples(30, seed=1)) == 1


@pytest.mark.parametrize("labels", [None, {"answer": ["refund"]}, {"answer": [3]}])
def test_router_with_damaged_labels_is_refused(labels, tmp_path):
    compile_classifier(follow_shortlist)[0].save(path := tmp_path / "program.json")
    state = json.loads(path.read_text())
    del state["l2i_router"]["labels"]
    state["l2i_router"] |= {"labels": labels} if labels else {}
    path.write_text(json.dumps(state))
    with pytest.raises(LoadError, match="labels"):
        load(dspy.Predict(worlds.Triage), path, embedder=worlds.embed_words)


@pytest.mark.parametrize(("required_count", "expected_count"), [(0, 0), (1, 2), (3, 4), (5, 8)])
def test_auto_demos_selects_the_fewest_that_score_best(required_count, expected_count):
    def solve_with_demos(prompt):
        text, demo_count = fakes.parse_field(prompt, "text"), len(re.findall(r"<text>\n\w+ ", prompt)) - 1
        is_solved = demo_count >= required_count and "Choose with care." in prompt and fakes.is_sampled(text, 0.9)
        return fakes.format_xml(answer=text.split()[0][-2::-1]) if is_solved else answer_half(prompt)

    compiled, _ = compile_classifier(solve_with_demos, calls=600, config=AdaInConfig(demos="auto"))
    assert compiled.l2i_report.improved
    assert compiled.l2i_report.predictors[0].added_demos == expected_count
    assert isinstance(compiled, InstructionRouter) == bool(expected_count)


def test_demos_setting_rejects_other_words():
    with pytest.raises(SetupError, match="auto"):
        AdaInConfig(demos="many")


def test_second_compile_starts_from_the_earlier_shortlist():
    def follow_unreliably(prompt):
        is_correct = fakes.is_sampled(fakes.parse_field(prompt, "text"), 0.8)
        return follow_shortlist(prompt) if is_correct else fakes.format_xml(answer=worlds.TOPICS[-1])

    first, _ = compile_classifier(follow_shortlist)
    report = compile_classifier(follow_unreliably, 75, first)[0].l2i_report
    [chosen] = [candidate for candidate in report.candidates if candidate.chosen]
    assert chosen.score > 0.6
    assert "with a label shortlist" not in {candidate.origin for candidate in report.candidates}


def test_second_compile_removes_a_shortlist_that_misleads_the_new_model():
    def answer_unless_shortlisted(prompt):
        text = fakes.parse_field(prompt, "text")
        is_misled = "is most likely" in prompt and fakes.is_sampled(text, 0.4)
        return fakes.format_xml(answer=worlds.TOPICS[-1] if is_misled else text.split()[0][-2::-1])

    first, _ = compile_classifier(follow_shortlist)
    second, _ = compile_classifier(answer_unless_shortlisted, 300, first)
    assert (type(first), type(second)) == (InstructionRouter, dspy.Predict)


@pytest.mark.parametrize("calls", [56, 64, 72])
def test_shortlist_that_clearly_wins_before_the_budget_ends_its_test_is_kept(calls):
    def follow_only_shortlist(prompt):
        return follow_shortlist(prompt) if "most likely" in prompt else fakes.format_xml(answer=LABELS[0])

    report = compile_classifier(follow_only_shortlist, calls=calls)[0].l2i_report
    assert report.improved and report.predictors[0].shortlists_labels
