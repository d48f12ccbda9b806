"""Run directories: resuming, locking, fingerprint checks and credential redaction."""

import multiprocessing
import random
import re
import resource
import threading
from functools import partial
from itertools import product

import dspy
import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import RunFolderError
from tests.support import fakes
from tests.support import server as faults
from tests.support.runs import ENGINES, each_engine, get_deterministic_result, single_optimizer

OPTIMIZERS = ["aio", "adain"]
THREAD_COUNT = 4
FORKSERVER = multiprocessing.get_context("forkserver")  # imports once, in a single-threaded process


def compile_in_subprocess(directory, engineer, lm_state, pipe, max_file_bytes=None):
    """Compile, then send the result and the engineer's fingerprint, or the error, through `pipe`."""
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    options = {"budget": Budget(calls=140), "num_threads": THREAD_COUNT, "run_dir": directory}
    optimizer = fakes.make_aio(engineer, **options) if engineer else fakes.make_adain(prompt_model=None, **options)
    try:
        with dspy.context(lm=dspy.LM(**lm_state)):
            compiled = optimizer.compile(
                fakes.make_program(), trainset=fakes.make_word_examples(30) + fakes.make_number_examples(30)
            )
        pipe.send((get_deterministic_result(compiled), engineer and optimizer.engineer.compute_fingerprint()))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


class SubprocessRunner:
    def __init__(self, server, engineer, engine):
        self.server, self.engineer, self.lm_state = server, engineer, server.get_lm_settings(engine)
        server.script = fakes.reply_unreliably

    def start_compile(self, directory, **options):
        reader, writer = FORKSERVER.Pipe(duplex=False)
        process = FORKSERVER.Process(
            target=compile_in_subprocess, args=(directory, self.engineer, self.lm_state, writer), kwargs=options
        )
        process.start()
        return process, reader

    def run_compile(self, directory, **options):
        process, reader = self.start_compile(directory, **options)
        outcome = reader.recv()
        process.join()
        return outcome

    def kill_compile(self, directory, request, delay):
        """Send SIGKILL `delay` seconds after request number `request`, and return whether it ended the process."""
        request_received, last_request_number = threading.Event(), len(self.server.requests) + request
        self.server.fault = lambda request_number, prompt: (
            request_received.set() if request_number == last_request_number else None
        )
        process, _ = self.start_compile(directory)
        assert request_received.wait(120)
        process.join(delay)
        process.kill()
        process.join()
        return process.exitcode == -9


@pytest.fixture
def make_runner(request, server):
    FORKSERVER.set_forkserver_preload(["tests.conftest", __name__, "dspy_l2i.aio.search", "litellm"])
    return partial(SubprocessRunner, server, request.getfixturevalue("tiny_model") if request.param == "aio" else None)


@pytest.mark.parametrize(
    ("make_runner", "engine", "kill_count"),
    [("aio", "lm15", 1), *(pytest.param(*pair, 20, marks=pytest.mark.long) for pair in product(OPTIMIZERS, ENGINES))],
    indirect=["make_runner"],
)
def test_killed_run_resumes_and_repeats_only_in_flight_calls(make_runner, server, engine, kill_count, tmp_path):
    runner, rng = make_runner(engine), random.Random(0)
    expected, calls = runner.run_compile(tmp_path / "clean"), len(server.answered)
    assert "'improved': True" in expected[0][0]
    killed = 0
    while killed < kill_count:
        directory, before = tmp_path / str(len(server.answered)), len(server.answered)
        killed += runner.kill_compile(directory, rng.randint(1, calls - 10), rng.uniform(0, 0.02))
        assert runner.run_compile(directory) == expected
        assert calls <= len(server.answered) - before <= calls + THREAD_COUNT


@pytest.mark.parametrize("make_runner", ["adain", pytest.param("aio", marks=pytest.mark.long)], indirect=True)
def test_locked_run_directory_and_full_disk_raise_and_the_run_resumes(make_runner, server, tmp_path):
    runner, request_received, may_respond = make_runner("lm15"), threading.Event(), threading.Event()
    server.script = lambda prompt: request_received.set() or (may_respond.wait(120) and fakes.reply_unreliably(prompt))
    _, first = runner.start_compile(tmp_path / "shared")
    assert request_received.wait(120)
    second = runner.run_compile(tmp_path / "shared")
    may_respond.set()
    assert re.match(r"RunFolderError: .*Another compile is using", second)
    expected, calls = first.recv(), len(server.answered)

    assert "disk isn't full" in runner.run_compile(tmp_path / "small", max_file_bytes=400_000)
    assert calls + 10 < len(server.answered) < 2 * calls
    assert runner.run_compile(tmp_path / "small") == expected
    assert len(server.answered) <= 2 * calls + THREAD_COUNT


def test_finished_run_replays_without_calls_and_a_larger_budget_reuses_it(compile_program, tmp_path):
    first = compile_program(fakes.make_lm(fakes.reply_unreliably), run_dir=tmp_path)
    replayed = compile_program(lm := fakes.make_lm(fakes.reply_unreliably), run_dir=tmp_path, num_threads=2)
    assert get_deterministic_result(replayed) == get_deterministic_result(first)
    assert (lm.engine.prompts, replayed.l2i_report.cached_calls) == ([], first.l2i_report.calls)
    assert compile_program(lm, run_dir=tmp_path, calls=120).l2i_report.cached_calls > 8


