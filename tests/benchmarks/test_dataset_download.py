"""`python -m benchmarks.datasets`, against a mirror on loopback."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from benchmarks.datasets import applied
from benchmarks.datasets.__main__ import main
from benchmarks.datasets.registry import TASKS, select_tasks
from tests.support import upstream

SVAMP_PATH = "/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53/SVAMP.json"


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if (body := self.server.files.get(self.path)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:-5] if self.path == self.server.truncated_path else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def mirror():
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.requests, server.truncated_path = [], None
        server.files = {
            f"/{task.origin.repo}/{task.origin.commit}/{task.origin.remote_prefix}{name}": text.encode()
            for task in TASKS
            for name, text in zip(task.files, upstream.create_source_texts(task), strict=True)
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(mirror, tmp_path):
    return lambda *names: main(["--out", str(tmp_path), "--mirror", f"http://127.0.0.1:{mirror.server_port}/", *names])


def read_task_files(directory):
    return {f"{path.parent.name}/{path.stem}": path.read_bytes() for path in directory.glob("*/*.json")}


def test_download_run_twice_fetches_each_file_once_and_cache_works_as_source(
    download, mirror, tmp_path, tmp_path_factory
):
    assert download() == 0
    first = read_task_files(tmp_path)
    assert set(first) == {task.qualified_name for task in TASKS}
    assert download() == 0
    assert sorted(mirror.requests) == sorted(mirror.files)
    other_directory = tmp_path_factory.mktemp("elsewhere")
    assert main(["--out", str(other_directory), "--source", str(tmp_path / "upstream")]) == 0
    assert read_task_files(other_directory) == read_task_files(tmp_path) == first


def test_download_with_suite_and_task_names_writes_only_those(download, tmp_path):
    assert download("applied", "svamp", "math/svamp", "bigbench/navigate") == 0
    expected = {task.qualified_name for task in applied.TASKS} | {"math/svamp", "bigbench/navigate"}
    assert set(read_task_files(tmp_path)) == expected


def test_download_with_missing_file_fails_only_its_task(download, mirror, tmp_path, capsys):
    del mirror.files[SVAMP_PATH]
    assert download("svamp", "aqua") == 1
    output = capsys.readouterr()
    assert f"{SVAMP_PATH}: HTTP Error 404" in output.err
    assert "Wrote 1 of 2 tasks" in output.out
    assert set(read_task_files(tmp_path)) == {"math/aqua"}


def test_download_with_truncated_response_writes_nothing(download, mirror, tmp_path):
    mirror.truncated_path = SVAMP_PATH
    assert download("svamp") == 1
    assert not list(tmp_path.iterdir())
    mirror.truncated_path = None
    assert download("svamp") == 0


def test_download_from_unreachable_host_stops_after_first_error(tmp_path, capsys):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        assert main(["--out", str(tmp_path), "--mirror", f"http://127.0.0.1:{closed_socket.getsockname()[1]}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Cannot reach" in line and "--source" in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source", ".", "maths"], "The suites are instruction_induction"),
        (["--source", "nowhere"], "not a directory"),
    ],
)
def test_command_with_invalid_argument_exits_with_the_cause(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path), *arguments])
    assert message in capsys.readouterr().err


def test_command_with_incomplete_source_converts_the_rest_and_reports_missing_files(tmp_path):
    (svamp,) = select_tasks(["svamp"])
    upstream.write_source_files(tmp_path / "in", svamp, ["\ufeff" + upstream.create_source_texts(svamp)[0]])
    command = [
        sys.executable,
        "-m",
        "benchmarks.datasets",
        "--out",
        tmp_path / "out",
        "--source",
        tmp_path / "in",
        "math",
    ]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 1
    assert "is missing. It is grade_school_math/data/train.jsonl in openai/grade-school-math." in process.stderr
    assert json.loads(read_task_files(tmp_path / "out")["math/svamp"])["metric"] == "numeric"
