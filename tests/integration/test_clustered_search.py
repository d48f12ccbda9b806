"""AdaIn's separate search for each cluster of inputs."""

import re
import zlib
from collections import defaultdict
from itertools import groupby

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInConfig, InstructionRouter, load, to_plain
from tests.support import fakes
from tests.support.mixed_task import (
    UNSEEN_EXAMPLES,
    compile_mixed_task,
    compile_until_interrupt,
    compute_accuracy,
    embed_first_character,
    solve_with_any_verb,
    solve_with_demos,
)


def test_small_budget_solves_both_clusters_and_the_router_loads(tmp_path):
    compiled, _ = compile_mixed_task()
    compiled.save(tmp_path / "program.json")
    loaded = load(fakes.make_program(), tmp_path / "program.json", embedder=embed_first_character)
    assert compute_accuracy(compiled) == compute_accuracy(loaded) == 1
    assert compute_accuracy(to_plain(loaded)) == 0.5
    assert "double" in str(loaded.explain(text="123"))
    assert compiled.l2i_report.calls <= 120


def test_candidate_is_evaluated_only_on_its_cluster_unless_carried_over():
    compiled, lm = compile_mixed_task()
    candidates = compiled.l2i_report.candidates
    rollouts = [
        (fakes.parse_field(prompt, "text"), re.search("reverse|double", prompt)) for prompt in lm.engine.prompts
    ]
    cross_cluster_count = sum(text.isdigit() != (verb[0] == "double") for text, verb in rollouts if verb)
    assert (
        cross_cluster_count
        == sum(candidate.examples for candidate in candidates if candidate.origin == "carried over")
        < 8
    )
    assert sorted(candidate.kind for candidate in candidates if candidate.chosen) == [0, 1]


def make_shared_instruction_script():
    """Return a script in which all instructions solve the same inputs, except for two failures of the shared one.

    The shared instruction is the first that is evaluated on both clusters. Two losses are not statistically
    significant. They occur in the second cluster searched.
    """
    clusters_by_instruction, shared_inputs = defaultdict(list), []

    def script(prompt):
        text, instruction = fakes.parse_field(prompt, "text"), re.search("(reverse|double) it.*", prompt)
        if not instruction:
            return solve_with_any_verb(prompt)
        if text.isdigit() not in (clusters := clusters_by_instruction[instruction[0]]):
            clusters.append(text.isdigit())
        # Common failures keep the penalized cluster's search running.
        if zlib.crc32(text.encode()) % 4 == 0:
            return "<answer>no</answer>"
        is_shared = clusters is next((item for item in clusters_by_instruction.values() if len(item) == 2), None)
        if is_shared and text.isdigit() != clusters[0]:
            shared_inputs.append(text)
            if len(shared_inputs) - 1 in (2, 3):
                script.losses.append(instruction[0])
                return "<answer>no</answer>"
        return solve_with_any_verb(prompt)

    script.losses = []
    return script


def test_shared_instruction_with_two_losses_in_a_later_cluster_yields_no_router():
    for seed in range(3):
        script = make_shared_instruction_script()
        compiled, _ = compile_mixed_task(script, calls=200, seed=seed, num_threads=1)
        assert (compiled.l2i_report.improved, len(script.losses)) == (True, 2)
        assert not isinstance(compiled, InstructionRouter)


def test_cluster_without_usable_proposals_keeps_the_original_instruction():
    writer = fakes.make_lm(
        lambda prompt: "" if re.search(r"Input: \d", prompt) else fakes.write_instruction(prompt), "fake/writer"
    )
    assert all(compute_accuracy(compile_mixed_task(prompt_model=writer, seed=seed)[0]) == 0.5 for seed in range(3))


@pytest.mark.parametrize("config", [AdaInConfig(by_kind=False), AdaInConfig(mode="single"), AdaInConfig(keep=1)])
def test_config_that_disables_clustering_runs_one_search(config):
    assert {candidate.kind for candidate in compile_mixed_task(config=config)[0].l2i_report.candidates} == {None}


def test_classification_task_is_not_clustered_by_label():
    data = [
        example.copy(answer=str(example.text.isdigit()))
        for example in fakes.make_word_examples() + fakes.make_number_examples()
    ]
    report = compile_mixed_task(data=[example.with_inputs("text") for example in data])[0].l2i_report
    assert {candidate.kind for candidate in report.candidates} == {None}


def test_clustered_search_reviews_each_instruction_once():
    reviewed = []
    compile_mixed_task(review=lambda name, text: reviewed.append(text))
    assert len(reviewed) == len(set(reviewed)) > 2


def test_interrupt_in_a_later_cluster_keeps_the_result_of_an_earlier_one():
    clusters = []

    def write_reply(prompt):
        clusters.extend(first.isdigit() for first in re.findall(r"^Input: (.)", prompt, re.MULTILINE))
        if len(set(clusters)) > 1:
            raise KeyboardInterrupt
        return fakes.write_instruction(prompt)

    with pytest.raises(KeyboardInterrupt) as caught:
        compile_mixed_task(prompt_model=fakes.make_lm(write_reply, "fake/writer"))
    best = caught.value.best_program
    assert compute_accuracy(best) == 0.5
    assert {best.explain(text=example.text).instructions[0] == "" for example in UNSEEN_EXAMPLES} == {True, False}