@each_engine
def test_rerun_without_a_run_directory_is_served_by_the_dspy_cache(compile_program, server, engine):
    server.script = fakes.reply_unreliably
    first = compile_program(server.make_lm(engine, cache=True))
    replayed = compile_program(server.make_lm(engine, cache=True))
    assert get_deterministic_result(replayed) == get_deterministic_result(first)
    assert (replayed.l2i_report.calls, replayed.l2i_report.usd) == (0, 0)
    assert len(server.requests) == first.l2i_report.calls


def make_threshold_metric(threshold):
    return lambda example, prediction: (prediction.answer == example.answer) >= threshold


@single_optimizer
def test_run_directory_of_another_run_is_rejected_with_the_differing_part(compile_program, tmp_path):
    base_options = {
        "lm": fakes.make_lm(fakes.solve_or_write),
        "metric": make_threshold_metric(0.5),
        "run_dir": tmp_path,
    }
    compile_program(**base_options)
    relabelled = fakes.make_word_examples(40)
    relabelled[7].answer = "other"
    for part, change in [
        ("data", {"data": relabelled}),
        ("predictors", {"program": dspy.Predict(dspy.Signature("text -> answer", "Be brief."))}),
        ("predictors", {"program": dspy.Predict("text -> answer", temperature=0.5)}),
        ("LM", {"lm": fakes.make_lm(fakes.solve_or_write, "fake/other")}),
        ("LM", {"lm": fakes.make_lm(fakes.solve_or_write, temperature=0.5)}),
        ("optimizer", {"rewrite": True}),
    ]:
        with pytest.raises(RunFolderError, match=f"different {part}"):
            compile_program(**base_options | change)
    assert compile_program(**base_options | {"metric": make_threshold_metric(0.6)}).l2i_report.calls == 0


@single_optimizer
def test_run_directory_of_another_seed_is_rejected_and_the_error_names_the_seed(compile_program, tmp_path):
    compile_program(lm := fakes.make_lm(fakes.solve_or_write), run_dir=tmp_path)
    with pytest.raises(RunFolderError, match=r"different dataset or seed"):
        compile_program(lm, run_dir=tmp_path, seed=1)


@single_optimizer
def test_run_directory_is_reusable_after_correcting_the_api_key_or_model(compile_program, server, tmp_path):
    server.fault = lambda request_number, prompt: (
        faults.MODEL_NOT_FOUND if request_number == 1 else faults.INVALID_KEY if request_number >= 20 else None
    )
    for options in ({"model": "openai/misspelt"}, {"api_key": "expiring-key"}):
        with pytest.raises(dspy.LMError):
            compile_program(server.make_lm(**options), run_dir=tmp_path)
    server.fault = lambda request_number, prompt: None
    assert compile_program(server.make_lm(), run_dir=tmp_path).l2i_report.cached_calls >= 18


@single_optimizer
@pytest.mark.parametrize("name", ["", "ledger.sqlite"])
def test_run_directory_path_with_unrelated_content_is_rejected_and_unchanged(compile_program, tmp_path, name):
    (file := tmp_path / "run" / name).parent.mkdir(exist_ok=True)
    file.write_text(notes := "My notes. " * 200)
    with pytest.raises(RunFolderError, match="Cannot use the run directory"):
        compile_program(fakes.make_lm(fakes.solve_or_write), run_dir=tmp_path / "run")
    assert file.read_text() == notes


@each_engine
def test_credentials_quoted_in_errors_reach_no_file(compile_program, server, engine, tmp_path, monkeypatch):
    """The provider and the user's metric both quote keys in their errors."""
    monkeypatch.setenv("SEARCH_API_KEY", "env-secret-0123456789")
    data, program = fakes.make_word_examples(30) + fakes.make_number_examples(30), fakes.make_program()
    program.set_lm(server.make_lm(engine))

    def metric(example, prediction):
        if example.text.endswith(("a", "b", "c", "1")):
            raise OSError("env-secret-0123456789 was refused at https://me:url-secret@127.0.0.1/?key=query-secret")
        return prediction.answer == example.answer

    server.fault = lambda request_number, prompt: faults.REFUSED if request_number == 3 else None
    compiled = compile_program(None, program, data, metric=metric, run_dir=tmp_path, calls=140)
    compiled.save(tmp_path / "program.json")
    compiled.l2i_report.save_json(tmp_path / "report.json")
    compiled.l2i_report.save_html(tmp_path / "report.html")
    errors = " ".join(failure["error"] for failure in compiled.l2i_report.failures)
    assert "account of [hidden]" in errors
    assert "[hidden] was refused" in errors
    for file in tmp_path.iterdir():
        for secret in (faults.API_KEY, "env-secret", "url-secret", "query-secret"):
            assert secret.encode() not in file.read_bytes(), file
