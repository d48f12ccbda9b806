"""Validation of arguments and examples before any LM call."""

import itertools
import math

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInOptimizer, AIOOptimizer, Budget, LocalLM
from dspy_l2i.errors import L2IError, MetricError, SetupError
from tests.support import fakes
from tests.support.programs import MultiCallProgram
from tests.support.runs import single_optimizer

EXAMPLES = fakes.make_word_examples(40)


def make_options_with_example(example):
    return {"trainset": [*EXAMPLES, example]}


INVALID_ARGUMENTS = [
    ({"lm": None}, "No LM is set.*dspy.configure"),
    ({"lm": "openai/gpt-4o-mini"}, r"not str. Use dspy.LM\('openai/gpt-4o-mini'\)"),
    ({"student": MultiCallProgram}, "Pass an instance"),
    ({"student": lambda text: text}, "must be a dspy.Module"),
    ({"student": dspy.Predict("question -> answer")}, r"takes \['question'\].*inputs are \['text'\]"),
    ({"student": dspy.Predict("text -> reply")}, r"no label for \['reply'\]"),
    ({"teacher": MultiCallProgram()}, "teacher must have the student's predictors"),
    ({"trainset": None}, "Pass trainset="),
    ({"trainset": []}, "trainset is empty"),
    ({"trainset": "train.csv"}, "must be a list of dspy.Example or of dicts.*not str"),
    ({"trainset": EXAMPLES[:4] * 10}, "4 distinct inputs. Give at least 10"),
    ({"trainset": itertools.repeat(EXAMPLES[0])}, "limit of 200,000 examples"),
    (
        {"trainset": EXAMPLES[:6], "valset": fakes.make_number_examples(3)},
        "trainset has 6 distinct inputs and valset has 3.*10 in all",
    ),
    (make_options_with_example({"text": "a", "answer": "a"}), r"trainset\[40\] is a dict"),
    (
        make_options_with_example(dspy.Example(text="a", answer="a")),
        r"trainset\[40\] has no inputs marked.*with_inputs",
    ),
    (make_options_with_example(dspy.Example(text="a", answer="a").with_inputs("txt")), r"marks \['txt'\] as inputs"),
    (make_options_with_example(dspy.Example(text="a", answer=math.nan).with_inputs("text")), "has no label"),
    (
        make_options_with_example(dspy.Example(text="a" * 2_000_001, answer="a").with_inputs("text")),
        "limit of 2,000,000 characters",
    ),
    ({"metric": "accuracy"}, "must be a function"),
    ({"metric": lambda prediction: 1}, r"must take \(example, prediction\)"),
    ({"metric": lambda example, prediction: None}, "returned None"),
    ({"metric": lambda example, prediction: math.nan}, "returned nan"),
    ({"metric": lambda example, prediction: "1"}, "returned '1'"),
    ({"metric": lambda example, prediction: {"score": 1}}, r"dspy.Prediction\(score="),
    ({"metric": lambda example, prediction: prediction.anwser}, r"anwser.*fields are \['answer'\]"),
    ({"budget": 600}, "budget=600: it should be a Budget, such as Budget"),
    ({"num_threads": 0}, "num_threads=0: it should be greater than 0"),
    ({"seed": 1.5}, "seed=1.5: it should be a valid integer"),
    ({"run_dir": 5}, "run_dir=5: it should be a valid string.*PathLike"),
    ({"rewrite": "no"}, "rewrite='no': it should be a valid boolean"),
    ({"predictors": 5}, "predictors=5: it should be a list of predictor names"),
    ({"predictors": ["other"]}, "must name some of this program's"),
    ({"candidates": "Reverse it."}, "candidates='Reverse it.': it should be a list of instructions"),
    ({"candidates": 5}, "candidates=5: it should be a list of instructions"),
    ({"review": True}, "review=True: it should be callable"),
    ({"config": {"rounds": 3}}, "config must be an A"),
]


@pytest.mark.parametrize(("change", "message"), INVALID_ARGUMENTS, ids=[message for _, message in INVALID_ARGUMENTS])
def test_invalid_argument_raises_a_specific_error_before_any_call(make_optimizer, change, message):
    lm, options = fakes.make_lm(fakes.solve_or_write), dict(change)
    arguments = {"student": fakes.make_program(), "trainset": EXAMPLES, "valset": None, "teacher": None}
    arguments = {name: options.pop(name, default) for name, default in arguments.items()}
    with dspy.context(lm=options.pop("lm", lm)), pytest.raises(L2IError, match=message):
        make_optimizer(**options).compile(**arguments)
    assert not lm.engine.prompts


