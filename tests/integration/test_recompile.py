"""Compiling a program that already contains a router."""

import hashlib
import re
from types import SimpleNamespace

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInConfig, load
from dspy_l2i.errors import LoadError
from dspy_l2i.evaluation.rollout import create_evaluation_copy
from dspy_l2i.report.page import render_page
from tests.support import fakes
from tests.support.mixed_task import (
    compile_mixed_task,
    compile_until_interrupt,
    compute_accuracy,
    embed_first_character,
    solve_with_any_verb,
    solve_with_demos,
)
from tests.support.reports import ParsedPage, read_diff


@pytest.mark.parametrize("by_kind", [True, False])
@pytest.mark.parametrize("call_count", [12, 24, 40, 60])
def test_interrupted_recompile_keeps_the_router_accuracy(call_count, by_kind):
    assert (
        compute_accuracy(
            compile_until_interrupt(call_count, student=compile_mixed_task()[0], config=AdaInConfig(by_kind=by_kind))
        )
        == 1
    )


def test_recompile_interrupted_in_the_holdout_test_keeps_the_router():
    options = {"student": compile_mixed_task()[0], "calls": 60}
    _, lm = compile_mixed_task(**options)
    best = compile_until_interrupt(len(lm.engine.prompts) - 2, **options)
    assert compute_accuracy(best) == 1
    assert not any(item.chosen for item in best.l2i_report.candidates)


def solve_without_instruction(prompt):
    return solve_with_any_verb(f"reverse {prompt}")


def solve_unless_instructed(prompt):
    return "<answer>no</answer>" if re.search("reverse|double", prompt) else solve_without_instruction(prompt)


@pytest.mark.parametrize("by_kind", [True, False])
def test_router_that_harms_a_new_model_is_removed(by_kind):
    compiled, _ = compile_mixed_task(
        solve_unless_instructed, calls=300, student=compile_mixed_task()[0], config=AdaInConfig(by_kind=by_kind)
    )
    report = compiled.l2i_report
    assert (report.baseline_score, report.score, report.stop_reason) == (0, 1, "perfect")
    assert compiled.dump_state() == fakes.make_program().dump_state()
    assert "replacement for its router" in str(report)


@pytest.mark.parametrize("view", ["page", "notebook"])
def test_removed_router_is_shown_as_removed_lines(view):
    router = compile_mixed_task()[0]
    report = compile_mixed_task(solve_unless_instructed, calls=300, student=router)[0].l2i_report
    page = ParsedPage(render_page(report, view))
    assert report.predictors[0].router_before == router.routes.instructions
    assert read_diff(page, "removed") == [
        f"[{index + 1}] {text}" for index, text in enumerate(router.routes.instructions)
    ]
    assert read_diff(page, "added") == [fakes.DEFAULT_INSTRUCTION]


def test_removed_router_is_reported_as_a_change_even_with_identical_messages():
    report = compile_mixed_task(solve_unless_instructed, calls=300, student=compile_mixed_task()[0])[0].l2i_report
    report.predictors[0].messages_before = report.predictors[0].messages_after
    assert "Unchanged" not in ParsedPage(render_page(report, "notebook")).text


def test_kept_router_is_reported_unchanged_even_if_its_input_changed():
    class PreprocessingProgram(dspy.Module):
        def __init__(self, routed):
            self.clean, self.routed = dspy.Predict("raw -> cleaned"), routed

        def forward(self, text):
            return self.routed(text=self.clean(raw=text).cleaned)

    def script(prompt):
        if "<raw>" not in prompt:
            return fakes.solve_task(prompt)
        return f"<cleaned>{fakes.parse_field(prompt, 'raw')}{'' if 'Copy it' in prompt else '0'}</cleaned>"

    compiled, _ = compile_mixed_task(
        script, student=PreprocessingProgram(compile_mixed_task()[0]), calls=400, candidates={"clean": ["Copy it."]}
    )
    record = next(record for record in compiled.l2i_report.predictors if record.name == "routed")
    assert record.messages_before != record.messages_after
    assert "Step 1: routed Unchanged" in ParsedPage(render_page(compiled.l2i_report, "notebook")).text


def test_inherited_instructions_do_not_mask_a_truncated_writer():
    writer = fakes.make_lm(lambda prompt: ("half a", "length"), "fake/wordy")
    compiled, _ = compile_mixed_task(
        lambda prompt: "<answer>no</answer>", student=compile_mixed_task()[0], prompt_model=writer
    )
    assert re.search(r"no usable instruction: \d+ cut off.*max_tokens", str(compiled.l2i_report))


