"""A save is atomic, holds no credential, and succeeds for any program that `check_saveable` accepts."""

import copy
import decimal
import json
import os
import resource
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import cloudpickle
import dspy
import numpy as np
import pydantic
import pytest

from dspy_l2i import AdaInOptimizer, Budget, InstructionEngineer, Report, load, to_plain
from dspy_l2i.errors import SetupError
from dspy_l2i.program.saving import check_saveable
from tests.compatibility import scenarios

FIXTURES = Path(scenarios.__file__).parent / "format_1"
API_BASE = "http://127.0.0.1:9/v1"  # never called
API_KEY = "sk-sensitive-0123456789"
TARGETS = ("program.json", "program.pkl", "program")


class Container(dspy.Module):
    def __init__(self, **attributes):
        self.solve = scenarios.make_program()
        vars(self).update(attributes)

    def forward(self, text):
        return self.solve(text=text)


class Client:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def make_keyed_lm():
    lm = dspy.LM(
        "openai/model",
        api_base=API_BASE,
        api_key=API_KEY,
        extra_headers={"x-gateway": "sensitive-1"},
        aws_access_key_id="sensitive-2",
        azure_ad_token_provider=lambda: "sensitive-3",
        model_list=[{"litellm_params": {"api_key": "sensitive-4", "extra_headers": {"x-gateway": "sensitive-5"}}}],
    )
    lm.history.append({"prompt": "sensitive training input"})
    return lm


def load_router():
    return load(scenarios.make_program(), FIXTURES / "routed.json", embedder=scenarios.embed_texts)


def save_program(program, path):
    program.save(path, save_program=not path.suffix)


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def read_content(directory):
    return b"".join(content for content in read_tree(directory).values() if content)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("copy_function", [lambda program: program, copy.copy, copy.deepcopy, lambda p: p.reset_copy()])
def test_no_credential_or_history_is_saved(target, copy_function, tmp_path):
    lm, frozen, key = make_keyed_lm(), Container(), API_KEY
    frozen.set_lm(lm)
    frozen._compiled = True
    program = Container(
        frozen=frozen,
        router=load_router(),
        configured=dspy.Predict("text -> answer", api_key="sensitive-6", lm=lm),
        client=Client(lm=make_keyed_lm(), api_key="sensitive-7", url="postgresql://user:sensitive-8@127.0.0.1/db"),
        embedder=dspy.Embedder("openai/model", api_base=API_BASE, api_key="sensitive-9"),
        settings={"search_api_key": "sensitive-a1B2c3D4e5F6"},
        get_values=lambda: (lm, key),
    )
    compiled = copy_function(to_plain(program))
    compiled.router = load_router()
    compiled.set_lm(lm)
    save_program(compiled, tmp_path / target)
    assert b"sensitive" not in read_content(tmp_path)
    assert b"openai/model" in read_content(tmp_path)
    assert compiled.solve.lm is lm
    assert (lm.kwargs["api_key"], len(lm.history), compiled.client.api_key) == (API_KEY, 1, "sensitive-7")
    if target == "program":
        restored = dspy.load(tmp_path / target, allow_pickle=True)
        assert restored.frozen.solve.lm.history == []
        assert restored.solve.lm.kwargs["api_base"] == API_BASE


def test_demo_fields_with_credential_names_are_kept(tmp_path):
    program = Container(tokenizer=Client(eos_token="<|end_of_text|>"))
    program.solve.demos = [dspy.Example(password="correct-horse-battery", key="C major")]
    save_program(to_plain(program), tmp_path / "program")
    restored = dspy.load(tmp_path / "program", allow_pickle=True)
    assert (restored.solve.demos, restored.tokenizer.eos_token) == (program.solve.demos, "<|end_of_text|>")

    (program := Container()).set_lm(dspy.LM("openai/model", api_base=API_BASE, api_key=API_KEY))
    assert cloudpickle.loads(cloudpickle.dumps(to_plain(program))).solve.lm.kwargs["api_key"] == API_KEY


