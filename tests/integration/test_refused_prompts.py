"""The holdout test when the token limit refuses some prompts."""

from contextlib import suppress

import dspy
import pytest

from dspy_l2i import Budget
from tests.support import fakes


class RetrievalProgram(dspy.Module):
    def __init__(self, fallback):
        self.ask, self.read = dspy.Predict("text -> query"), dspy.Predict("page -> answer")
        self.fallback = fallback

    def forward(self, text):
        try:
            return self.read(page=self.ask(text=text).query.replace("huge", "and so on " * 9000))
        except dspy.ContextWindowExceededError:
            if self.fallback is None:
                raise
            return dspy.Prediction(answer=self.fallback)


def compile_with_holdout_pages(baseline_pages, candidate_pages, fallback=None):
    """Return the report of a compile whose candidate wins the search.

    Holdout examples cycle through `baseline_pages` or `candidate_pages`. The last word of a page is its true score.
    """
    indices = {}  # in evaluation order, so the pages do not depend on which examples are sampled

    def script(prompt):
        if "<page>" in prompt:
            return f"<answer>{fakes.parse_field(prompt, 'page').split()[-1]}</answer>"
        text, is_candidate = fakes.parse_field(prompt, "text"), "Search hard" in prompt
        pages = candidate_pages if is_candidate else baseline_pages
        query = pages[indices.setdefault(text, len(indices)) % len(pages)] if text.isdigit() else int(is_candidate)
        return f"<query>{query}</query>"

    def make_examples(texts):
        return [dspy.Example(text=str(text), answer="1").with_inputs("text") for text in texts]

    options = {"budget": Budget(tokens=120_000), "predictors": ["ask"], "candidates": ["Search hard."]}
    optimizer = fakes.make_adain(lambda example, prediction: float(prediction.answer), num_threads=1, **options)
    trainset = make_examples(word_example.text for word_example in fakes.make_word_examples())
    with dspy.context(lm=fakes.make_lm(script)):
        return optimizer.compile(
            RetrievalProgram(fallback), trainset=trainset, valset=make_examples(range(40))
        ).l2i_report


@pytest.mark.parametrize("fallback", [None, "1"])
@pytest.mark.parametrize(
    ("baseline_pages", "candidate_pages"),
    [
        (["1"] * 3 + ["0"] * 2, ["huge 0"] * 3 + ["1"] * 2),
        (["huge 1"] * 3 + ["0"] * 2, ["0"] * 3 + ["1"] * 2),
        (["huge 1"] * 3 + ["0.2"] * 2, ["0.5"] * 3 + ["0.4"] * 2),
        (["0"], ["huge 0"]),
    ],
)
def test_refused_prompts_do_not_let_a_non_improving_candidate_pass(baseline_pages, candidate_pages, fallback):
    report = compile_with_holdout_pages(baseline_pages, candidate_pages, fallback)
    assert report.challenger_score is not None
    assert not report.improved
    assert "of the budget" in report.failures[0]["error"]


@pytest.mark.parametrize(
    ("baseline_pages", "candidate_pages"), [(["huge 0"] * 3 + ["0"] * 2, ["0"] * 2 + ["1"] * 3), (["0"], ["huge 1"])]
)
def test_report_mentions_refused_prompts_that_prevented_a_gain(baseline_pages, candidate_pages):
    report = compile_with_holdout_pages(baseline_pages, candidate_pages)
    assert not report.improved
    assert f"refused a prompt on {report.refused_examples} held-out examples" in str(report)
    assert "raise the cap" in str(report)


def test_clear_gain_passes_despite_a_few_refused_prompts():
    report = compile_with_holdout_pages(["huge 0"] + ["0"] * 9, ["1"] * 9 + ["huge 1"])
    assert report.improved
    assert report.refused_examples


@pytest.mark.parametrize("catches_errors", [False, True])
def test_prompt_refused_by_the_token_limit_is_not_a_win_for_a_shorter_prompt(catches_errors):
    class LongInstructionProgram(dspy.Module):
        def __init__(self):
            self.step = dspy.Predict(dspy.Signature("text -> answer", "Say yes. " + "Mind the details. " * 100))

        def forward(self, text):
            with suppress(*[dspy.LMError] * catches_errors):
                return self.step(text=text)
            return dspy.Prediction(answer="")

    def script(prompt):
        return f"<answer>{'yes' if 'Shout' in prompt else 'no'}</answer>"

    def make_examples(words, padding=""):
        return [dspy.Example(text=example.text + padding, answer="yes").with_inputs("text") for example in words]

    optimizer = fakes.make_adain(budget=Budget(tokens=30_000), rewrite=True, candidates=["Shout yes."])
    valset = make_examples(fakes.make_word_examples(3, 1), " and so on" * 1050) + make_examples(
        fakes.make_word_examples(6, 2)
    )
    with dspy.context(lm=fakes.make_lm(script)):
        report = optimizer.compile(
            LongInstructionProgram(), trainset=make_examples(fakes.make_word_examples()), valset=valset
        ).l2i_report
    assert (report.held_out_examples, report.improved) == (6, True)
    assert not any("and so on" in row.input for row in report.comparisons)


@pytest.mark.usefixtures("lm")
def test_one_oversized_example_does_not_invalidate_the_holdout_test():
    oversized_example = dspy.Example(text="x" * 400_000, answer="x").with_inputs("text")
    optimizer = fakes.make_adain(budget=Budget(tokens=80_000))
    report = optimizer.compile(
        fakes.make_program(),
        trainset=fakes.make_word_examples(),
        valset=[oversized_example, *fakes.make_word_examples(9, 1)],
    ).l2i_report
    assert report.improved
    assert "of the budget" in report.failures[0]["error"]