def test_inherited_instructions_do_not_mask_a_writer_provider_error():
    def refuse_request(prompt):
        raise dspy.lm15.InvalidRequestError("temperature is not supported")

    with pytest.raises(dspy.LMInvalidRequestError, match="temperature") as caught:
        compile_mixed_task(student=compile_mixed_task()[0], prompt_model=fakes.make_lm(refuse_request, "fake/strict"))
    assert compute_accuracy(caught.value.best_program) == 1


def test_aio_recompile_keeps_a_router_and_reports_it(tiny_model):
    router = compile_mixed_task()[0]
    with dspy.context(lm=fakes.make_lm(fakes.solve_task)):
        compiled = fakes.make_aio(tiny_model).compile(
            router, trainset=fakes.make_word_examples() + fakes.make_number_examples()
        )
    assert compiled.routes.instructions == router.routes.instructions
    assert (compiled.l2i_report.improved, compiled.l2i_report.baseline_score) == (False, 1)
    assert "your program is unchanged" in str(compiled.l2i_report)


def test_aio_recompile_replaces_a_router_that_it_outperforms(tiny_model):
    router = compile_mixed_task()[0]
    with dspy.context(lm=fakes.make_lm(solve_unless_instructed)):
        compiled = fakes.make_aio(tiny_model).compile(router, trainset=fakes.make_mixed_examples())
    assert (compiled.l2i_report.baseline_score, compiled.l2i_report.score) == (0, 1)
    assert compiled.dump_state() == fakes.make_program().dump_state()


def test_demo_only_router_is_shown_with_its_demo_count():
    def script(prompt):
        return solve_unless_instructed(prompt) if re.search("reverse|double", prompt) else solve_with_demos(prompt)

    compiled, _ = compile_mixed_task(script, student=compile_mixed_task()[0], config=AdaInConfig(demos=2), calls=200)
    assert compiled.routes.shots == 2
    assert "With 2 demos added to each call" in ParsedPage(render_page(compiled.l2i_report, "notebook")).text


@pytest.mark.parametrize("calls", [60, 300])
def test_perfect_baseline_is_reported_regardless_of_router_or_demos(calls):
    recompiled, _ = compile_mixed_task(calls=calls, student=compile_mixed_task()[0])
    with_demos, _ = compile_mixed_task(solve_without_instruction, calls=300, config=AdaInConfig(demos=2))
    for report in (recompiled.l2i_report, with_demos.l2i_report):
        assert report.stop_reason == "perfect_baseline"
        assert "harder examples" in str(report)


def test_interrupted_recompile_keeps_a_demo_only_router():
    student, _ = compile_mixed_task(solve_with_demos, config=AdaInConfig(demos=2), calls=300)
    assert compile_until_interrupt(20, student=student).routes.examples == student.routes.examples


@pytest.mark.parametrize("seed", [0, 1])
def test_router_is_not_scored_with_the_input_as_its_own_demo(seed):
    def solve_if_input_is_a_demo(prompt):
        text = fakes.parse_field(prompt, "text")
        return solve_without_instruction(prompt) if prompt.count(f"<text>\n{text}\n") > 1 else fakes.solve_task(prompt)

    def embed_uniquely(texts):
        noise = [np.random.default_rng(list(text.encode())).normal(0, 0.03, 8) for text in texts]
        return np.hstack([embed_first_character(texts), noise])

    student, _ = compile_mixed_task(solve_with_demos, config=AdaInConfig(demos=2), calls=300, embedder=embed_uniquely)
    compiled, _ = compile_mixed_task(solve_if_input_is_a_demo, student=student, calls=300, seed=seed)
    assert (compiled.l2i_report.baseline_score, compute_accuracy(compiled)) == (0, 1)


def hash_to_unit_interval(*values):
    return hashlib.sha256(repr(values).encode()).digest()[0] / 256


def test_voting_router_is_not_scored_with_the_stored_result_of_the_input():
    def solve_at_random(prompt):
        text, style = fakes.parse_field(prompt, "text"), re.findall(r"style (\w+)", prompt)
        is_correct = style and hash_to_unit_interval(style, text) < (0.95 if style == ["gold"] else 0.55)
        return f"<answer>{text[::-1] if is_correct else hash_to_unit_interval(text, style)}</answer>"

    writer = fakes.make_lm(
        lambda prompt: f"Reverse it in style s{int(256 * hash_to_unit_interval(prompt))}x.", "fake/styles"
    )
    options = {
        "data": fakes.make_word_examples(120),
        "prompt_model": writer,
        "embedder": fakes.embed_texts,
        "calls": 1000,
    }
    voting_router, _ = compile_mixed_task(solve_at_random, config=AdaInConfig(mode="voted"), **options)
    recompiled, _ = compile_mixed_task(
        solve_at_random, student=voting_router, candidates=["Reverse it in style gold."], **options
    )
    assert voting_router.routes.mode == "voted"
    assert "gold" in recompiled.signature.instructions
    with dspy.context(lm=fakes.make_lm(solve_at_random)):
        accuracies = [
            np.mean([program(text=item.text).answer == item.answer for item in options["data"]])
            for program in (voting_router, create_evaluation_copy(voting_router))
        ]
    assert accuracies[1] < accuracies[0] - 0.1


