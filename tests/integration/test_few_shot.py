"""Instruction search with demos in the prompt."""

import re
from unittest.mock import Mock

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInConfig, AIOConfig, Budget
from tests.support import fakes
from tests.support.mixed_task import compile_mixed_task


def parse_inputs(prompt):
    """Return the inputs of the demos, followed by the input of the call."""
    return re.findall(r"<text>\n(.*?)\n</text>", prompt)


def solve_with_matching_demo(prompt):
    """Solve the task only if a demo is in the same cluster as the input."""
    *demos, text = parse_inputs(prompt)
    return (
        fakes.solve_task(prompt)
        if any(demo.isdigit() == text.isdigit() for demo in demos)
        else fakes.format_xml(answer="unsure")
    )


def test_aio_with_demos_uses_fixed_demos_and_never_scores_them(tiny_model):
    with dspy.context(lm=(lm := fakes.make_lm(solve_with_matching_demo))):
        compiled = fakes.make_aio(tiny_model, config=AIOConfig(demos=3)).compile(
            fakes.make_program(), trainset=fakes.make_word_examples(30)
        )
        assert compiled(text="stressed").answer == "desserts"
    demos = [demo.text for demo in compiled.demos]
    assert [demo.answer[::-1] for demo in compiled.demos] == demos
    with_demos = [inputs for prompt in lm.engine.prompts if len(inputs := parse_inputs(prompt)) > 1]
    assert len(demos) == compiled.l2i_report.predictors[0].added_demos == 3
    assert all(inputs[:-1] == demos and inputs[-1] not in demos for inputs in with_demos)


def test_aio_with_demos_keeps_existing_demos(tiny_model):
    student = fakes.make_program()
    student.demos = [dspy.Example(text="ab", answer="ba")]
    with dspy.context(lm=fakes.make_lm(solve_with_matching_demo)):
        compiled = fakes.make_aio(tiny_model, config=AIOConfig(demos=3)).compile(
            student, trainset=fakes.make_word_examples(30)
        )
    assert compiled.l2i_report.improved
    assert compiled.demos == student.demos
    assert compiled.l2i_report.predictors[0].added_demos == 0


def test_compile_interrupted_before_the_search_reports_no_demos(monkeypatch):
    monkeypatch.setattr("dspy_l2i.adain.clustered_search.find_clusters", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt) as caught:
        compile_mixed_task(config=AdaInConfig(demos=2))
    assert caught.value.best_program.l2i_report.predictors[0].added_demos == 0


def test_adain_demos_are_the_nearest_examples_except_the_input_and_the_holdout_set():
    trainset, valset = fakes.make_mixed_examples(), fakes.make_mixed_examples(15, seed=1)
    trainset += [example.copy(text=example.text.upper()).with_inputs("text") for example in trainset[:20]]
    with dspy.context(lm=(lm := fakes.make_lm(solve_with_matching_demo))):
        compiled = fakes.make_adain(config=AdaInConfig(demos=2)).compile(
            fakes.make_program(), trainset=trainset, valset=valset
        )
        assert [compiled(text=text).answer for text in ("stressed", "4021")] == ["desserts", "8042"]
    for *demos, text in map(parse_inputs, lm.engine.prompts):
        assert text.lower() not in map(str.lower, demos)
        assert not {example.text for example in valset} & set(demos)
    vectors = fakes.embed_texts(["4021", *(example.text for example in trainset)])
    similarity = vectors[1:] @ vectors[0] / np.linalg.norm(vectors[1:], axis=1)
    by_text = dict(zip((example.text for example in trainset), similarity, strict=True))
    assert np.allclose([by_text[demo] for demo in parse_inputs(lm.engine.prompts[-1])[:2]], np.sort(similarity)[-2:])


def test_demos_are_adopted_when_no_instruction_improves_on_them(make_optimizer):
    config = AdaInConfig(demos=1) if make_optimizer is fakes.make_adain else AIOConfig(demos=1)
    lm = fakes.make_lm(
        lambda prompt: fakes.format_xml(
            answer=parse_inputs(prompt)[-1][::-1] if len(parse_inputs(prompt)) > 1 else "unsure"
        )
    )
    with dspy.context(lm=lm):
        compiled = make_optimizer(config=config).compile(fakes.make_program(), trainset=fakes.make_word_examples(30))
        assert compiled(text="stressed").answer == "desserts"
    assert (compiled.l2i_report.improved, compiled.l2i_report.baseline_score) == (True, 0)


def test_label_named_differently_from_the_output_field_is_used_in_demos(make_optimizer):
    config = AdaInConfig(demos=1) if make_optimizer is fakes.make_adain else AIOConfig(demos=1)
    examples = [dspy.Example(text=e.text, gold=e.answer).with_inputs("text") for e in fakes.make_word_examples(30)]
    optimizer = make_optimizer(lambda example, prediction: example.gold == prediction.answer, config=config)
    with dspy.context(lm=fakes.make_lm(solve_with_matching_demo)):
        assert optimizer.compile(fakes.make_program(), trainset=examples)(text="stressed").answer == "desserts"


def test_router_with_demos_is_correct_when_most_examples_are_unscored():
    optimizer = fakes.make_adain(config=AdaInConfig(demos=1), budget=Budget(calls=400))
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        compiled = optimizer.compile(fakes.make_program(), trainset=fakes.make_mixed_examples(400))
        assert all(
            compiled(text=example.text).answer == example.answer for example in fakes.make_mixed_examples(20, seed=1)
        )
