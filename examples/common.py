"""The flags and models that all the examples share. By default everything runs in this process, with no key."""

import argparse
from pathlib import Path
from typing import Any

import dspy

import dspy_l2i

TASK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WRITER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def parse_arguments(
    argv: list[str] | None, description: str | None, *, default_calls: int, task_model: str = TASK_MODEL
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--lm", metavar="PROVIDER/MODEL", help="a hosted LM to run the task, with its key in the environment")
    add("--api-base", metavar="URL", help="the URL of --lm, if you serve it yourself")
    add("--task-model", metavar="ID", default=task_model, help="the local model for the task (default: %(default)s)")
    add("--writer", metavar="ID", help=f"the local model that writes instructions (default: {WRITER_MODEL})")
    add(
        "--calls",
        metavar="N",
        type=int,
        default=default_calls,
        help="the budget of each compile (default: %(default)s)",
    )
    add("--out", metavar="DIR", type=Path, default="runs", help="the output directory (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.api_base and not args.lm:
        parser.error("--api-base requires --lm")
    args.engineer = args.writer or WRITER_MODEL
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def create_local_settings(model: str) -> dict[str, Any]:
    """Return DSPy settings for a small model: a low `max_tokens`, and prompts without XML."""
    return {"lm": dspy_l2i.LocalLM(model, max_tokens=12, stop=["\n"]), "adapter": dspy_l2i.PlainAdapter()}


def create_hosted_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return DSPy settings for any provider that LiteLLM supports, with DSPy's default adapter."""
    endpoint = {"api_base": args.api_base, "model_type": "chat"} if args.api_base else {}
    return {"lm": dspy.LM(args.lm, engine="litellm", **endpoint), "adapter": None}


def create_task_settings(args: argparse.Namespace) -> dict[str, Any]:
    return create_hosted_settings(args) if args.lm else create_local_settings(args.task_model)


def create_prompt_model(args: argparse.Namespace) -> dspy.LM | None:
    """Return AdaIn's writer. With --lm and no --writer, return None, so that the task LM writes the instructions."""
    return None if args.lm and not args.writer else dspy_l2i.LocalLM(args.engineer, max_tokens=64)


def save_report(report: dspy_l2i.Report, path_prefix: Path) -> None:
    report.save_json(f"{path_prefix}.report.json")
    report.save_html(f"{path_prefix}.report.html")
    print(f"The full report is in {path_prefix}.report.html")