class TwoOutputProgram(dspy.Module):
    def __init__(self, routed):
        self.routed, self.fresh = routed, fakes.make_program()

    def forward(self, text):
        return dspy.Prediction(answer=self.routed(text=text).answer, other=self.fresh(text="stressed").answer)


def score_both_outputs(example, prediction):
    return prediction.answer == example.answer and prediction.other == "desserts"


def score_each_output(example, prediction):
    return 0.3 * (prediction.answer == example.answer) + 0.7 * (prediction.other == "desserts")


@pytest.mark.parametrize("metric", [score_both_outputs, score_each_output])
@pytest.mark.parametrize("calls", [240, 600])
def test_gain_of_another_predictor_does_not_mask_a_router_regression(metric, calls):
    seed_candidates = {"fresh": ["For each input, reverse it."]}
    compiled, _ = compile_mixed_task(
        student=TwoOutputProgram(compile_mixed_task()[0]), metric=metric, calls=calls, candidates=seed_candidates
    )
    report = compiled.l2i_report
    assert (report.improved, report.score, compute_accuracy(compiled)) == (True, 1, 1)
    assert "routed: keeps its router" in str(report)
    assert not any(item.chosen for item in report.candidates if item.predictor == "routed")


@pytest.mark.parametrize("seed", range(6))
def test_router_is_not_replaced_by_a_worse_candidate_with_noisy_scores(seed):
    router = compile_mixed_task()[0]

    def solve_better_with_inherited_instructions(prompt):
        text, guidance = fakes.parse_field(prompt, "text"), re.findall(r"(?:For each input|Just)[^\n]*", prompt)
        is_inherited = any(item.strip() in router.routes.instructions for item in guidance)
        is_correct = text == "stressed" or hash_to_unit_interval(guidance, text) < (0.85 if is_inherited else 0.65)
        return fakes.solve_task(prompt) if is_correct else "<answer>no</answer>"

    options = {
        "metric": score_each_output,
        "calls": 300,
        "seed": seed,
        "candidates": {"fresh": ["For each input, reverse it."]},
    }
    compiled, _ = compile_mixed_task(
        solve_better_with_inherited_instructions, student=TwoOutputProgram(router), **options
    )
    assert compiled.l2i_report.improved
    assert compiled.routed.dump_state() == router.dump_state()


@pytest.mark.parametrize("calls", [160, 200, 600])
def test_harmful_router_in_a_pipeline_is_removed(calls):
    compiled, _ = compile_mixed_task(
        solve_unless_instructed,
        student=TwoOutputProgram(compile_mixed_task()[0]),
        metric=score_each_output,
        calls=calls,
    )
    assert compiled.routed.dump_state() == fakes.make_program().dump_state()


def make_two_router_program(embedder):
    program = TwoOutputProgram(compile_mixed_task()[0])
    program.fresh = compile_mixed_task(embedder=embedder, calls=400)[0]
    return program


def test_routers_with_different_embedder_functions_load_from_a_dict(tmp_path):
    (program := make_two_router_program(fakes.embed_texts)).save(path := tmp_path / "program.json")
    loaded = load(
        TwoOutputProgram(fakes.make_program()),
        path,
        embedder={"routed": embed_first_character, "fresh": fakes.embed_texts},
    )
    assert loaded.dump_state() == program.dump_state()
    with pytest.raises(LoadError, match="dict by predictor name"):
        load(TwoOutputProgram(fakes.make_program()), path, embedder=fakes.embed_texts)
    with pytest.raises(LoadError, match=r"'fresh'.*your own embedder"):
        load(TwoOutputProgram(fakes.make_program()), path, embedder={"routed": embed_first_character})
    with pytest.raises(LoadError, match=r"names \['typo'\], but the file's routers are \['routed', 'fresh'\]"):
        load(TwoOutputProgram(fakes.make_program()), path, embedder={"typo": fakes.embed_texts})


def test_single_embedder_function_does_not_replace_the_named_model_of_another_router(tmp_path, monkeypatch):
    model = SimpleNamespace(encode=lambda texts, **options: fakes.embed_texts(texts))
    monkeypatch.setattr("dspy_l2i.routing.embedding._load_model", lambda name: model)
    (program := make_two_router_program("some/model")).save(path := tmp_path / "program.json")
    loaded = load(TwoOutputProgram(fakes.make_program()), path, embedder=embed_first_character)
    assert (loaded.fresh.routes.embedder.name, loaded.dump_state()) == ("some/model", program.dump_state())
