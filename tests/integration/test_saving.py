"""Saving and loading compiled programs."""

import json
import random
import subprocess
import sys
from pathlib import Path

import dspy
import numpy as np
import pytest

from dspy_l2i import AdaInConfig, InstructionRouter, LocalLM, load, to_plain
from dspy_l2i.errors import LoadError
from dspy_l2i.program.instructions import LEARNED_HEADING
from tests.support import fakes
from tests.support.programs import Pipeline, WrapperProgram, make_request_examples, solve_pipeline_step
from tests.support.routers import REVERSE_INSTRUCTION, make_two_route_router
from tests.support.server import MockServer

MARKED_INSTRUCTION = f"{LEARNED_HEADING}\n{REVERSE_INSTRUCTION}"
ROOT = Path(__file__).parents[2]
UNSEEN_INPUTS = [example.text for example in fakes.make_mixed_examples(10, seed=1)]
UNUSED_API_BASE = "http://127.0.0.1:9/v1"  # never called


@pytest.fixture(autouse=True)
def lm():
    with dspy.context(lm=(lm := fakes.make_lm(solve_pipeline_step))):
        yield lm


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.json"


def run_in_subprocess(code, *args):
    process = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def collect_prompts(program, lm, name="text", texts=UNSEEN_INPUTS):
    lm.engine.prompts.clear()
    for text in texts:
        program(**{name: text})
    return list(lm.engine.prompts)


def test_json_and_pickle_send_the_same_prompts_in_a_new_process(lm, path, tmp_path):
    compiled = fakes.make_adain(config=AdaInConfig(demos=2)).compile(
        WrapperProgram(WrapperProgram()), trainset=fakes.make_mixed_examples()
    )
    compiled.save(path)
    compiled.save(tmp_path / "whole", save_program=True)
    code = """
import json, sys, dspy, dspy_l2i
from dspy_l2i.program.instructions import LEARNED_HEADING
from tests.support import fakes
from tests.support.programs import WrapperProgram
from_json = dspy_l2i.load(WrapperProgram(WrapperProgram()), sys.argv[1], embedder=fakes.embed_texts)
dspy.configure(lm=(lm := fakes.make_lm(fakes.solve_task)))
for program in from_json, dspy.load(sys.argv[2], allow_pickle=True):
    [program(text=text) for text in sys.argv[3:]]
print(json.dumps(lm.engine.prompts))
"""
    expected = collect_prompts(compiled, lm)
    assert run_in_subprocess(code, path, tmp_path / "whole", *UNSEEN_INPUTS) == expected * 2
    assert ["double" in prompt for prompt in expected] == [text.isdigit() for text in UNSEEN_INPUTS]


def test_aio_result_and_plain_export_load_with_dspy_alone(tiny_model, lm, path, tmp_path):
    student = dspy.Predict("text -> answer")
    with dspy.context(lm=lm):
        compiled = fakes.make_aio(tiny_model).compile(student, trainset=fakes.make_word_examples(30))
    compiled.save(path)
    router_with_credentials = make_two_route_router()
    router_with_credentials.lm = dspy.LM(
        "openai/m", api_base=UNUSED_API_BASE, extra_headers={"x-key": "hush-hush-hush"}
    )
    for name, program in {"aio": compiled, "plain": to_plain(router_with_credentials)}.items():
        program.save(tmp_path / name, save_program=True)
    code = """
import json, sys, dspy
sys.modules["dspy_l2i"] = sys.modules["tests"] = None
(from_json := dspy.Predict("text -> answer")).load(sys.argv[1])
programs = [from_json, *(dspy.load(directory, allow_pickle=True) for directory in sys.argv[2:])]
print(json.dumps([program.signature.instructions for program in programs]))
"""
    tuned = compiled.signature.instructions
    assert "reverse" in tuned
    assert run_in_subprocess(code, path, tmp_path / "aio", tmp_path / "plain") == [tuned, tuned, MARKED_INSTRUCTION]


