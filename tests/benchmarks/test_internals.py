"""`benchmarks.internals` is the only user of undocumented names. These tests cover what the quality command doesn't."""

import ast
import shutil
from pathlib import Path

import pytest
import torch

import dspy_l2i
from benchmarks import internals
from benchmarks.performance import local_model, overhead, routing
from benchmarks.performance.timing import Stopwatch
from dspy_l2i import InstructionEngineer, LocalLM
from tests.support import fakes

BENCHMARKS_DIRECTORY = Path(internals.__file__).parent


def list_imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_benchmarks_outside_internals_import_only_public_names():
    public_names = {f"dspy_l2i.{name}" for name in dspy_l2i.__all__}
    paths = set(BENCHMARKS_DIRECTORY.rglob("*.py")) - {BENCHMARKS_DIRECTORY / "internals.py"}
    imported_names = {name for path in paths for name in list_imported_names(path) if name.startswith("dspy_l2i")}
    assert imported_names and imported_names <= public_names


def test_local_model_benchmarks_on_tiny_model_print_each_measurement(tiny_model, capsys):
    local_model.main(["lm", "round", "thompson", "--model", tiny_model, "--calls=2", "--repeats=1", "--warmups=0"])
    output = capsys.readouterr().out
    for label in (*local_model.WORKLOADS, "LocalLM", "batched generate", "continuous batching", "engineer", "Thompson"):
        assert label in output


def test_routing_benchmark_with_function_embedder_prints_a_column_per_input(capsys):
    routing.measure_routing(fakes.embed_texts, call_count=2)
    output = capsys.readouterr().out
    assert output.count("| 10,000 |") == 2  # routes and a shortlist
    assert all(f"| {name} |" in output for name in routing.INPUTS)


def test_wrap_evaluation_with_stopwatch_measures_part_of_a_compile():
    evaluation = Stopwatch()
    with Stopwatch().measure_time() as total, internals.wrap_evaluation(evaluation.measure_time()):
        overhead.compile_program(fakes.make_lm(fakes.solve_task), fakes.make_word_examples(), 100)
    assert 0 < evaluation.wall_seconds < total.wall_seconds


@pytest.mark.skipif(
    internals.get_model_load_options()["dtype"] != torch.float32
    or "fbgemm" not in torch.backends.quantized.supported_engines,
    reason="only an x86 CPU without bfloat16 has packed layers",
)
@pytest.mark.parametrize(
    ("load_model", "generate_text"),
    [
        (LocalLM, lambda lm: lm("Hello")),
        (InstructionEngineer, lambda engineer: engineer.propose(fakes.make_word_examples(6))),
    ],
    ids=["lm", "engineer"],
)
def test_replace_matmul_kernels_on_packed_model_makes_generation_use_them(
    tiny_model, tmp_path, load_model, generate_text
):
    called_layers = set()

    def create_kernel(layer):
        return lambda x: called_layers.add(layer) or torch.nn.functional.linear(x, layer.weight.float())

    model = load_model(shutil.copytree(tiny_model, tmp_path / "model"))  # LocalLMs of one directory share weights
    internals.replace_matmul_kernels(model, create_kernel)
    generate_text(model)
    assert len(called_layers) == 14  # 7 projections in each of 2 layers, and not the output layer
