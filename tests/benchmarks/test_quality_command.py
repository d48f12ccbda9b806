"""`python -m benchmarks.quality`, on the tiny model."""

import pytest

from benchmarks.quality.__main__ import build_parser, create_spend_limit, list_experiment_keys, main, parse_arguments
from benchmarks.quality.results import load_results
from dspy_l2i import Report


@pytest.fixture
def results_path(tmp_path):
    return tmp_path / "runs" / "benchmark.jsonl"


@pytest.fixture
def run_benchmark(tiny_model, results_path):
    def run_command(*flags):
        models = ["--lm", f"local/{tiny_model}", "--writer", f"local/{tiny_model}", "--engineer", str(tiny_model)]
        main([*models, "--out", str(results_path), "--train", "20", "--test", "4", "--tasks", "last_word", *flags])
        return {result["method"]: result for result in load_results(results_path)}

    return run_command


def test_command_run_twice_respects_budgets_and_skips_finished_experiments(run_benchmark, results_path, capsys):
    flags = ("--methods", "start", "aio:gradient=frozen", "adain", "nearest-shots", "--calls", "60")
    results = run_benchmark(*flags)
    assert results["nearest-shots"]["prompt_tokens_per_input"] > results["start"]["prompt_tokens_per_input"] > 0
    assert all(len(result["scores"]) == 4 and result["precision"] and result["hardware"] for result in results.values())
    assert results["start"]["task_calls"] == results["aio:gradient=frozen"]["writer_calls"] == 0
    assert 0 < results["aio:gradient=frozen"]["task_calls"] <= 60
    assert 0 < results["adain"]["writer_calls"] <= 60 - results["adain"]["task_calls"]
    assert all(f"| {method} |" in results_path.with_suffix(".summary.md").read_text() for method in results)
    assert results_path.with_suffix(".png").stat().st_size
    assert Report.load_json(results_path.with_suffix(".reports") / "last_word--adain--60--0.report.json").calls
    capsys.readouterr()
    assert run_benchmark(*flags) == results
    assert "seed 0" not in capsys.readouterr().out


def test_command_with_partial_results_runs_only_missing_experiments(run_benchmark, capsys):
    run_benchmark("--methods", "start")
    capsys.readouterr()
    assert set(run_benchmark("--methods", "start", "reference")) == {"start", "reference"}
    output = capsys.readouterr().out
    assert "reference seed 0" in output and "start seed 0" not in output


@pytest.mark.parametrize(
    "baseline", ["gepa", "gepa-our-proposer", "best-of-n", "mipro", "mipro:demos=2", "simba", "copro"]
)
def test_baseline_with_small_budget_stays_near_it(run_benchmark, baseline):
    if baseline.startswith("gepa"):
        pytest.importorskip("gepa", reason="gepa has no release for Python 3.15")
    result = run_benchmark("--methods", baseline, "--calls", "60")[baseline]
    assert 0 < result["task_calls"] <= 140
    if baseline != "simba":  # SIMBA proposes only after a correct answer, and the tiny model gives none
        assert result["writer_calls"] and sum(result["proposals"].values())


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--tasks", "antonyms"], "Pass --data-dir"),
        (["--tasks", "addition@chain"], "Unknown program 'chain'"),
        (["--methods", "reference", "gep"], "Unknown method 'gep'"),
        (["--methods", "start", "--test", "5"], "other models or sizes"),
        (["--usd", "0"], "must be a positive number"),
        (["--usd", "1", "--dask", "tcp://127.0.0.1:1"], "cannot be combined with --dask"),
        (["--usd", "1", "--lm", "hosted_vllm/unpriced", "--api-base", "http://127.0.0.1:1"], "has no price"),
        (["--out", "."], "must be a .jsonl file"),
    ],
)
def test_command_with_invalid_flag_exits_before_any_experiment(
    run_benchmark, results_path, capsys, flags, expected_message
):
    results = run_benchmark("--methods", "start")
    with pytest.raises(SystemExit):
        run_benchmark(*flags)
    assert expected_message in capsys.readouterr().err
    assert load_results(results_path) == [results["start"]]


def test_command_on_dask_gives_same_results_as_in_process(run_benchmark, results_path):
    from distributed import LocalCluster

    flags = ("--methods", "start", "best-of-n", "--calls", "30")
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        dask_results = run_benchmark(*flags, "--dask", cluster.scheduler_address)
    results_path.unlink()
    for method, result in run_benchmark(*flags).items():
        assert dask_results[method] | {"seconds": 0} == result | {"seconds": 0}


def test_command_with_memo_counts_memoized_responses_as_calls(run_benchmark, results_path, tmp_path):
    flags = ("--methods", "best-of-n", "--calls", "30", "--memo", str(tmp_path / "memo"))
    first = run_benchmark(*flags)["best-of-n"]
    results_path.unlink()
    second = run_benchmark(*flags)["best-of-n"]
    assert second["memoized_calls"] == first["task_calls"] + first["writer_calls"] > first["memoized_calls"]
    assert second | {"seconds": 0, "memoized_calls": 0} == first | {"seconds": 0, "memoized_calls": 0}


def test_logistic_regression_is_scored_without_any_call(run_benchmark):
    result = run_benchmark("--methods", "logistic-regression", "--tasks", "month_name", "--train", "60")[
        "logistic-regression"
    ]
    assert len(result["scores"]) == 4
    assert result["task_calls"] == result["calls_per_input"] == result["prompt_tokens_per_input"] == 0


def test_suite_gives_each_method_its_own_budgets_and_tasks():
    keys = list_experiment_keys(parse_arguments(build_parser(), ["--suite", "report"]))
    assert [budget for *_, budget, _ in keys] == [0] * 12 + [150] * 15 + [600] * 17
    assert {budget for _, method, budget, _ in keys if method == "gepa"} == {600}
    assert len([key for key in keys if key[1] == "mipro:demos=4"]) == 2


def test_suite_with_other_flags_takes_those():
    flags = ["--suite", "report", "--tasks", "a", "--methods", "gepa", "--calls", "90", "--test", "7"]
    args = parse_arguments(build_parser(), flags)
    assert (list_experiment_keys(args), args.test, args.train) == ([("a", "gepa", 90, 0)], 7, 200)


def test_suite_with_hosted_model_requires_a_dollar_cap():
    with pytest.raises(ValueError, match="Cap their cost with --usd"):
        create_spend_limit(parse_arguments(build_parser(), ["--suite", "report", "--writer", "openai/gpt-4o-mini"]))