def test_reloaded_pipeline_sends_identical_prompts(make_optimizer, lm, path):
    compiled = make_optimizer().compile(Pipeline(), trainset=make_request_examples(fakes.make_mixed_examples()))
    compiled.save(path)
    student = Pipeline()
    restored = load(student, path, embedder=fakes.embed_texts)
    assert (
        collect_prompts(restored, lm, "request")
        == collect_prompts(compiled, lm, "request")
        != collect_prompts(student, lm, "request")
    )


@pytest.mark.parametrize("settings", [{}, {"mode": "voted", "top_k": 3, "early_stop": False}])
def test_reloaded_router_has_identical_choices_and_state(path, tmp_path, settings):
    router = make_two_route_router(**settings)
    router.routes.table.scores[1, 5:25] = np.nan
    router.save(path)
    restored = load(fakes.make_program(), path, embedder=fakes.embed_texts)
    assert [restored.explain(text=text) for text in UNSEEN_INPUTS] == [
        router.explain(text=text) for text in UNSEEN_INPUTS
    ]
    restored.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("wrap_predictor", [lambda predictor: predictor, WrapperProgram])
def test_dspy_load_of_a_router_into_a_plain_program_raises_and_names_our_load(path, wrap_predictor, trusted):
    wrap_predictor(make_two_route_router()).save(path)
    with pytest.raises((ValueError, ImportError), match=r"dspy_l2i\.load"):
        wrap_predictor(fakes.make_program()).load(path, allow_unsafe_lm_state=trusted)


def test_dspy_load_into_a_routed_program_restores_only_a_router(path):
    WrapperProgram(make_two_route_router()).save(path)
    target = WrapperProgram(make_two_route_router(mode="single"))
    target.load(path)
    assert target(text="21").answer == "42"
    WrapperProgram().save(path)
    with pytest.raises(LoadError, match=r"dspy_l2i\.load"):
        target.load(path)
    assert type(load(target, path).inner) is dspy.Predict


def test_to_plain_keeps_the_best_instruction_even_in_a_frozen_module(path):
    routed = WrapperProgram(
        WrapperProgram(
            make_two_route_router(dspy.Predict(dspy.Signature("text -> answer", "Be brief."), temperature=0.3))
        )
    )
    to_plain(routed).save(path)
    (target := WrapperProgram(WrapperProgram())).load(path)
    assert target.inner.inner.signature.instructions == f"Be brief.\n\n{MARKED_INSTRUCTION}"
    routed.inner._compiled = True
    plain = to_plain(routed).inner.inner
    assert (type(plain), plain.config) == (dspy.Predict, {"temperature": 0.3})
    assert isinstance(routed.inner.inner, InstructionRouter)


def test_saved_program_without_demos_contains_no_training_text(make_optimizer, path, tmp_path):
    examples = fakes.make_mixed_examples()
    compiled = make_optimizer().compile(WrapperProgram(), trainset=examples)
    assert compiled.l2i_report.improved
    compiled(text=examples[0].text)
    compiled.save(path)
    compiled.save(tmp_path / "whole", save_program=True)
    saved = path.read_bytes() + (tmp_path / "whole" / "program.pkl").read_bytes()
    assert not [
        example for example in examples[:30] if example.text.encode() in saved or example.answer.encode() in saved
    ]


def test_saved_program_contains_no_api_key_or_header(make_optimizer, path):
    student = Pipeline()
    with MockServer(solve_pipeline_step) as server:
        lm = server.make_lm(
            "litellm", api_key="sk-hush-1234567", extra_headers={"Authorization": "Bearer hush-7654321"}
        )
        student.set_lm(lm)
        compiled = make_optimizer().compile(student, trainset=make_request_examples(fakes.make_word_examples(14)))
    assert compiled.l2i_report.improved
    compiled.save(path)
    for program in (compiled, compiled.deepcopy(), to_plain(compiled), load(student, path, embedder=fakes.embed_texts)):
        program.save(path)
        assert lm.model in path.read_text()
        assert "hush" not in path.read_text()
        assert program.solve.lm.kwargs["extra_headers"] == lm.kwargs["extra_headers"]