@pytest.mark.parametrize("optimizer_class", [AIOOptimizer, AdaInOptimizer])
def test_argument_of_another_optimizer_raises_with_the_equivalent(optimizer_class):
    with pytest.raises(TypeError, match=r"takes no max_metric_calls=.*budget"):
        optimizer_class(max_metric_calls=100)


def test_missing_or_oversized_model_raises_before_any_call(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("dspy_l2i.local.loading.get_free_memory", lambda device: [1000])
    lm = fakes.make_lm(fakes.solve_or_write)
    for directory, message in [
        (tmp_path, "Can't load the model.*Hugging Face id"),
        (tiny_model, "GB of memory.*smaller"),
    ]:
        with dspy.context(lm=lm), pytest.raises(SetupError, match=message):
            fakes.make_aio(directory).compile(fakes.make_program(), trainset=EXAMPLES)
        with pytest.raises(SetupError, match=message):
            LocalLM(directory, dtype="float16")
    assert not lm.engine.prompts


def test_trainset_iterator_serves_both_estimate_and_compile():
    optimizer = fakes.make_adain(trainset=iter(EXAMPLES), budget=Budget(calls=60))
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        assert optimizer.estimate(fakes.make_program()).calls == 60
        assert optimizer.compile(fakes.make_program()).l2i_report.improved


@pytest.mark.parametrize("suffix", [" \r\n", "\ud83d"], ids=["spaces", "lone surrogate"])
def test_examples_with_stray_characters_and_extra_fields_compile(compile_program, suffix):
    examples = [
        dspy.Example(
            text=example.text + suffix * (index % 5 == 0),
            answer=f"\ufeff{example.answer.upper()}. ",
            id=np.int64(index),
        )
        for index, example in enumerate(EXAMPLES)
    ]
    compiled = compile_program(
        fakes.make_lm(fakes.solve_or_write), data=[example.with_inputs("text") for example in examples]
    )
    assert compiled.l2i_report.improved


@single_optimizer
def test_holdout_inputs_are_not_sent_before_the_holdout_test(compile_program):
    """The valset contains training inputs in upper case."""
    lm = fakes.make_lm(fakes.solve_or_write)
    valset = [example.copy(text=example.text.upper()).with_inputs("text") for example in EXAMPLES[:15]]
    report = compile_program(lm, valset=valset).l2i_report
    assert report.held_out_examples >= 12
    assert not any(example.text in prompt for example in EXAMPLES[:15] for prompt in lm.engine.prompts)
    assert not any(
        example.text in prompt for example in valset for prompt in lm.engine.prompts[: report.milestones[-1].calls]
    )


@single_optimizer
def test_valset_below_the_minimum_is_supplemented_from_the_trainset(compile_program):
    lm, valset = fakes.make_lm(fakes.solve_or_write), fakes.make_word_examples(3, seed=1)
    report = compile_program(lm, valset=valset, calls=200).l2i_report
    holdout_inputs = {row.input for row in report.comparisons}
    assert report.improved
    assert holdout_inputs > {example.text for example in valset}
    assert not any(
        text in prompt for text in holdout_inputs for prompt in lm.engine.prompts[: report.milestones[-1].calls]
    )


@pytest.mark.usefixtures("lm")
def test_small_trainset_with_a_large_valset_raises():
    with pytest.raises(SetupError, match="trainset has 4"):
        fakes.make_adain().compile(
            fakes.make_program(), trainset=fakes.make_word_examples(4), valset=fakes.make_word_examples(96, 1)
        )


@pytest.mark.usefixtures("lm")
def test_none_label_is_accepted_only_for_an_optional_output():
    examples = [*fakes.make_word_examples(), dspy.Example(text="blank", answer=None).with_inputs("text")]
    with pytest.raises(MetricError, match="has no label"):
        fakes.make_adain().estimate(fakes.make_program(), trainset=examples)
    assert fakes.make_adain().estimate(dspy.Predict("text -> answer: Optional[str]"), trainset=examples).calls
