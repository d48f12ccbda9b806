"""Regenerate the tables in docs/benchmarks.md from the committed results."""

import argparse
import re
from pathlib import Path

from benchmarks.quality.doc_tables import format_doc_tables

PAGE_PATH = Path(__file__).parents[2] / "docs" / "benchmarks.md"
TABLE_BLOCK = re.compile(r"^<!-- table: ([\w-]+) -->\n(?:\|.*\n|\n)*<!-- /table -->$", re.MULTILINE)


def replace_tables(page: str, tables: dict[str, str]) -> str:
    """Return `page` with each block from `<!-- table: NAME -->` to `<!-- /table -->` holding `tables[NAME]`."""
    if mismatched_names := set(TABLE_BLOCK.findall(page)) ^ tables.keys():
        raise ValueError(f"These tables lack either a block in the page or a definition: {sorted(mismatched_names)}.")
    return TABLE_BLOCK.sub(lambda block: f"<!-- table: {block[1]} -->\n\n{tables[block[1]]}\n\n<!-- /table -->", page)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE_PATH.write_text(replace_tables(PAGE_PATH.read_text(encoding="utf-8"), format_doc_tables()), encoding="utf-8")


if __name__ == "__main__":
    main()
