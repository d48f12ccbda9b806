"""The code and hardware that produce a result."""

import os
import subprocess
from functools import cache
from pathlib import Path

import torch


@cache
def get_commit() -> str:
    """Return the checkout's commit, with "-dirty" if code is uncommitted. It is empty outside a git repository."""

    def run_git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(__file__).parents[2]), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()

    changes = run_git("status", "--porcelain", "--", "dspy_l2i", "benchmarks/*.py")
    return run_git("rev-parse", "--short", "HEAD") + ("-dirty" if changes else "")


def describe_hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{os.cpu_count()} CPU cores, {torch.backends.cpu.get_cpu_capability()}"
