"""Progress output on a terminal, in a notebook and in a log."""

import io
import logging
import os
import re
import threading
from contextlib import contextmanager, redirect_stderr, suppress

import dspy
import pytest

from dspy_l2i import AdaInConfig, Budget
from tests.support import fakes


@contextmanager
def capture_terminal():
    """Redirect stderr to a pty, and yield a list that contains the output after the context exits."""
    termios = pytest.importorskip("termios")
    (master_fd, slave_fd), chunks, output = os.openpty(), [], []
    termios.tcsetwinsize(slave_fd, (24, 100))

    def read_chunks():
        with suppress(OSError):  # Linux raises EIO when the slave end is closed
            chunks.extend(iter(lambda: os.read(master_fd, 4096), b""))

    reader = threading.Thread(target=read_chunks)
    reader.start()
    try:
        with os.fdopen(slave_fd, "w", encoding="utf-8") as stream, redirect_stderr(stream):
            yield output
    finally:
        reader.join()
        os.close(master_fd)
    output.append(b"".join(chunks).decode())


def render_terminal_lines(output):
    """Return the non-empty lines of `output` after applying carriage returns."""
    lines = []
    for raw in output.split("\n"):
        line = ""
        for part in raw.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return [line for line in lines if line]


def compile_with_adain(script=fakes.solve_task, by_kind=False, **options):
    with dspy.context(lm=fakes.make_lm(script)):
        return fakes.make_adain(budget=Budget(calls=200), config=AdaInConfig(by_kind=by_kind), **options).compile(
            fakes.make_program(), trainset=fakes.make_word_examples() + fakes.make_number_examples()
        )


def solve_with_length_finish(prompt):
    return fakes.solve_task(prompt), "length"


def test_terminal_shows_phase_spend_best_score_and_remaining_time():
    with capture_terminal() as output:
        compile_with_adain()
    phases = list(dict.fromkeys(re.findall(r"\r([a-z][a-z \d/]+): \d+/200 calls", output[0])))
    assert phases == ["baseline", "round 1/2", "round 2/2", "final", "holdout test"]
    assert re.search(r"final: \d+/200 calls, best 0\.\d+ on \d+ \|.+\| \d\d:\d\d, at most \d\d:\d\d left", output[0])
    assert render_terminal_lines(output[0]) == []


def test_warning_repeated_on_every_call_is_shown_once_on_its_own_line():
    with capture_terminal() as output:
        assert compile_with_adain(solve_with_length_finish).l2i_report.calls > 100
    (line,) = render_terminal_lines(output[0])
    assert re.match(r"[\d/]+ [\d:]+ WARNING dspy\S+ .*truncated", line)


def test_progress_false_writes_nothing():
    with capture_terminal() as output:
        compile_with_adain(progress=False)
    assert output == [""]


def test_non_terminal_gets_no_bar_and_logs_phases_only_at_info_level(capsys, caplog):
    compile_with_adain()
    assert (*capsys.readouterr(), caplog.messages) == ("", "", [])
    with caplog.at_level(logging.INFO, "dspy_l2i"):
        compile_with_adain()
    assert caplog.messages[0] == "baseline: 0/200 calls"
    assert len(caplog.messages) == 5


def test_phases_of_a_clustered_search_name_the_cluster(caplog):
    with caplog.at_level(logging.INFO, "dspy_l2i"):
        compile_with_adain(by_kind=True)
    assert {message.partition(", round")[0] for message in caplog.messages} >= {"cluster 1", "cluster 2"}


def test_progress_true_on_a_non_terminal_draws_about_once_per_phase(capsys):
    compile_with_adain(progress=True)
    assert 5 <= capsys.readouterr().err.count("/200 calls") <= 7


def test_notebook_stream_shows_progress():
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with redirect_stderr(stream):
        compile_with_adain()
    assert "holdout test: " in stream.getvalue()
