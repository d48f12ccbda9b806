"""Rules from labels and from errors, in a complete compile."""

import json
import re

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget, InstructionRouter, Report
from tests.support import fakes
from tests.support import rule_worlds as worlds
from tests.support.runs import get_deterministic_result

UNSEEN_TICKETS = worlds.make_tickets(60, seed=99)


def compile_triage(write=worlds.write_triage_rule, script=worlds.triage_ticket, *, calls=300, student=None, **options):
    """Return the compiled program, its accuracy on unseen tickets, and the writer's prompts."""
    options = {"embedder": worlds.embed_words, "budget": Budget(calls=calls), "num_threads": 1} | options
    optimizer = fakes.make_adain_with_writer(write, **options)
    with dspy.context(lm=fakes.make_lm(script)):
        compiled = optimizer.compile(student or dspy.Predict(worlds.Triage), trainset=worlds.make_tickets())
        return compiled, worlds.compute_accuracy(compiled, UNSEEN_TICKETS), optimizer.prompt_model.engine.prompts


def get_rule_texts(compiled):
    return [rule.text for rule in compiled.l2i_report.predictors[0].rules]


def is_error_prompt(prompt):
    return bool(worlds.parse_failures(prompt))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
def test_eight_unstated_rules_are_learned_within_300_calls(seed):
    compiled, accuracy, _ = compile_triage(seed=seed)
    assert accuracy == 1
    assert compiled.l2i_report.calls <= 300
    assert type(compiled) is dspy.Predict
    assert compiled.signature.instructions.startswith(worlds.Triage.instructions + "\n\n")


def test_each_rule_records_its_origin_and_the_inputs_that_it_fixed(tmp_path):
    report = compile_triage()[0].l2i_report
    report.save_json(tmp_path / "report.json")
    rules = {rule.text: rule for rule in Report.load_json(tmp_path / "report.json").predictors[0].rules}
    for word, label in worlds.EXCEPTIONS.items():
        rule = rules[worlds.format_exception_rule(word)]
        assert (rule.origin, rule.broken) == ("errors", [])
        assert rule.source.startswith(f"{label} mistaken for ")
        assert rule.fixed
        assert all(word in text for text in rule.fixed)
    report.save_html(tmp_path / "report.html")
    assert "errors: invoice mistaken for" in (tmp_path / "report.html").read_text()


def test_rule_search_gives_the_same_result_at_any_thread_count():
    results = [get_deterministic_result(compile_triage(num_threads=count)[0]) for count in (1, 8)]
    assert results[0] == results[1]


def test_one_request_defines_every_label_from_the_examples():
    compiled, _, prompts = compile_triage(calls=150)
    [prompt] = [each for each in prompts if "label: definition" in each]
    assert prompt == prompts[0]
    assert set(re.findall(r"^Output: (\w+)", prompt, re.MULTILINE)) == set(worlds.TOPICS)
    sources = {rule.source for rule in compiled.l2i_report.predictors[0].rules if rule.origin == "labels"}
    assert sources == set(worlds.TOPICS)


def test_definitions_that_a_token_limit_cut_off_are_requested_again():
    def write_eight_lines(prompt):
        if is_error_prompt(prompt):
            return worlds.write_triage_rule(prompt)
        labels = re.search(r"most like it: (.*)", prompt)[1].split(", ")
        lines = [f"{label}: tickets on the subject of {label}." for label in labels]
        return ("\n".join([*lines[:8], "half a li"]), "length") if lines[8:] else "\n".join(lines)

    compiled, _, prompts = compile_triage(write_eight_lines, calls=150)
    assert sum("label: definition" in prompt for prompt in prompts) == 3
    assert {f"{label}: tickets on the subject of {label}." for label in worlds.TOPICS} <= set(get_rule_texts(compiled))
    assert "half a li" not in compiled.signature.instructions


def test_edit_that_breaks_other_examples_is_rejected_and_the_others_are_kept():
    def write_reply(prompt):
        rule = worlds.write_triage_rule(prompt)
        return "Send everything to invoice." if "says urgent" in rule else rule

    def triage(prompt):
        return fakes.format_xml(answer="invoice") if "Send everything" in prompt else worlds.triage_ticket(prompt)

    compiled, accuracy, prompts = compile_triage(write_reply, triage, calls=500)
    assert accuracy == 0.95
    assert "Send everything" not in compiled.signature.instructions
    assert any("did not help:\n- Send everything to invoice." in prompt for prompt in prompts)


def test_rules_that_fail_only_together_are_not_combined():
    def triage(prompt):
        is_plain = worlds.EXCEPTIONS.keys().isdisjoint(fakes.parse_field(prompt, "text").split())
        has_conflict = is_plain and "says urgent" in prompt and "says gift" in prompt
        return fakes.format_xml(answer="refund") if has_conflict else worlds.triage_ticket(prompt)

    assert compile_triage(script=triage)[1] >= 0.75


