"""`Report`: the record of one `compile`, with its JSON and HTML output."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dspy_l2i.atomic import write_text
from dspy_l2i.errors import LoadError
from dspy_l2i.report.parsing import FORMAT, parse_report
from dspy_l2i.report.schema import ReportData
from dspy_l2i.report.summary import format_summary


class Report(ReportData):
    """The result of one `compile`, available as `compiled.l2i_report`. Printing it gives a summary.

    The fields are those of `ReportData`.
    """

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to strict JSON data.

        Returns:
            The fields and totals. A number that is not finite becomes None.
        """
        return dict(json.loads(json.dumps(self._get_totals() | asdict(self)), parse_constant=lambda _: None))

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Save `to_dict()`. The file quotes your examples.

        Args:
            path: The file to write.

        Raises:
            OSError: The file cannot be written. An earlier file is unchanged.
        """
        write_text(path, json.dumps(self.to_dict(), indent=2))

    @classmethod
    def load_json(cls, path: str | os.PathLike[str]) -> "Report":
        """Load a report.

        Args:
            path: A file that `save_json` wrote.

        Returns:
            A report equal to the saved one.

        Raises:
            LoadError: The file is damaged or has a newer format.
        """
        try:
            return cls(**vars(parse_report(json.loads(Path(path).read_bytes()))))
        except (ValueError, RecursionError) as error:
            raise LoadError(f"Can't read {path} as a report: {error}") from error

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Save one page that needs no other file and runs no script. It quotes your examples.

        Args:
            path: The file to write.

        Raises:
            OSError: The file cannot be written. An earlier file is unchanged.
        """
        write_text(path, self.to_html())

    def to_html(self) -> str:
        """Render the report.

        Returns:
            The page that `save_html` writes.
        """
        return self._render_template("page")

    def _repr_html_(self) -> str:
        """Return the notebook view. It lists no examples, because notebooks are shared with their outputs."""
        return self._render_template("notebook")

    def _render_template(self, name: str) -> str:
        from dspy_l2i.report.page import render_page  # matplotlib is slow to import

        return render_page(self, name)

    def _get_totals(self) -> dict[str, Any]:
        return {"format": FORMAT} | {name: getattr(self, name) for name in ("calls", "cached_calls", "tokens", "usd")}

    def __repr__(self) -> str:
        return format_summary(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Report":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the scalar fields: a pickled program must load without this package, and hold no examples."""
        scalars = {name: value for name, value in asdict(self).items() if not isinstance(value, list | dict)}
        return SimpleNamespace, (), self._get_totals() | scalars
