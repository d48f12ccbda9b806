"""MLflow's DSPy autolog, with a local store. Skipped unless `mlflow` is installed."""

import shutil
import sys
from pathlib import Path

import dspy
import pytest
from dspy.teleprompt import Teleprompter

from dspy_l2i import Budget, Report, load
from dspy_l2i.report.events import PhaseStarted
from tests.support import fakes
from tests.support.programs import WrapperProgram

pytestmark = [pytest.mark.usefixtures("lm"), pytest.mark.filterwarnings("ignore::DeprecationWarning:mlflow")]


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # creating a SQLite store takes seconds
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    mlflow.set_experiment("compile")
    mlflow.dspy.autolog(log_compiles=True)
    yield mlflow
    mlflow.flush_trace_async_logging()
    mlflow.dspy.autolog(disable=True)
    dspy.configure(track_usage=False)


def compile_words(program=None, **options):
    optimizer = fakes.make_adain(budget=Budget(calls=80), **options)
    return optimizer.compile(program or fakes.make_program(), trainset=fakes.make_word_examples(40))


def list_runs(mlflow):
    return mlflow.search_runs(output_format="list", order_by=["start_time ASC"])


def list_artifacts(mlflow, run):
    return {artifact.path for artifact in mlflow.MlflowClient().list_artifacts(run.info.run_id)}


def test_run_holds_the_settings_scores_report_and_program(mlflow, make_optimizer, tmp_path):
    compiled = make_optimizer(budget=Budget(calls=150)).compile(WrapperProgram(), trainset=fakes.make_word_examples())
    [run], report, client = list_runs(mlflow), compiled.l2i_report, mlflow.MlflowClient()
    assert (report.improved, run.info.status) == (True, "FINISHED")
    settings = {"optimizer": report.optimizer, "budget.calls": "150", "metric": "exact_match", "seed": "0"}
    assert {name: run.data.params[f"l2i.{name}"] for name in settings} == settings
    history = client.get_metric_history(run.info.run_id, "search_score")
    assert {(each.step, each.value) for each in history} == {(each.calls, each.score) for each in report.milestones}
    metrics = {"holdout_baseline_score": 0, "holdout_score": report.score, "holdout_gain_low": report.interval[0]}
    assert run.data.metrics.items() >= (metrics | {"calls": report.calls, "improved": 1}).items()
    assert list_artifacts(mlflow, run) == {"best_model.json", "trainset.json", "report.json", "report.html"}
    directory = Path(client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    assert Report.load_json(directory / "report.json") == report
    assert (directory / "report.html").read_text(encoding="utf-8") == report.to_html()
    restored = load(WrapperProgram(), directory / "best_model.json", embedder=fakes.embed_texts)
    assert restored.dump_state() == compiled.dump_state()


def test_second_compile_in_one_run_gets_a_nested_run(mlflow):
    with mlflow.start_run() as active:
        mlflow.log_param("seed", 42)
        compile_words(seed=1)
        compile_words(seed=2)
        assert mlflow.active_run().info.run_id == active.info.run_id
    parent, child = list_runs(mlflow)
    assert [run.data.params["l2i.seed"] for run in (parent, child)] == ["1", "2"]
    assert (child.data.tags["mlflow.parentRunId"], child.info.status) == (parent.info.run_id, "FINISHED")


def test_optimizer_that_is_imported_after_autolog_gets_a_run(mlflow, monkeypatch):
    mlflow.dspy.autolog(disable=True)
    monkeypatch.setattr(Teleprompter, "__subclasses__", list, raising=False)  # as before the import
    mlflow.dspy.autolog(log_compiles=True, log_traces=False)
    report = compile_words().l2i_report
    [run] = list_runs(mlflow)
    assert (run.info.status, run.data.metrics["calls"], mlflow.active_run()) == ("FINISHED", report.calls, None)
    assert list_artifacts(mlflow, run) == {"report.json", "report.html"}


def test_each_predictor_has_a_metric_with_a_valid_name(mlflow):
    class Steps(dspy.Module):
        def __init__(self):
            self.steps = {"a": fakes.make_program(), "b": fakes.make_program()}

        def forward(self, text):
            self.steps["a"](text=text)
            return self.steps["b"](text=text)

    fakes.make_adain(budget=Budget(calls=250)).compile(Steps(), trainset=fakes.make_word_examples(40))
    names = {name for name in list_runs(mlflow)[0].data.metrics if name.startswith("search_score")}
    assert names == {"search_score/steps_a", "search_score/steps_b"}


def test_interrupted_compile_logs_its_report(mlflow):
    def interrupt(event):
        if event == PhaseStarted("holdout test"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compile_words(on_event=interrupt)
    [run] = list_runs(mlflow)
    assert (run.info.status, list_artifacts(mlflow, run)) == ("FAILED", {"report.json", "report.html"})


def test_store_that_fails_during_the_compile_does_not_lose_the_result(mlflow, tmp_path, caplog):
    compiled = compile_words(on_event=lambda event: shutil.rmtree(tmp_path / "store", ignore_errors=True))
    assert compiled.l2i_report.improved
    assert "MLflow logging failed on CompileFinished" in caplog.text


@pytest.mark.parametrize("options", [{}, {"log_compiles": True, "disable": True}])
def test_nothing_is_logged_unless_autolog_logs_compiles(mlflow, options):
    mlflow.dspy.autolog(**options)
    with mlflow.start_run():
        compile_words()
    [run] = list_runs(mlflow)
    assert (run.data.params, run.data.metrics, list_artifacts(mlflow, run)) == ({}, {}, set())


def test_compile_does_not_import_mlflow(monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "mlflow"]:
        monkeypatch.delitem(sys.modules, name)
    compile_words()
    assert "mlflow" not in sys.modules


def test_dataframe_compiles_once_in_a_run_that_the_user_started(mlflow):
    frame = pytest.importorskip("pandas").DataFrame([dict(example) for example in fakes.make_word_examples(40)])
    events = []
    with mlflow.start_run():
        optimizer = fakes.make_adain(budget=Budget(calls=80), on_event=events.append)
        compiled = optimizer.compile(fakes.make_program(), trainset=frame)
    [run] = list_runs(mlflow)
    assert (run.info.status, compiled.l2i_report.improved) == ("FINISHED", True)
    assert events.count(PhaseStarted("baseline")) == 1
    assert "report.html" in list_artifacts(mlflow, run)