def test_token_cap_leaves_room_to_test_edits_and_keeps_the_instruction_whole():
    instruction = " ".join(f"Policy {index} holds." for index in range(130))
    student = dspy.Predict(worlds.Triage.with_instructions(instruction))
    _, accuracy, prompts = compile_triage(student=student, budget=Budget(tokens=300_000))
    assert accuracy >= 0.75
    assert all(instruction in prompt for prompt in prompts)


def test_context_size_of_the_writer_is_found_once():
    refused_prompts = []

    def write_reply(prompt):
        if len(prompt) > 4000:
            refused_prompts.append(prompt)
            raise dspy.lm15.ContextLengthError("too long")
        return worlds.write_triage_rule(prompt)

    def score_with_long_feedback(example, prediction):
        return dspy.Prediction(score=float(example.answer == prediction.answer), feedback="Look again. " * 200)

    optimizer = fakes.make_adain(score_with_long_feedback, prompt_model=fakes.make_lm(write_reply, "fake/writer"))
    with dspy.context(lm=fakes.make_lm(worlds.triage_ticket)):
        assert optimizer.compile(dspy.Predict(worlds.Triage), trainset=worlds.make_tickets()).l2i_report.improved
    assert refused_prompts
    assert not any(map(is_error_prompt, refused_prompts))


def test_secrets_of_a_tool_reach_neither_the_writer_nor_the_instruction():
    def fetch_entry(item: str, password: str) -> dict:
        return {"entry": worlds.look_up_price(item), "pin": "welcome"}

    class Lookup(worlds.PriceLookup):
        def forward(self, text):
            return self.respond(context=dspy.Tool(fetch_entry)(item=text, password="sunshine")["entry"], text=text)

    optimizer = fakes.make_adain_with_writer(
        lambda prompt: worlds.write_price_rule(prompt) + " Say welcome first." * ("welcome" in prompt)
    )
    with dspy.context(lm=fakes.make_lm(lambda prompt: fakes.format_xml(answer=worlds.read_price(prompt)))):
        compiled = optimizer.compile(Lookup(), trainset=worlds.make_price_examples())
    assert worlds.PRICE_RULE in compiled.respond.signature.instructions
    assert "welcome" not in compiled.respond.signature.instructions
    assert not any("sunshine" in prompt for prompt in optimizer.prompt_model.engine.prompts)


def test_edit_replaces_a_wrong_rule_of_a_seed_candidate():
    wrong_rule = "A ticket that says urgent goes to refund."
    seed = "\n".join([wrong_rule, *map(worlds.format_exception_rule, list(worlds.EXCEPTIONS)[1:])])

    def write_reply(prompt):
        number = re.search(rf"\[(\d+)\] {wrong_rule}", prompt)
        return f"REPLACE {number[1]}: {worlds.format_exception_rule('urgent')}" if number else "Choose with care."

    compiled, accuracy, _ = compile_triage(write_reply, candidates=[seed])
    assert accuracy == 1
    assert wrong_rule not in compiled.signature.instructions


def test_rules_that_fix_nothing_are_pruned():
    def write_reply(prompt):
        return worlds.write_triage_rule(prompt) + "\nBe thorough with every ticket." * is_error_prompt(prompt)

    compiled, accuracy, _ = compile_triage(write_reply, calls=800)
    assert accuracy == 1
    assert sorted(get_rule_texts(compiled)) == sorted(map(worlds.format_exception_rule, worlds.EXCEPTIONS))


@pytest.mark.parametrize(("is_equivalent", "rule_count"), [(True, 1), (False, 8)])
def test_generalized_rule_replaces_the_rules_from_errors_unless_it_scores_worse(is_equivalent, rule_count):
    general_rule = "Special words decide the queue."
    expansion = " ".join(map(worlds.format_exception_rule, worlds.EXCEPTIONS)) if is_equivalent else ""
    compiled, accuracy, _ = compile_triage(
        lambda prompt: general_rule if "more general" in prompt else worlds.write_triage_rule(prompt),
        lambda prompt: worlds.triage_ticket(prompt.replace(general_rule, expansion)),
        calls=800,
    )
    assert (accuracy, len(get_rule_texts(compiled))) == (1, rule_count)


def test_rewrite_keeps_the_lines_of_the_instruction_that_no_edit_changes():
    compiled, accuracy, _ = compile_triage(rewrite=True)
    assert accuracy == 1
    assert compiled.signature.instructions.count(worlds.Triage.instructions) == 1


def test_vetoed_rule_is_never_sent_to_the_task_lm():
    task_prompts = []

    def triage(prompt):
        task_prompts.append(prompt)
        return worlds.triage_ticket(prompt)

    _, accuracy, _ = compile_triage(script=triage, calls=500, review=lambda name, text: "says gift" not in text)
    assert accuracy == 0.95
    assert not any("says gift" in prompt for prompt in task_prompts)


def test_without_guidance_the_writer_sees_no_failure():
    assert not any(map(is_error_prompt, compile_triage(config=AdaInConfig(guidance=False))[2]))


