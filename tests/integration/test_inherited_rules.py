"""A second compile of a plain program that holds learned rules."""

import dspy
import pytest

from dspy_l2i.program.instructions import LEARNED_HEADING, split_learned
from dspy_l2i.report.events import PhaseStarted
from tests.integration.test_rules import compile_triage
from tests.support import fakes, routers
from tests.support import rule_worlds as worlds

DEFINITIONS = [f"{topic}: tickets on the subject of {topic}." for topic in worlds.TOPICS]
EXCEPTION_RULES = [worlds.format_exception_rule(word) for word in worlds.EXCEPTIONS]
HARMFUL_RULES = ["A ticket that says please goes to backup.", "A ticket that says today goes to license."]


def make_student(rules, heading=LEARNED_HEADING):
    instruction = "\n".join([worlds.Triage.instructions, "", heading, *rules])
    return dspy.Predict(worlds.Triage.with_instructions(instruction))


def get_learned_lines(program):
    user_text, guidance = split_learned(program.signature.instructions)
    assert user_text == worlds.Triage.instructions
    return guidance.split("\n")


def decline_edits(prompt):
    return "No changes"


def test_rules_in_a_plain_dspy_file_are_extended_and_not_repeated(tmp_path):
    first, first_accuracy, _ = compile_triage(calls=200)
    first.save(tmp_path / "program.json")
    student = dspy.Predict(worlds.Triage)
    student.load(tmp_path / "program.json")
    second, accuracy, prompts = compile_triage(student=student)
    lines = get_learned_lines(second)
    assert 0.7 < first_accuracy < accuracy == 1
    assert set(get_learned_lines(first)) < set(lines)
    assert len(lines) == len(set(lines))
    assert not any("label: definition" in prompt for prompt in prompts)


@pytest.mark.parametrize("index", [0, 11, 28])
def test_rules_that_cause_failures_are_dropped_without_the_writer(index):
    rules = DEFINITIONS + EXCEPTION_RULES
    student = make_student([HARMFUL_RULES[0], *rules[:index], HARMFUL_RULES[1], *rules[index:]])
    compiled, accuracy, _ = compile_triage(decline_edits, student=student)
    assert (get_learned_lines(compiled), accuracy) == (rules, 1)
    assert {rule.origin for rule in compiled.l2i_report.predictors[0].rules} == {"inherited"}
    assert "omits 2 of 30 earlier rules" in compiled.l2i_report.predictors[0].note


def test_only_rule_is_dropped_if_it_misleads_the_new_model():
    def triage_unless_confused(prompt):
        is_confused = "Think twice." in prompt and fakes.is_sampled(fakes.parse_field(prompt, "text"), 0.7)
        return fakes.format_xml(answer="backup") if is_confused else worlds.triage_ticket(prompt)

    compiled, _, _ = compile_triage(decline_edits, triage_unless_confused, student=make_student(["Think twice."]))
    assert compiled.signature.instructions == worlds.Triage.instructions


def test_only_new_labels_are_defined():
    def define_requested_labels(prompt):
        return "\n".join(DEFINITIONS[-2:]) if "label: definition" in prompt else worlds.write_triage_rule(prompt)

    compiled, _, prompts = compile_triage(define_requested_labels, student=make_student(DEFINITIONS[:-2]))
    requested = prompts[0].partition("most like it: ")[2].partition("\n")[0].split(", ")
    assert set(requested) == set(worlds.TOPICS[-2:])
    assert get_learned_lines(compiled)[: len(DEFINITIONS)] == DEFINITIONS


def test_perfect_rules_need_no_writer_call():
    student = make_student(EXCEPTION_RULES)
    compiled, _, prompts = compile_triage(student=student)
    assert (prompts, compiled.l2i_report.stop_reason) == ([], "perfect_baseline")
    assert compiled.signature.instructions == student.signature.instructions


def test_text_without_the_heading_is_the_users():
    student = make_student(HARMFUL_RULES, heading="Rules:")
    compiled, _, _ = compile_triage(student=student)
    assert compiled.signature.instructions.startswith(student.signature.instructions)


UNTESTABLE_RULE = "A ticket that says vip goes to refund."  # no example has this word


@pytest.mark.parametrize("seed", range(2))
def test_overlapping_harmful_rules_are_dropped_and_the_others_kept(seed):
    harmful = [f"A ticket that says {word} goes to backup." for word in ("please", "today", "again")]
    student = make_student([*harmful, UNTESTABLE_RULE, *EXCEPTION_RULES])
    compiled, _, _ = compile_triage(decline_edits, student=student, seed=seed)
    assert get_learned_lines(compiled) == [UNTESTABLE_RULE, *EXCEPTION_RULES]


def test_rule_that_breaks_every_reply_is_dropped_alone():
    def triage_unless_chatty(prompt):
        return "Hello!" if "Greet the customer." in prompt else worlds.triage_ticket(prompt)

    student = make_student([UNTESTABLE_RULE, "Greet the customer.", *EXCEPTION_RULES])
    compiled, _, _ = compile_triage(decline_edits, triage_unless_chatty, student=student)
    assert get_learned_lines(compiled) == [UNTESTABLE_RULE, *EXCEPTION_RULES]


def test_user_candidate_extends_the_earlier_rules():
    student, candidate = make_student([UNTESTABLE_RULE]), "\n".join(EXCEPTION_RULES)
    compiled, _, _ = compile_triage(decline_edits, student=student, candidates=[candidate])
    assert get_learned_lines(compiled) == [UNTESTABLE_RULE, *EXCEPTION_RULES]


def test_interrupted_compile_keeps_its_progress():
    def interrupt_holdout_test(event):
        if event == PhaseStarted("holdout test"):
            raise KeyboardInterrupt

    student = make_student([HARMFUL_RULES[0], *EXCEPTION_RULES])
    with pytest.raises(KeyboardInterrupt) as caught:
        compile_triage(decline_edits, student=student, on_event=interrupt_holdout_test)
    assert get_learned_lines(caught.value.best_program) == EXCEPTION_RULES


def make_rule_router(guidance, **settings):
    texts = [example.text for example in worlds.make_tickets(40, seed=5)]
    predictor = dspy.Predict(worlds.Triage)
    return routers.make_router([guidance], texts, [[1] * 40], predictor, worlds.embed_words, mode="single", **settings)


def test_rewrite_of_a_router_starts_with_the_users_text():
    compiled, _, _ = compile_triage(student=make_rule_router(EXCEPTION_RULES[0]), rewrite=True)
    assert compiled.l2i_report.improved
    assert compiled.signature.instructions.startswith(worlds.Triage.instructions)


def test_text_that_a_router_replaced_does_not_return():
    student = make_rule_router("Pick a queue.", replaces=worlds.Triage.instructions)
    compiled, _, _ = compile_triage(student=student)
    assert split_learned(compiled.signature.instructions)[0] == "Pick a queue."