def reload_program(program, path):
    save_program(to_plain(program), path)
    return dspy.load(path, allow_pickle=True)


def test_ordinary_data_with_credential_names_is_kept(tmp_path):
    attributes = {
        "labels": {"reset_password": "account_security", "api_key": "developer_support_tier2"},
        "default": "account_security",
        "reset_password": "Tell the user to reset it",
        "secret_key": "answer_field_name",
        "cache_key": "9f86d081884c7d659a2feaa0c55ad015",
        "headers": ["customerAccountNumber", "Q3 2024"],
        "url": "https://example.invalid/?key=colour&token=next_page",
        "hint": "Write URLs as ftp://user:password@host, or say not-required.",
    }
    program = Container(**attributes)
    program.set_lm(dspy.LM("openai/model", api_base=API_BASE, api_key="not-required"))
    program.solve.signature = program.solve.signature.with_instructions("Route to account_security when unsure.")
    restored = reload_program(program, tmp_path / "program")
    assert {name: getattr(restored, name) for name in attributes} == attributes
    assert restored.solve.signature.instructions == program.solve.signature.instructions


@pytest.mark.parametrize("target", ["program.pkl", "program"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_signatures_and_demos_are_never_masked(target, is_nested, tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_API_KEY", API_KEY)
    predictor = dspy.Predict(dspy.Signature("text -> answer", f"Reject {API_KEY}."))
    predictor.demos = [{"text": Client(api_key=API_KEY), "answer": f"https://example.invalid/?token={API_KEY}"}]
    program = to_plain(Container(solve=predictor) if is_nested else predictor)
    save_program(program, path := tmp_path / target)
    if path.suffix:
        program.load(path, allow_pickle=True)
    (restored,) = (program if path.suffix else dspy.load(path, allow_pickle=True)).predictors()
    assert restored.signature.instructions == predictor.signature.instructions
    assert (restored.demos[0]["text"].api_key, restored.demos[0]["answer"]) == (API_KEY, predictor.demos[0]["answer"])


def test_router_instructions_are_never_masked(tmp_path, monkeypatch):
    router = load_router()
    monkeypatch.setattr("dspy_l2i.program.pickling.find_secrets", lambda *_, **__: {b"double", b"reverse"})
    save_program(router, tmp_path / "program")
    assert dspy.load(tmp_path / "program", allow_pickle=True).routes.instructions == router.routes.instructions


@pytest.mark.parametrize(
    "attributes",
    [
        *({name: API_KEY} for name in ("openai_key", "token", "key")),
        {"keys": [API_KEY]},
        {"headers": {"X-Gateway": f"Bearer {API_KEY}"}},
        {"config": {"password": API_KEY}},
        {"urls": [f"https://example.invalid/?{name}={API_KEY}" for name in ("token", "api_key", "a=1&access_token")]},
        {"database": Client(password="sensitive")},
        {"host": "127.0.0.1", "password": "sensitive"},
    ],
)
def test_credential_attribute_is_not_saved(attributes, tmp_path):
    reload_program(Container(**attributes), tmp_path / "program")
    assert b"sensitive" not in read_content(tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_credential_in_api_base_is_not_saved(target, tmp_path):
    (program := Container()).set_lm(dspy.LM("openai/model", api_base=f"{API_BASE}?api-key=sensitive&api-version=1"))
    save_program(to_plain(program), tmp_path / target)
    assert b"sensitive" not in read_content(tmp_path)
    assert b"api-version=1" in read_content(tmp_path)


@pytest.mark.parametrize("create_lock", [threading.Lock, threading.RLock])
def test_lock_is_saved_released(create_lock, tmp_path):
    with (lock := create_lock()):
        restored = reload_program(Container(lock=lock), tmp_path / "program")
    assert restored.lock.acquire(blocking=False)


def test_error_names_the_unpicklable_attribute(tmp_path):
    with closing(sqlite3.connect(":memory:")) as connection:
        program = to_plain(Container(inner=Container(database=connection)))
        with pytest.raises(RuntimeError, match=r"'inner\.database'.*Save as JSON"):
            save_program(program, tmp_path / "program")


def test_plain_program_loads_without_this_package(tmp_path):
    compiled = to_plain(load_router())
    compiled.l2i_report = Report.load_json(FIXTURES / "report_adain.json")
    compiled.lm = make_keyed_lm()
    for target in TARGETS:
        save_program(compiled, tmp_path / target)
    compiled.lm = None
    (parent := dspy.ChainOfThought("text -> answer")).predict = compiled
    save_program(parent, tmp_path / "parent")
    assert type(compiled) is dspy.Predict
    assert b"dspy_l2i" not in read_content(tmp_path)
    code = """
import sys, dspy
sys.modules["dspy_l2i"] = None
programs = [dspy.load("program", allow_pickle=True), dspy.load("parent", allow_pickle=True).predict]
for path in ("program.json", "program.pkl"):
    programs.append(dspy.Predict("text -> answer"))
    programs[-1].load(path, allow_pickle=True)
assert all("double" in program.signature.instructions for program in programs)
programs[0].deepcopy().save("again.json")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("has_lock", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_edited_copy_saves_its_own_state_atomically(has_lock, is_nested, tmp_path):
    original = to_plain(Container(lock=threading.Lock() if has_lock else None))
    edited = Container(inner=original).deepcopy().inner if is_nested else original.deepcopy().deepcopy()
    edited.solve.signature = edited.solve.signature.with_instructions("Edited.")
    for program, is_edited in ((original, False), (edited, True)):
        program.save(tmp_path / "program.json")
        assert (b"Edited." in read_content(tmp_path)) == is_edited
    with limit_file_size(10), pytest.raises(RuntimeError):
        edited.save(tmp_path / "program.json")
    assert b"Edited." in read_content(tmp_path)


def create_save_function(target):
    if target in TARGETS:
        return lambda path, program=load_router(): save_program(program, path)  # noqa: B008
    if target.startswith("report"):
        report = Report.load_json(FIXTURES / "report_adain.json")
        return report.save_html if target.endswith("html") else report.save_json
    return scenarios.load_engineer(FIXTURES, target, str(FIXTURES / scenarios.BASE_MODEL)).save


ALL_TARGETS = (*TARGETS, "report.json", "report.html", *scenarios.TUNINGS)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_failed_save_changes_nothing(target, tmp_path):
    save, path = create_save_function(target), tmp_path / target
    for _ in range(2):  # without and with an earlier save
        expected = read_tree(tmp_path)
        with limit_file_size(100), pytest.raises(Exception, match="too large"):
            save(path)
        assert read_tree(tmp_path) == expected
        save(path)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_save_keeps_permissions_symlinks_and_unrelated_files(target, tmp_path):
    save, real_path, link = create_save_function(target), tmp_path / f"real_{target}", tmp_path / target
    (reference := tmp_path / "reference").touch()
    save(real_path)
    files = list(real_path.iterdir()) if real_path.is_dir() else [real_path]
    assert {file.stat().st_mode for file in files} == {reference.stat().st_mode}
    link.symlink_to(real_path)
    (unrelated := (real_path if real_path.is_dir() else tmp_path) / "README.md").write_text("Unrelated.")
    for file in files:
        file.write_text("")
        file.chmod(0o640)
    expected_paths = read_tree(tmp_path).keys()
    save(link)
    assert link.is_symlink()
    assert (read_tree(tmp_path).keys(), unrelated.read_text()) == (expected_paths, "Unrelated.")
    assert all(file.stat().st_size and stat.S_IMODE(file.stat().st_mode) == 0o640 for file in files)


def test_interrupt_between_renames_restores_the_directory(tmp_path, monkeypatch):
    save_program(to_plain(Container()), tmp_path / "program")
    (tmp_path / "program" / "metadata.json").write_text("{}")
    expected, replace = read_tree(tmp_path), os.replace

    def replace_until_pickle(source, target):
        if Path(source).name == "new" and Path(target).name == "program.pkl":
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_until_pickle)
    with pytest.raises(KeyboardInterrupt):
        save_program(load_router(), tmp_path / "program")
    assert read_tree(tmp_path) == expected


def test_full_engineer_replaces_an_earlier_adapter(tmp_path):
    for tuning in ("lora", "full"):
        (engineer := scenarios.load_engineer(FIXTURES, tuning, str(FIXTURES / scenarios.BASE_MODEL))).save(tmp_path)
    loaded = InstructionEngineer.load(tmp_path, device="cpu", dtype="float32")
    assert loaded.weights.keys() == engineer.weights.keys()
    assert all(weight.equal(engineer.weights[name]) for name, weight in loaded.weights.items())


def test_user_defined_save_is_respected(tmp_path):
    class IndexedProgram(Container):
        def save(self, path):
            super().save(path)
            Path(path + ".index").write_text("index")

    to_plain(IndexedProgram()).save(str(tmp_path / "program.json"))
    assert {path.name for path in tmp_path.iterdir()} == {"program.json", "program.json.index"}
    assert to_plain(Container(save="attribute")).deepcopy().save == "attribute"


class Measurement(pydantic.BaseModel, arbitrary_types_allowed=True):
    values: np.ndarray


@pytest.mark.parametrize(
    "value",
    [{1}, b"bytes", decimal.Decimal("1.5"), np.arange(3), np.int64(3), Measurement(values=np.ones(2)), Path("a")],
)
def test_demo_without_a_json_form_is_saved_as_the_prompt_shows_it(value, tmp_path):
    program = scenarios.make_program()
    program.demos = [dspy.Example(text=value, answer="a")]
    check_saveable(program)
    to_plain(program).save(tmp_path / "program.json")
    restored = load(scenarios.make_program(), tmp_path / "program.json")
    assert scenarios.record_calls(restored) == scenarios.record_calls(program)


@pytest.mark.parametrize("value", ["\ud83d", {(1, 2): 3}, b"\xff"])
def test_demo_that_json_cannot_encode_is_saved(value, tmp_path):
    (program := scenarios.make_program()).demos = [{"text": value, "answer": "a"}]
    to_plain(program).save(tmp_path / "program.json")
    assert load(program, tmp_path / "program.json").demos[0]["answer"] == "a"


def test_retriever_is_saved_and_the_given_program_is_unchanged(tmp_path):
    to_plain(Container(retriever=dspy.Retrieve(k=7))).save(tmp_path / "program.json")
    given = Container(retriever=dspy.Retrieve(k=1))
    assert (load(given, tmp_path / "program.json").retriever.k, given.retriever.k) == (7, 1)
    given.load(tmp_path / "program.json")
    assert given.retriever.k == 7


@pytest.mark.parametrize("target", TARGETS)
def test_program_with_a_custom_engine_compiles_and_saves(target, tmp_path):
    (program := Container()).set_lm(lm := scenarios.make_lm())
    lm.engine.lock = threading.Lock()
    check_saveable(program)
    optimizer = AdaInOptimizer(embedder=scenarios.embed_texts, budget=Budget(calls=100), num_threads=1)
    compiled = optimizer.compile(program, trainset=scenarios.make_examples()[:30])
    save_program(compiled, tmp_path / target)
    assert b"reverse" in read_content(tmp_path)
    assert compiled.solve.lm is lm
    if target == "program.json":
        assert json.loads(read_content(tmp_path))["solve"]["lm"] is None
        assert load(program, tmp_path / target, embedder=scenarios.embed_texts)(text="abc").answer == "cba"


def test_check_saveable_names_the_parameter():
    class BrokenRetriever(dspy.Retrieve):
        def dump_state(self):
            raise NotImplementedError

    with pytest.raises(SetupError, match=r"'retriever'.*NotImplementedError"):
        check_saveable(Container(retriever=BrokenRetriever()))
    with pytest.raises(SetupError, match="'metadata'"):
        check_saveable(Container(metadata=scenarios.make_program()))