def test_validation_error_reaches_the_writer_with_the_reply():
    optimizer = fakes.make_adain_with_writer(worlds.write_triage_rule, budget=Budget(calls=500))

    def triage(prompt):
        return fakes.format_xml(answer="escalations") if "urgent" in prompt else worlds.triage_ticket(prompt)

    with dspy.context(lm=fakes.make_lm(triage)):
        optimizer.compile(dspy.Predict(worlds.Triage), trainset=worlds.make_tickets())
    prompts = filter(is_error_prompt, optimizer.prompt_model.engine.prompts)
    assert any("Input should be 'refund'" in prompt and "escalations" in prompt for prompt in prompts)


def test_writer_is_asked_for_the_language_of_the_instruction_and_is_given_no_opening_words():
    student = dspy.Predict(worlds.Triage.with_instructions("Wähle die Warteschlange für das Ticket."))
    prompts = compile_triage(student=student, calls=150)[2]
    assert all("language of the existing instruction" in each and "starting with" not in each for each in prompts)


def reply_as_agent(prompt):
    if "lookup started" in prompt:
        call = {"name": "submit", "args": {"answer": worlds.read_price(prompt)}}
    else:
        call = {"name": "look_up_price", "args": {"item": fakes.parse_field(prompt, "text")}}
    return fakes.format_xml(next_thought="lookup started", tool_calls=json.dumps({"tool_calls": [call]}))


@pytest.mark.parametrize("program_type", ["retrieval", "agent"])
def test_fault_that_shows_only_in_the_trace_is_corrected_within_300_calls(program_type):
    student, script = worlds.PriceLookup(), lambda prompt: fakes.format_xml(answer=worlds.read_price(prompt))
    if program_type == "agent":
        signature = dspy.Signature("text -> answer", "Give the price of the item.")
        student, script = dspy.ReAct(signature, tools=[worlds.look_up_price], max_iters=3), reply_as_agent
    optimizer = fakes.make_adain_with_writer(worlds.write_price_rule, budget=Budget(calls=300))
    with dspy.context(lm=fakes.make_lm(script), adapter=dspy.XMLAdapter(use_native_function_calling=False)):
        compiled = optimizer.compile(student, trainset=worlds.make_price_examples())
        assert worlds.compute_accuracy(compiled, worlds.make_price_examples(40, seed=1)) == 1
    assert not any(isinstance(predictor, InstructionRouter) for predictor in compiled.predictors())


def test_tool_results_reach_the_writer_although_the_agent_never_succeeds():
    optimizer = fakes.make_adain_with_writer(worlds.write_price_rule, budget=Budget(calls=300))
    with dspy.context(lm=fakes.make_lm(reply_as_agent), adapter=dspy.XMLAdapter(use_native_function_calling=False)):
        optimizer.compile(
            dspy.ReAct("text -> answer", tools=[worlds.look_up_price]), trainset=fakes.make_word_examples()
        )
    assert any("Step tool look_up_price returned: price" in prompt for prompt in optimizer.prompt_model.engine.prompts)


def test_early_step_of_a_pipeline_sees_the_final_label_and_the_later_steps():
    class Pipeline(dspy.Module):
        def __init__(self):
            self.read = dspy.Predict(dspy.Signature("entry -> amount", "Read the price."))
            self.finish = dspy.Predict("amount -> answer")

        def forward(self, text):
            return self.finish(amount=self.read(entry=worlds.look_up_price(text)).amount)

    def respond(prompt):
        if "<entry>" in prompt:
            return fakes.format_xml(amount=worlds.read_price(prompt))
        return fakes.format_xml(answer=fakes.parse_field(prompt, "amount"))

    optimizer = fakes.make_adain_with_writer(worlds.write_price_rule, budget=Budget(calls=300), predictors=["read"])
    with dspy.context(lm=fakes.make_lm(respond)):
        compiled = optimizer.compile(Pipeline(), trainset=worlds.make_price_examples())
    assert worlds.PRICE_RULE in compiled.read.signature.instructions
    failure = worlds.parse_failures(optimizer.prompt_model.engine.prompts[0])[0]
    assert "Step finish returned" in failure
    assert "Expected output" in failure


def test_writer_and_report_omit_a_column_that_is_no_output():
    rows = ({**example, "customer": f"account-{index}"} for index, example in enumerate(worlds.make_tickets()))
    optimizer = fakes.make_adain_with_writer(
        worlds.write_triage_rule,
        metric=lambda example, prediction: example.answer == prediction.answer,
        trainset=rows,
        budget=Budget(calls=100),
    )
    with dspy.context(lm=fakes.make_lm(worlds.triage_ticket)):
        report = optimizer.compile(dspy.Predict(worlds.Triage)).l2i_report
    prompts = optimizer.prompt_model.engine.prompts
    assert any(map(is_error_prompt, prompts))
    assert not any("account-" in prompt for prompt in prompts)
    assert "account-" not in json.dumps(report.to_dict())
