"""Run one experiment: compile, save and reload the program, score it on the test set, and store the result."""

import re
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import dspy
import numpy as np

from benchmarks.quality import provenance
from benchmarks.quality.experiment import Experiment
from benchmarks.quality.methods import resolve_method
from benchmarks.quality.models import LOCAL_PREFIX, get_precision
from benchmarks.quality.results import Result, get_result_key, save_result
from dspy_l2i import InstructionRouter, Report, load, to_plain


def run_experiment(experiment: Experiment, results_path: Path) -> Result:
    """Each experiment starts with an empty DSPy cache, so a repeated request is free only within one experiment."""
    setup, commit = experiment.setup, provenance.get_commit()
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    # A baseline's bad candidate gets empty responses, and DSPy's default max_errors would abort at the tenth.
    with dspy.context(lm=experiment.lm, adapter=experiment.adapter, max_errors=experiment.budget + 1):
        start_time = time.monotonic()
        program = resolve_method(experiment.method)(experiment)
        result = {
            "task": experiment.task_name,
            "method": experiment.method,
            "budget": experiment.budget,
            "seed": experiment.seed,
            "setup": asdict(setup),
            "commit": commit,
            "precision": get_precision(int8=setup.is_int8(setup.lm)) if setup.lm.startswith(LOCAL_PREFIX) else "hosted",
            "hardware": provenance.describe_hardware(),
            "seconds": round(time.monotonic() - start_time, 1),
            **_get_usage(experiment),
            "proposals": dict(experiment.proposal_counts),
        }
        if report := getattr(program, "l2i_report", None):
            _save_report(report, result, results_path.with_suffix(".reports"))
            result["seconds"], result["improved"] = round(report.seconds, 1), report.improved
            program = _save_and_reload(program, experiment)
            if rejected_program := _build_rejected_program(report, experiment):
                result["rejected_score"] = _evaluate_on_test_set(rejected_program, experiment)["score"]
        result["instructions"] = [predictor.signature.instructions for predictor in program.predictors()]
        result |= _evaluate_on_test_set(program, experiment)
        if any(isinstance(predictor, InstructionRouter) for predictor in program.predictors()):
            result["best_single_score"] = _evaluate_on_test_set(to_plain(program), experiment)["score"]
    if experiment.spend_limit:  # a method may have caught the error, and continued without the call
        experiment.spend_limit.raise_if_reached()
    save_result(results_path, result)
    return result


def _get_usage(experiment: Experiment) -> dict[str, int]:
    task_engine, writer = experiment.lm.engine, vars(experiment).get("writer")  # None unless the method loaded it
    return {
        "task_calls": task_engine.call_count,
        "task_tokens": task_engine.token_count,
        "writer_calls": writer.engine.call_count if writer else 0,
        "writer_tokens": writer.engine.token_count if writer else 0,
        "memoized_calls": task_engine.memoized_count + (writer.engine.memoized_count if writer else 0),
    }


def _save_report(report: Report, result: Result, directory: Path) -> None:
    stem = re.sub(r"[^\w+@=,.-]", "_", "--".join(map(str, get_result_key(result))))
    directory.mkdir(parents=True, exist_ok=True)
    report.save_json(directory / f"{stem}.report.json")


def _save_and_reload(program: dspy.Module, experiment: Experiment) -> dspy.Module:
    with tempfile.TemporaryDirectory() as directory:
        program.save(path := Path(directory) / "program.json")
        return load(experiment.build_program(), path)


def _build_rejected_program(report: Report, experiment: Experiment) -> dspy.Module | None:
    """Return the program that failed the holdout test, if any. A router is reduced to its best single instruction."""
    if report.improved or report.challenger_score is None:
        return None
    program = experiment.build_program()
    predictors = dict(program.named_predictors())
    for record in report.predictors:
        predictors[record.name].signature = predictors[record.name].signature.with_instructions(record.after)
    return program


def _evaluate_on_test_set(program: dspy.Module, experiment: Experiment) -> Result:
    dspy.cache.reset_memory_cache()
    engine = experiment.lm.engine
    calls_before, tokens_before = engine.call_count, engine.input_token_count
    scores = experiment.score_examples(program, experiment.task.test)
    return {
        "score": round(100 * float(np.mean(scores)), 2),
        "scores": [round(100 * score) for score in scores],
        "calls_per_input": round((engine.call_count - calls_before) / len(scores), 2),
        "prompt_tokens_per_input": round((engine.input_token_count - tokens_before) / len(scores)),
    }
