"""Compile once, with an embedder that needs no torch, and save. The file then answers requests concurrently.

server.py puts the same file behind an HTTP server.
"""

import asyncio
import json
from pathlib import Path

import common
import dspy
import sample_data
from server import Triage

from dspy_l2i import AdaInOptimizer, Budget, export_messages, load, to_plain

EMBEDDER = "minishlab/potion-base-8M"  # a model2vec model for English


async def serve_tickets(path: Path, tickets: list[str]) -> list[str]:
    """Load at start-up, and await the program in each request's handler."""
    program = load(Triage(), path)  # unlike DSPy's own load, this restores routers
    predictions = await asyncio.gather(*(program.acall(ticket=ticket) for ticket in tickets))
    return [prediction.answer for prediction in predictions]


def main(argv: list[str] | None = None) -> dspy.Module:
    args = common.parse_arguments(argv, __doc__, default_calls=600)
    dspy.configure(**common.create_task_settings(args))

    prompt_model = common.create_prompt_model(args)
    optimizer = AdaInOptimizer(prompt_model=prompt_model, embedder=EMBEDDER, budget=Budget(calls=args.calls))
    compiled = optimizer.compile(Triage(), trainset=sample_data.create_ticket_examples())
    print(compiled.l2i_report)
    common.save_report(compiled.l2i_report, args.out / "triage")

    path = args.out / "triage.json"
    compiled.save(path)
    # For a server that has only DSPy: the best single instruction, with no routing. Triage().load(...) opens it.
    to_plain(compiled).save(args.out / "triage-plain.json")
    # For a server without DSPy: that instruction as chat messages, in which {{ticket}} stands for the input.
    messages = export_messages(to_plain(compiled))
    (args.out / "triage-messages.json").write_text(json.dumps(messages, indent=2), encoding="utf-8")

    print(f"\nServing {path}")
    answers = asyncio.run(serve_tickets(path, sample_data.NEW_TICKETS))
    for ticket, answer in zip(sample_data.NEW_TICKETS, answers, strict=True):
        print(f"{ticket} -> {answer}")
    return compiled


if __name__ == "__main__":
    main()