def test_lm_with_a_custom_api_base_is_never_restored_without_it(path):
    router = make_two_route_router()
    router.lm = dspy.LM("openai/m", api_base=UNUSED_API_BASE, temperature=0.2)
    router.save(path)
    with pytest.raises(LoadError, match="with a custom api_base"):
        load(fakes.make_program(), path, embedder=fakes.embed_texts)
    trusted = load(fakes.make_program(), path, embedder=fakes.embed_texts, allow_unsafe_lm_state=True)
    assert (trusted.lm.kwargs["api_base"], trusted.lm.kwargs["temperature"]) == (UNUSED_API_BASE, 0.2)
    (student := fakes.make_program()).set_lm(student_lm := dspy.LM("openai/other", api_base=UNUSED_API_BASE))
    assert load(student, path, embedder=fakes.embed_texts).lm is student_lm


def test_attached_local_lm_is_restored_only_from_a_trusted_file(tiny_model, path):
    router = make_two_route_router()
    router.lm = LocalLM(tiny_model, max_tokens=5)
    router.save(path)
    with pytest.raises(LoadError, match="allow_unsafe_lm_state"):
        load(fakes.make_program(), path, embedder=fakes.embed_texts)
    restored = load(fakes.make_program(), path, embedder=fakes.embed_texts, allow_unsafe_lm_state=True).lm
    assert (restored.model, restored.kwargs) == (router.lm.model, router.lm.kwargs)


@pytest.mark.parametrize(
    ("embedder", "message"),
    [
        (None, "your own embedder"),
        (lambda texts: fakes.embed_texts(texts)[:, ::-1], "other vectors"),
        (lambda texts: fakes.embed_texts(texts)[:, 1:], "other vectors"),
    ],
)
def test_load_with_a_missing_or_changed_embedder_raises(path, embedder, message):
    make_two_route_router().save(path)
    with pytest.raises(LoadError, match=message):
        load(fakes.make_program(), path, embedder=embedder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 5}, "format 5, and this release reads 1 to 4"),
        ({"vectors": "AAAA"}, "damaged"),
        ({"scores": None}, "damaged"),
        ({"mode": "other"}, "damaged"),
        ({"shots": 2}, "damaged"),
        ({"top_k": None}, "damaged.*top_k"),
        ({"top_k": 0}, "damaged.*top_k"),
        ({"lm": "x"}, "Can't restore 'self'"),
    ],
)
def test_load_of_a_newer_or_corrupt_router_raises(path, change, message):
    state = make_two_route_router().dump_state()
    state["l2i_router"] |= change
    path.write_text(json.dumps(state))
    with pytest.raises(LoadError, match=message):
        load(fakes.make_program(), path, embedder=fakes.embed_texts)


@pytest.mark.parametrize("content", ["", '{"inner": {"signa', "[]", "{}", '{"inner": {"signature": 3}}'])
def test_load_of_a_malformed_file_raises_with_its_name(path, content):
    path.write_text(content)
    with pytest.raises(LoadError, match=path.name):
        load(WrapperProgram(), path)


def test_load_of_a_different_program_or_a_directory_raises(path, tmp_path):
    WrapperProgram(make_two_route_router()).save(path)
    for other in (Pipeline(), fakes.make_program()):
        with pytest.raises(LoadError, match="another program"):
            load(other, path)
    with pytest.raises(LoadError, match="other fields"):
        load(WrapperProgram(dspy.Predict("text, hint -> answer")), path)
    with pytest.raises(LoadError, match=r"dspy\.load"):
        load(WrapperProgram(), tmp_path)


def test_file_with_a_byte_order_mark_and_crlf_loads(path):
    WrapperProgram(make_two_route_router()).save(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(WrapperProgram(), str(path), embedder=fakes.embed_texts)(text="21").answer == "42"


@pytest.mark.parametrize("rewrite", [False, True])
def test_indented_instruction_is_unchanged_after_a_reload(tmp_path, rewrite):
    program = dspy.Predict(dspy.Signature("text -> answer", "\nFollow these rules:\n  - be brief\n  - be right"))
    examples = random.Random(0).sample(fakes.make_word_examples() + fakes.make_number_examples(), 120)
    compiled = fakes.make_adain(rewrite=rewrite, config=AdaInConfig(mode="routed")).compile(program, trainset=examples)
    compiled.save(tmp_path / "x.json")
    assert load(program, tmp_path / "x.json", embedder=fakes.embed_texts).instructions == compiled.instructions
