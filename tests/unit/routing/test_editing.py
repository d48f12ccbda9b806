"""Hand edits of rules, on a router and in a saved file."""

import copy
import difflib
import json

import dspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i import load, to_plain
from dspy_l2i.errors import LoadError, SetupError
from dspy_l2i.program.saving import install_safe_saving
from tests.support import fakes
from tests.support.programs import WrapperProgram
from tests.support.routers import make_router, make_two_route_router

RULES = ["Just reverse it.", "Keep the case.", "Réponds en un mot."]
WRITTEN = dspy.Signature("text -> answer", "Answer briefly.\nBe polite.")
texts = st.text('ab \t\r\n"\\{é\u2028', max_size=30)


def make_rule_router(rules=RULES, signature=WRITTEN, example_count=4, embedder=fakes.embed_texts):
    examples = [f"word {index}" for index in range(example_count)]
    scores = np.ones((1, example_count))
    return make_router(["\n".join(rules)], examples, scores, dspy.Predict(signature), embedder, mode="single")


def make_rule_predictor(rules=RULES):
    return to_plain(make_rule_router(rules))


def record_prompt(program):
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_task))):
        program(text="21")
    return lm.engine.prompts[0]


def load_program(path, program=None):
    return load(program or dspy.Predict(WRITTEN), path, embedder=fakes.embed_texts)


def edit_signature(path, **changes):
    state = json.loads(path.read_text())
    state["signature"] |= changes
    path.write_text(json.dumps(state))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.json"


@pytest.mark.parametrize("signature", [WRITTEN, "text -> answer"])
def test_edit_of_an_item_reaches_the_prompt_and_the_file_but_no_copy(signature, path):
    router = make_rule_router(signature=signature)
    earlier_copy = router.deepcopy()
    router.instructions[0] += "\nNever guess."
    router.save(path)
    assert "Never guess." in record_prompt(router)
    assert record_prompt(router).count(RULES[0]) == 1
    assert record_prompt(load_program(path)) == record_prompt(router)
    assert "Never guess." not in record_prompt(earlier_copy)


def test_assigned_list_replaces_each_route():
    router = make_two_route_router()
    router.instructions = [text.replace("Just", "Please") for text in router.instructions]
    assert router.explain(text="21").instructions == ["Please double it."]


def test_edit_through_an_earlier_list_keeps_later_edits():
    router = make_two_route_router()
    earlier = router.instructions
    router.instructions[1] = "Second."
    earlier[0] = "First."
    assert earlier == router.instructions == ["First.", "Second."]


@given(text=texts, signature=st.sampled_from([WRITTEN, dspy.ReAct("text -> answer", tools=[]).react.signature]))
def test_any_appended_text_takes_effect_or_raises(text, signature):
    router = make_rule_router(signature=signature)
    before = router.instructions[0]
    try:
        router.instructions[0] += text
    except SetupError:
        assert router.instructions == [before]
    else:
        assert router.instructions == [before + text]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda router: router.instructions.append("x"), "cannot be added"),
        (lambda router: router.instructions.pop(), "cannot be added"),
        (lambda router: router.instructions.__delitem__(0), "cannot be added"),
        (lambda router: router.instructions.__iadd__(["x"]), "cannot be added"),
        (lambda router: router.instructions.__setitem__(0, "Answer at length."), "router.signature"),
        (lambda router: router.instructions.__setitem__(0, None), "must be a str"),
        (lambda router: setattr(router, "instructions", "x"), "list of 1 texts"),
        (lambda router: setattr(router, "instructions", []), "list of 1 texts"),
    ],
)
def test_edit_that_cannot_take_effect_raises(edit, message):
    router = make_rule_router()
    with pytest.raises(SetupError, match=message):
        edit(router)
    assert router.instructions == make_rule_router().instructions


@pytest.mark.parametrize("copy_list", [list, copy.copy, copy.deepcopy])
def test_copy_of_the_instructions_is_a_plain_list(copy_list):
    assert type(copy_list(make_rule_router().instructions)) is list


def test_changed_rule_of_a_router_is_one_line_of_the_diff(tmp_path):
    make_rule_router().save(before := tmp_path / "before.json")
    make_rule_router([RULES[0], "Ignore the case.", RULES[2]]).save(after := tmp_path / "after.json")
    diff = difflib.unified_diff(*(each.read_text().splitlines() for each in (before, after)), n=0)
    assert [" ".join(line.split()) for line in list(diff)[3:]] == ['- "Keep the case.",', '+ "Ignore the case.",']


def test_large_router_has_no_long_line(path):
    def embed_widely(texts):
        return np.random.default_rng(0).normal(size=(len(texts), 1024))

    make_rule_router(example_count=500, embedder=embed_widely).save(path)
    assert max(map(len, path.read_text().splitlines())) < 1250


@pytest.mark.parametrize("make_program", [make_rule_router, make_rule_predictor])
@pytest.mark.parametrize("is_nested", [False, True])
def test_each_rule_has_a_line_whose_edit_takes_effect(make_program, is_nested, path):
    wrap = WrapperProgram if is_nested else lambda predictor: predictor
    install_safe_saving(wrap(make_program())).save(path)
    lines = path.read_text(encoding="utf-8").splitlines()
    stripped_lines = [line.strip(' ",') for line in lines]
    assert set(RULES) <= set(stripped_lines)
    lines[stripped_lines.index(RULES[1])] = '"Ignore the case.", "Never guess.",'
    path.write_text("\n".join(lines), encoding="utf-8")
    expected = wrap(make_program([RULES[0], "Ignore the case.", "Never guess.", RULES[2]]))
    assert record_prompt(load_program(path, wrap(dspy.Predict(WRITTEN)))) == record_prompt(expected)


def test_edit_of_the_lines_warns_that_dspy_ignores_it(path, caplog):
    make_rule_predictor().save(path)
    edit_signature(path, instruction_lines=["Edited."])
    assert load_program(path).signature.instructions == "Edited."
    assert "DSPy's own load ignores" in caplog.text


def test_edit_of_the_string_takes_effect_with_either_loader(path):
    make_rule_predictor().save(path)
    edit_signature(path, instructions="Edited.")
    (plain := dspy.Predict(WRITTEN)).load(path)
    assert load_program(path).signature.instructions == plain.signature.instructions == "Edited."


@pytest.mark.parametrize(
    "changes", [{"instructions": "One.", "instruction_lines": ["Another."]}, {"instruction_lines": [None]}]
)
def test_conflicting_or_damaged_lines_raise(changes, path):
    make_rule_predictor().save(path)
    edit_signature(path, **changes)
    with pytest.raises(LoadError, match="instruction_lines"):
        load_program(path)


@given(rules=st.lists(texts, max_size=4))
def test_any_rules_survive_a_save(rules, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "rules.json"
    (router := make_rule_router(rules)).save(path)
    assert load_program(path).instructions == router.instructions
    (plain := to_plain(router)).save(path)
    assert record_prompt(load_program(path)) == record_prompt(plain)


@pytest.mark.parametrize("target", ["program.pkl", "program"])
def test_lines_of_a_pickled_router_are_never_masked(target, tmp_path, monkeypatch):
    router = make_rule_router()
    monkeypatch.setattr("dspy_l2i.program.pickling.find_secrets", lambda *_, **__: {b"reverse"})
    path = tmp_path / target
    router.save(path, save_program=not path.suffix)
    restored = make_rule_router(["Other."]) if path.suffix else dspy.load(path, allow_pickle=True)
    if path.suffix:
        restored.load(path, allow_pickle=True)
    assert restored.instructions == router.instructions
