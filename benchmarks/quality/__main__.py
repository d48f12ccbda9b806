"""Run one experiment per task, method, budget and seed, then write tables and a plot. A rerun skips finished ones."""

import argparse
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from itertools import product
from pathlib import Path

from benchmarks.datasets import synthetic
from benchmarks.quality import methods
from benchmarks.quality.experiment import Experiment, Setup
from benchmarks.quality.models import LOCAL_PREFIX, get_required_price
from benchmarks.quality.results import Result, get_result_key, load_results
from benchmarks.quality.runner import run_experiment
from benchmarks.quality.spend_limit import SpendLimit
from benchmarks.quality.suites import SUITES
from benchmarks.quality.summary import DEFAULT_BASELINE, write_summary

SETUP_HELP = {
    "lm": "the task LM: local/ID, or provider/model through LiteLLM",
    "writer": "the LM that writes instructions for AdaIn and the baselines, in the format of --lm",
    "engineer": "AIO's engineer: a Hugging Face id, a model directory or a saved engineer",
    "embedder": "a sentence-transformers id",
    "train": "the number of training examples per task",
    "test": "the number of test examples, divided among the tasks of a mix",
    "max_tokens": "the maximum length of a hosted model's reply",
}
PROGRESS_FORMAT = "{task} {method} seed {seed}: {score:.1f} after {task_calls} + {writer_calls} calls, {seconds:.0f} s"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quality", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--suite", choices=SUITES, help="take the defaults of the other flags from a reported benchmark")
    add("--tasks", nargs="*", default=list(synthetic.GENERATORS), help="NAME, a mix A+B+C, or NAME@PROGRAM")
    add("--methods", nargs="+", default=["start", "aio", "adain", DEFAULT_BASELINE], help=" ".join(methods.METHODS))
    add("--calls", nargs="+", type=int, default=[300], help="budgets")
    add("--seeds", nargs="+", type=int, default=[0], help="each seed samples its own training examples")
    add("--data-dir", type=Path, help="task files, as written by python -m benchmarks.datasets")
    add("--out", type=Path, default=Path("runs/benchmark.jsonl"), help="the results file; other outputs go beside it")
    for name, text in SETUP_HELP.items():
        add(f"--{name.replace('_', '-')}", type=type(getattr(Setup, name)), default=getattr(Setup, name), help=text)
    add("--dev", action="store_true", help="score on the development split instead of the test split, for tuning")
    add("--int8", action="store_true", help="run the writer's model in int8, on x86 CPUs without bfloat16")
    add("--baseline", default=DEFAULT_BASELINE, help="the method that the tables compare the others with")
    add("--api-base", help="the URL of the models that are not local")
    add("--usd", type=float, help="a cap on the dollars that this command spends on hosted models")
    add("--memo", type=Path, help="a directory that memoizes local responses across experiments; lowers the seconds")
    add("--dask", metavar="ADDRESS", help="a Dask scheduler whose workers share this checkout and --out")
    return parser


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """A suite supplies defaults. Unless --calls is given, each of its methods keeps its own budgets."""
    args = parser.parse_args(argv)
    if suite := SUITES.get(args.suite):
        defaults = {"tasks": suite.tasks, "methods": list(suite.budgets_by_method), "baseline": suite.baseline}
        parser.set_defaults(**asdict(suite.setup), **defaults, calls=None, out=Path(f"runs/{args.suite}.jsonl"))
        args = parser.parse_args(argv)
    return args


def list_experiment_keys(args: argparse.Namespace) -> list[tuple[str, str, int, int]]:
    """Return each distinct (task, method, budget, seed), with the lower budgets of a seed first."""
    suite, keys = SUITES.get(args.suite), []
    for seed, method, task in product(args.seeds, args.methods, args.tasks):
        methods.resolve_method(method)
        if not suite or suite.includes(task, method):
            budgets = [0] if method in methods.UNBUDGETED_METHODS else args.calls or suite.get_budgets(method)
            keys += [(task, method, budget, seed) for budget in budgets]
    return sorted(dict.fromkeys(keys), key=lambda key: (key[3], key[2]))


def create_spend_limit(args: argparse.Namespace) -> SpendLimit | None:
    hosted_models = [model for model in (args.lm, args.writer) if not model.startswith(LOCAL_PREFIX)]
    if args.usd is None:
        if args.suite and hosted_models and not args.api_base:
            raise ValueError(f"A suite makes thousands of calls to {hosted_models[0]}. Cap their cost with --usd.")
        return None
    if not 0 < args.usd < math.inf:
        raise ValueError(f"--usd must be a positive number, not {args.usd}.")
    if args.dask:
        raise ValueError("--usd caps one process, so it cannot be combined with --dask.")
    for model in hosted_models:
        get_required_price(model)
    return SpendLimit(args.usd)


def list_pending_experiments(args: argparse.Namespace, spend_limit: SpendLimit | None) -> list[Experiment]:
    """Return the experiments with no result in `args.out`. An invalid argument raises ValueError before any runs."""
    setup = Setup(**{entry.name: getattr(args, entry.name) for entry in fields(Setup)})
    if args.out.suffix != ".jsonl" or args.out.is_dir():
        raise ValueError(f"--out must be a .jsonl file, not {args.out}.")
    results = load_results(args.out) if args.out.exists() else []
    if any(result["setup"] != asdict(setup) for result in results):
        raise ValueError(f"{args.out} holds results for other models or sizes. Choose another --out.")
    finished_keys, pending = set(map(get_result_key, results)), []
    for key in list_experiment_keys(args):
        experiment = Experiment(setup, *key, args.data_dir, args.api_base, args.memo, spend_limit)
        _ = replace(experiment).task  # loaded on a copy, because a task cannot be pickled for a Dask worker
        if key not in finished_keys:
            pending.append(experiment)
    return pending


def run_experiments(experiments: list[Experiment], results_path: Path, scheduler: str | None) -> Iterator[Result]:
    """Yield results in completion order, from this process or from the workers of the Dask `scheduler`."""
    if scheduler is None:
        yield from (run_experiment(experiment, results_path) for experiment in experiments)
        return
    from distributed import Client, as_completed

    with Client(scheduler) as client:
        if max(client.nthreads().values(), default=1) > 1:
            raise ValueError("Experiments in one process share a cache and an engineer. Give workers --nthreads 1.")
        futures = client.map(run_experiment, experiments, results_path=results_path, pure=False)
        yield from (future.result() for future in as_completed(futures))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(parser := build_parser(), argv)
    try:
        spend_limit = create_spend_limit(args)
        experiments = list_pending_experiments(args, spend_limit)
    except ValueError as error:
        parser.error(str(error))
    try:
        for result in run_experiments(experiments, args.out.resolve(), args.dask):
            print(PROGRESS_FORMAT.format(**result), flush=True)
    finally:  # an interrupted command also summarizes its finished experiments
        if args.out.exists():
            print(write_summary(args.out, args.baseline))
        if spend_limit:
            print(f"Spent ${spend_limit.spent_usd:.2f} of ${spend_limit.max_usd:g}.")


if __name__ == "__main__":
    logging.getLogger("dspy").setLevel(logging.ERROR)  # DSPy warns of each response that reaches max_tokens
    main()
