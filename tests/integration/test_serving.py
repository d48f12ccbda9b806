"""Serving in a new process. `.ci/check-serving-install` sets SERVING_PYTHON to an environment without torch."""

import json
import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import dspy
import pytest

from dspy_l2i import Budget, InstructionRouter
from tests.support import fakes
from tests.support.programs import WrapperProgram
from tests.support.server import MockServer

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("SERVING_PYTHON", sys.executable)
ENVIRONMENT = os.environ | {"PYTHONPATH": "" if "SERVING_PYTHON" in os.environ else str(ROOT)}


def solve_ticket(prompt):
    return fakes.solve_task(prompt.replace("ticket>", "text>"))


@pytest.fixture(scope="module")
def compiled():
    """Return a router with a model2vec embedder, which reverses words and doubles numbers."""
    examples = [dspy.Example(ticket=each.text, answer=each.answer) for each in fakes.make_mixed_examples(30)]
    optimizer = fakes.make_adain(embedder="minishlab/potion-base-8M", budget=Budget(calls=300), num_threads=1)
    with dspy.context(lm=fakes.make_lm(solve_ticket)):
        router = optimizer.compile(
            dspy.Predict("ticket -> answer"), trainset=[example.with_inputs("ticket") for example in examples]
        )
    assert isinstance(router, InstructionRouter)
    return router


def post_body(port, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", "/", json.dumps(body))
    with connection.getresponse() as response:
        return json.load(response) if response.status == 200 else response.status


def test_example_server_gives_routed_answers(compiled, tmp_path):
    (path := tmp_path / "triage.json").write_text(json.dumps({"read": compiled.dump_state()}))
    with MockServer(solve_ticket) as provider:
        flags = ["--lm", "hosted_vllm/mock", "--api-base", f"{provider.url}/v1", "--port", "0"]
        environment = ENVIRONMENT | {"DSPY_CACHEDIR": str(tmp_path)}
        command = [PYTHON, ROOT / "examples" / "server.py", path, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                port = int(process.stdout.readline().rpartition(":")[2])
                with ThreadPoolExecutor(3) as pool:
                    bodies = [{"ticket": "qzkvbnw"}, {"ticket": "4021"}, {"text": "4021"}]
                    word, number, invalid = pool.map(post_body, [port] * 3, bodies)
            finally:
                process.terminate()
    assert word == {"answer": "wnbvkzq", "route": compiled.explain(ticket="qzkvbnw").rows[0]}
    assert number == {"answer": "8042", "route": compiled.explain(ticket="4021").rows[0]}
    assert invalid == 400


def test_serving_names_work_without_the_training_libraries(compiled, tmp_path):
    WrapperProgram(compiled).save(tmp_path / "nested.json")
    script = """
import sys, dspy
from dspy_l2i import PlainAdapter, export_messages, load, to_plain
program = dspy.Module()
program.inner = dspy.Predict("ticket -> answer")
program = load(program, "nested.json")
program.save("again.json")
print(export_messages(program, {"ticket": "4021"}, adapter=PlainAdapter()), export_messages(to_plain(program)))
assert not {"torch", "transformers", "sentence_transformers", "scipy", "litellm"} & set(sys.modules)
"""
    output = subprocess.check_output([PYTHON, "-c", script], cwd=tmp_path, env=ENVIRONMENT, text=True, timeout=300)
    assert "double" in output
    assert "{{ticket}}" in output


def test_name_that_needs_a_missing_library_names_the_full_distribution():
    script = "import sys; sys.modules['torch'] = None; from dspy_l2i import LocalLM"
    process = subprocess.run([PYTHON, "-P", "-c", script], env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert "dspy_l2i.LocalLM needs the dependencies of dspy-l2i" in process.stderr


def test_serving_distribution_matches_the_full_one():
    full, serving = (tomllib.loads((ROOT / name / "pyproject.toml").read_text()) for name in ("", "serve"))
    for key in ("version", "requires-python"):
        assert serving["project"][key] == full["project"][key]
    assert serving["tool"]["setuptools"]["package-data"] == full["tool"]["setuptools"]["package-data"]
    requirements = serving["project"]["dependencies"] + serving["project"]["optional-dependencies"]["litellm"]
    allowed = {each for item in full["project"]["dependencies"] for each in (item, item.replace("[litellm]", ""))}
    assert set(requirements) <= allowed
