"""Each example runs to completion. The tiny model cannot solve a task, so only the mock server shows a gain."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

import dspy
import pytest

from dspy_l2i import InstructionRouter
from tests.support import fakes
from tests.support.tiny_model import save_tiny_model

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def script_environment(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    yield
    dspy.configure(lm=None, adapter=None)


@pytest.fixture
def run_example(tmp_path, capsys):
    def run_main(name, calls, *flags):
        result = import_module(name).main(["--calls", str(calls), "--out", str(tmp_path), *flags])
        reports = {path.name.split(".")[0]: json.loads(path.read_text()) for path in tmp_path.glob("*.report.json")}
        output = capsys.readouterr().out
        for stem, report in reports.items():
            page = tmp_path / f"{stem}.report.html"
            assert str(page) in output
            assert f"on {report['held_out_examples']} held-out examples" in page.read_text(encoding="utf-8")
            assert 0 < report["calls"] + report["cached_calls"] <= calls
            assert 0 <= report["baseline_score"] <= report["score"] <= 1
            assert report["stop_reason"] != "interrupted"
            assert len(report["candidates"]) > 1
            assert not report["failures"]
        return result, output, set(reports)

    return run_main


@pytest.fixture
def tiny_model_flags(tiny_model):
    return "--task-model", tiny_model, "--writer", tiny_model


def test_quickstart_on_tiny_model_prints_the_report_of_each_optimizer(run_example, tiny_model_flags):
    results, output, reports = run_example("quickstart", 60, *tiny_model_flags)
    assert reports == {"quickstart-adain", "quickstart-aio"}
    assert all(str(compiled.l2i_report) in output for compiled in results.values())


def test_induction_on_tiny_model_prints_both_instructions_and_the_report(run_example, tiny_model_flags):
    compiled, output, reports = run_example("induction", 60, *tiny_model_flags)
    assert reports == {"induction"}
    score_line = f"score on {compiled.l2i_report.held_out_examples} held-out examples: {compiled.l2i_report.score:.2f}"
    assert f"After: {compiled.signature.instructions}\n  {score_line}" in output
    assert "Before: Given the fields" in output
    assert str(compiled.l2i_report) in output


def test_routing_on_tiny_model_prints_answers_for_new_tickets(run_example, tiny_model_flags):
    compiled, output, reports = run_example("routing", 80, *tiny_model_flags)
    assert reports == {"routing"}
    assert f"I now live in Toronto. -> {compiled(ticket='I now live in Toronto.').answer}" in output


def test_pipeline_on_tiny_model_reports_both_predictors(run_example, tmp_path):
    model = save_tiny_model(tmp_path / "model", writes_instructions=True)  # the second step reads the first's output
    compiled, output, reports = run_example("pipeline", 200, "--task-model", model, "--writer", model)
    assert reports == {"pipeline"}
    assert [record.name for record in compiled.l2i_report.predictors] == ["find", "locate"]
    assert f"locate: {compiled.locate.signature.instructions}" in output


def test_providers_with_hosted_lm_compiles_and_scores_on_each_lm(run_example, tiny_model_flags, hosted_flags):
    (programs, comparison), output, reports = run_example("providers", 80, *tiny_model_flags, *hosted_flags)
    assert reports == {"providers-first", "providers-second"}
    assert "hosted_vllm/mock" not in programs["compiled on first"].l2i_report.spend
    assert programs["compiled on second"].l2i_report.spend["hosted_vllm/mock"].calls
    assert str(comparison) in output
    assert [len(comparison[name, lm].scores) for name in programs for lm in ("first", "second")] == [15] * 6
    assert comparison.spend["hosted_vllm/mock"].calls == 45


def test_providers_without_hosted_lm_uses_second_local_model(run_example, tiny_model_flags):
    _, output, _ = run_example("providers", 60, *tiny_model_flags)
    assert "The second LM is local/" in output


def test_reuse_engineer_on_tiny_model_saves_it_and_proposes_for_new_task(run_example, tiny_model_flags, tmp_path):
    _, output, reports = run_example("reuse_engineer", 60, *tiny_model_flags)
    assert reports == {"engineer-opposites", "engineer-past-tenses", "engineer-capitals"}
    assert (tmp_path / "engineer" / "adapter_model.safetensors").exists()
    assert re.search(r"no call to the task LM:\n- \w", output)


def test_save_and_serve_on_tiny_model_serves_same_answers_and_saves_plain_program(
    run_example, tiny_model_flags, tmp_path
):
    compiled, output, _ = run_example("save_and_serve", 80, *tiny_model_flags)
    for ticket in import_module("sample_data").NEW_TICKETS:
        assert f"{ticket} -> {compiled(ticket=ticket).answer}" in output
    plain = type(compiled)()
    plain.load(tmp_path / "triage-plain.json")
    assert plain.read.signature.instructions == compiled.read.signature.instructions


def test_routing_with_hosted_lm_returns_accurate_router(run_example, hosted_flags):
    compiled, output, _ = run_example("routing", 600, *hosted_flags)
    assert isinstance(compiled, InstructionRouter)
    assert list(compiled.l2i_report.spend) == ["hosted_vllm/mock"]
    assert compiled.l2i_report.score > 0.9
    for answer in ("7731", "Toronto", "positive"):
        assert f"-> {answer}\nRouted:" in output


def test_example_with_api_base_and_no_lm_exits_with_the_cause(capsys):
    with pytest.raises(SystemExit):
        import_module("quickstart").main(["--api-base", "http://127.0.0.1:1"])
    assert "--api-base requires --lm" in capsys.readouterr().err


def test_sample_data_in_each_set_has_unique_inputs():
    data = import_module("sample_data")
    pair_lists = (data.OPPOSITES, data.PAST_TENSES, data.CAPITALS, import_module("induction").PAIRS)
    assert [len({example.word for example in data.create_word_examples(pairs)}) for pairs in pair_lists] == [60] * 4
    assert len({example.ticket for example in data.create_ticket_examples()}) == 120


def generate_response(prompt):
    """As the writer, name the type of the first example's output. As the task LM, extract the instructed type."""
    if "<answer>" not in prompt:
        match = re.search(r"^Output: (.*)|Give the (\w+)", prompt, re.MULTILINE)
        output = match[1] or ""
        answer_type = match[2] or ("number" if output.isdigit() else "sentiment" if output.islower() else "place")
        return f"Give the {answer_type} that it shows."
    ticket, instruction = fakes.parse_field(prompt, "(?:ticket|word)"), re.search(r"Give the (\w+)", prompt)
    answers = {
        "number": re.findall(r"\d+", ticket),
        "place": re.findall(r"(?:to|in) ([A-Z]\w+)", ticket),
        "sentiment": ["positive" if re.search("love|Great|best|Excellent", ticket) else "negative"],
    }
    return f"<answer>\n{(answers.get(instruction and instruction[1]) or ['unsure'])[0]}\n</answer>"


class ProviderHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = generate_response("\n".join(message["content"] for message in request["messages"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        body = json.dumps({"id": "1", "model": request["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hosted_flags():
    with ThreadingHTTPServer(("127.0.0.1", 0), ProviderHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield "--lm", "hosted_vllm/mock", "--api-base", f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()
