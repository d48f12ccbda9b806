"""A results file: JSON Lines with one line per experiment, sorted by key so that a change gives a small diff."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.datasets.sources import write_atomically

RESULTS_DIRECTORY = Path(__file__).parent / "results"  # the committed results

Result = dict[str, Any]


def get_result_key(result: Result) -> tuple[str, str, int, int]:
    return result["task"], result["method"], result["budget"], result["seed"]


def load_results(path: Path) -> list[Result]:
    results = []
    for line_number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if line.strip():
                results.append(json.loads(line))
        except ValueError as error:
            raise ValueError(f"Line {line_number} of {path} is not valid JSON: {error}") from error
    return results


def save_result(path: Path, result: Result) -> None:
    """Add `result` to `path`, replacing any result with the same key.

    A file lock serializes concurrent processes, and the atomic write keeps a killed one from leaving a partial line.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        saved_results = load_results(path) if path.exists() else []
        by_key = {get_result_key(entry): entry for entry in [*saved_results, result]}
        write_atomically(path, "".join(json.dumps(by_key[key]) + "\n" for key in sorted(by_key)).encode())
