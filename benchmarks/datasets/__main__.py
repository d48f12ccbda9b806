"""python -m benchmarks.datasets --out DIR [--source LOCAL_DIR] [suite ...]"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import datasets
from benchmarks.datasets.registry import SUITES, select_tasks
from benchmarks.datasets.sources import GITHUB, HostUnreachableError, SourceCache, SourceError, write_atomically


def main(argv: Sequence[str] | None = None) -> int:
    """Convert the selected tasks and return the exit status. A failed task is reported and skipped."""
    parser = _build_parser()
    args = parser.parse_args(argv)
    try:
        tasks = select_tasks(args.names)
    except ValueError as error:
        parser.error(str(error))
    if args.source and not args.source.is_dir():
        parser.error(f"--source {args.source} is not a directory.")
    cache = SourceCache(args.source, None) if args.source else SourceCache(args.out / "upstream", args.mirror)
    written_count = 0
    for task in tasks:
        try:
            data = task.convert(cache)
        except SourceError as error:
            print(f"{task.qualified_name}: {error}", file=sys.stderr)
            if isinstance(error, HostUnreachableError):
                break
        else:
            write_atomically(args.out / f"{task.qualified_name}.json", json.dumps(data, indent=1).encode())
            sizes = f"{len(data['train'])} train, {len(data['test'])} test"
            print(f"{task.qualified_name}: {sizes}. Licence: {data['licence']}")
            written_count += 1
    print(f"Wrote {written_count} of {len(tasks)} tasks to {args.out}")
    return int(written_count < len(tasks))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.datasets",
        description=datasets.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names_help = f"{', '.join(SUITES)}, one of their tasks, or any Super-NaturalInstructions task (default: all)"
    parser.add_argument("names", nargs="*", metavar="suite", help=names_help)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="downloads are kept in DIR/upstream")
    add_source_option = parser.add_mutually_exclusive_group().add_argument
    add_source_option(
        "--source", metavar="LOCAL_DIR", type=Path, help="download nothing: read a directory laid out like DIR/upstream"
    )
    add_source_option(
        "--mirror", metavar="URL", default=GITHUB, help="serves URL/owner/repo/commit/path (default: %(default)s)"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