def test_report_page_of_a_clustered_search_names_each_cluster(tmp_path):
    compile_mixed_task()[0].l2i_report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(phrase in page for phrase in ("had its own search", "tried for cluster 2", "has its own", "Cluster 1:"))


@pytest.mark.parametrize("seed", range(4))
def test_small_cluster_gets_the_instruction_that_solves_all_clusters(seed):
    compiled, _ = compile_mixed_task(
        solve_with_any_verb, calls=80, data=fakes.make_word_examples(104) + fakes.make_number_examples(16), seed=seed
    )
    with dspy.context(lm=fakes.make_lm(solve_with_any_verb)):
        assert compiled(text="21").answer == "42"


def test_cluster_refused_by_the_provider_does_not_stop_the_compile():
    def refuse_numbers(prompt):
        if fakes.parse_field(prompt, "text").isdigit():
            raise dspy.lm15.InvalidRequestError("content filter")
        return fakes.solve_task(prompt)

    report = compile_mixed_task(
        refuse_numbers, calls=300, data=fakes.make_word_examples(96) + fakes.make_number_examples(24)
    )[0].l2i_report
    assert report.improved
    assert all(failure["input"].isdigit() for failure in report.failures)


def test_to_plain_avoids_an_instruction_that_breaks_another_cluster():
    def double_by_default(prompt):
        return fakes.solve_task(prompt if re.search("reverse|double", prompt) else f"double {prompt}")

    compiled, _ = compile_mixed_task(
        double_by_default, calls=300, data=fakes.make_word_examples(36) + fakes.make_number_examples(84)
    )
    assert len(compiled.instructions) == 2
    assert to_plain(compiled).signature.instructions == fakes.make_program().signature.instructions


def test_keep_limits_the_instruction_count_across_clusters():
    assert len(compile_mixed_task(config=AdaInConfig(keep=2, mode="routed"), calls=300)[0].instructions) == 2


def solve_numbers_and_half_of_words(prompt):
    """Solve every number and a pseudorandom half of the words, which depends on the instruction."""
    fails = not fakes.parse_field(prompt, "text").isdigit() and zlib.crc32(prompt.encode()) % 2
    return "<answer>no</answer>" if fails else fakes.solve_task(prompt)


def write_unique_instruction(prompt):
    return f"{fakes.write_instruction(prompt)[:-1]}, in style {zlib.crc32(prompt.encode()) % 997}."


def compile_hard_and_easy_clusters(**options):
    """The words outnumber the numbers by enough that they are the first cluster for any data split."""
    defaults = {
        "script": solve_numbers_and_half_of_words,
        "calls": 600,
        "data": fakes.make_word_examples(125) + fakes.make_number_examples(75),
    }
    return compile_mixed_task(prompt_model=fakes.make_lm(write_unique_instruction, "fake/writer"), **defaults | options)


@pytest.mark.parametrize("seed", range(3))
def test_each_cluster_is_searched_once_in_order(seed):
    report = compile_hard_and_easy_clusters(seed=seed)[0].l2i_report
    assert [cluster for cluster, _ in groupby(point.kind for point in report.milestones)] == [0, 1]
    assert [cluster for cluster, _ in groupby(candidate.kind for candidate in report.candidates)] == [0, 1]
    assert report.improved and report.calls <= 600


def test_clustered_search_does_not_exceed_the_configured_rounds():
    report = compile_hard_and_easy_clusters(config=AdaInConfig(rounds=2))[0].l2i_report
    assert max(candidate.round for candidate in report.candidates) == 2


def test_clustered_search_is_replayed_from_the_run_directory(tmp_path):
    (first, _), (replayed, lm) = (compile_hard_and_easy_clusters(run_dir=tmp_path) for _ in range(2))
    assert replayed.instructions == first.instructions
    assert replayed.l2i_report.candidates == first.l2i_report.candidates
    assert not lm.engine.prompts


def test_program_solved_by_demos_is_not_reported_as_a_perfect_baseline():
    report = compile_mixed_task(solve_with_demos, config=AdaInConfig(demos=2), calls=300)[0].l2i_report
    assert (report.baseline_score, report.score, report.stop_reason) == (0, 1, "perfect")
    assert {candidate.origin for candidate in report.candidates} == {"baseline"}


def test_report_mentions_a_review_that_vetoes_every_cluster():
    assert "vetoed every proposal" in str(compile_mixed_task(review=lambda name, text: False)[0].l2i_report)


def test_cluster_not_reached_before_an_interrupt_has_no_scores_in_the_report():
    report = compile_until_interrupt(36).l2i_report
    routing = report.predictors[0].routing
    assert np.isnan(np.array(routing.scores[routing.instructions.index("")], dtype=float)).all()
