"""The code of the README and the tutorial, against a mock provider, and the documentation's links."""

import csv
import re
import shutil
from pathlib import Path

import dspy
import pytest
from model2vec import StaticModel

from tests.support import fakes
from tests.support.server import API_KEY

ROOT = Path(__file__).parents[2]
EMBEDDER = "minishlab/potion-base-8M"
TICKETS_PATH = Path("examples/tickets.csv")
TEAMS = dict(csv.reader((ROOT / TICKETS_PATH).read_text(encoding="utf-8").splitlines()))
TOPICS = {"delivery": "parcels", "payments": "charges", "accounts": "logins", "repairs": "faulty goods"}
DEFINITIONS = "\n".join(f"{team}: handles {topic}." for team, topic in TOPICS.items())


def generate_response(prompt):
    """As the writer, define the teams. As the task LM, choose the right one only with those definitions."""
    if "<team>" not in prompt:
        return DEFINITIONS
    team = TEAMS.get(fakes.parse_field(prompt, "ticket"), "payments")
    return fakes.format_xml(team=team if all(line in prompt for line in DEFINITIONS.splitlines()) else "delivery")


@pytest.fixture(scope="module")
def embedder_directory(tmp_path_factory):
    """Download the embedder before `server` blocks every other host."""
    StaticModel.from_pretrained(EMBEDDER, force_download=False).save_pretrained(
        path := tmp_path_factory.mktemp("embedder")
    )
    return str(path)


@pytest.fixture
def run_page(embedder_directory, server, tmp_path, monkeypatch):
    """Run the Python blocks of a page in order, with each of its LMs on the mock server, and return their globals."""

    def run_blocks(name):
        code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL))
        endpoint = f'api_base="{server.url}/v1", api_key="{API_KEY}", cache=False'
        code, lm_count = re.subn(r'(dspy\.LM\("[^"]+")\)', rf"\1, {endpoint})", code)
        assert lm_count == code.count("LM(")
        code = code.replace("AdaInOptimizer(budget=", f'AdaInOptimizer(embedder="{EMBEDDER}", budget=')
        exec(code.replace(f'"{EMBEDDER}"', repr(embedder_directory)), namespace := {})
        return namespace

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    server.script = generate_response
    yield run_blocks
    dspy.configure(lm=None)


def test_readme_code_learns_the_definitions_within_its_cap(run_page, capsys):
    report = run_page("README.md")["compiled"].l2i_report
    assert report.improved and report.calls <= 150
    assert DEFINITIONS in report.predictors[0].after
    assert str(report) in capsys.readouterr().out


def test_tutorial_code_serves_the_rules_and_keeps_them_under_another_provider(run_page):
    names = run_page("docs/tutorial.md")
    assert names["report"].improved
    assert names["prediction"].team == "payments"
    scores = {(row.program, row.lm): row.score for row in names["comparison"].rows}
    assert [scores[program, "second"] for program in ("written", "compiled", "moved")] == [0.25, 1, 1]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
