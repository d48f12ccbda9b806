"""Storing and aggregating the quality benchmark's results."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

from benchmarks.quality.aggregation import format_paired_gain
from benchmarks.quality.results import load_results, save_result
from benchmarks.quality.summary import plot_scores


def create_result(score, *, seed=0, budget=100, task="sum", scores=()):
    key = {"task": task, "method": "aio", "budget": budget, "seed": seed}
    return key | {"task_calls": budget - 10, "writer_calls": 10, "score": score, "scores": list(scores)}


def test_save_result_from_concurrent_processes_keeps_every_result_in_key_order(tmp_path):
    path, results = tmp_path / "results.jsonl", [create_result(50, seed=seed) for seed in range(120)]
    with ProcessPoolExecutor(3, mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(save_result, path), reversed(results)))
    assert load_results(path) == results


def test_save_result_with_existing_key_replaces_the_result(tmp_path):
    path = tmp_path / "results.jsonl"
    save_result(path, create_result(10))
    save_result(path, create_result(20))
    assert load_results(path) == [create_result(20)]


def test_load_results_with_invalid_line_raises_with_its_number(tmp_path):
    (path := tmp_path / "results.jsonl").write_text('{}\n\n{"task": ')
    with pytest.raises(ValueError, match=r"Line 3 of .*results\.jsonl"):
        load_results(path)


def test_paired_gain_averages_each_example_over_the_matched_seeds():
    results = [
        create_result(0, seed=seed, scores=scores) for seed, scores in enumerate([[10, 54, 94], [14, 52, 94], [0] * 3])
    ]
    baseline_results = [create_result(0, seed=seed, scores=[10, 50, 90]) for seed in range(2)]
    assert format_paired_gain(results, baseline_results) == "+3.0 ± 2.5"


def test_paired_gain_on_tasks_of_different_sizes_covers_their_mean_gain_in_95_percent_of_runs():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        results, baseline_results = (
            [create_result(0, task=size, scores=100 * (rng.random(size) < rate)) for size, rate in rates.items()]
            for rates in ({40: 0.8, 150: 0.5}, {40: 0.5, 150: 0.4})
        )
        mean, half_width = map(float, format_paired_gain(results, baseline_results).split("±"))
        covered_count += abs(mean - 20) <= half_width
    assert 0.91 < covered_count / 300 < 0.99


def test_plot_with_budget_missing_a_seed_omits_that_budget():
    results = [
        create_result(budget / 10 + seed, seed=seed, budget=budget)
        for budget, seed in [(100, 0), (100, 1), (300, 0), (500, 0), (500, 1)]
    ]
    (line,) = plot_scores(results).axes[0].lines
    assert line.get_xydata().tolist() == [[100, 10.5], [500, 50.5]]
