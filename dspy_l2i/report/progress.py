"""A progress bar on a terminal or in a notebook. A log gets only the phases, at INFO level on the `dspy_l2i` logger."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm  # tqdm.auto warns and shows nothing in a notebook without ipywidgets

from dspy_l2i.report.events import Event, PhaseStarted
from dspy_l2i.report.schema import ProgressPoint
from dspy_l2i.report.summary import format_score
from dspy_l2i.runtime.cost import Cost

BAR_STEPS = 1000
BAR_FORMAT = "{desc} |{bar}| {elapsed}, at most {remaining} left"
LIBRARY_LOGGERS = ("dspy", "LiteLLM", "transformers", "huggingface_hub")
logger = logging.getLogger("dspy_l2i")


class Progress:
    def __init__(self, bar: tqdm, limits: Cost, get_spent: Callable[[], Cost]) -> None:
        self._bar, self._limits, self._get_spent = bar, vars(limits), get_spent
        self._phase, self._best_text = "starting", ""

    def handle_event(self, event: Event) -> None:
        if isinstance(event, ProgressPoint):
            self._best_text = f", best {format_score(event.score)} on {event.examples}"
        elif isinstance(event, PhaseStarted):
            self._phase = event.phase
            logger.info(self.update_bar(redraw=True))

    def update_bar(self, *, redraw: bool = False) -> str:
        """Show the spend in the unit that is nearest to its cap, and return the status text."""
        spent = vars(self._get_spent())
        shares = {unit: spent[unit] / limit for unit, limit in self._limits.items() if math.isfinite(limit)}
        unit = max(shares, key=shares.__getitem__)
        digits = (4 if self._limits[unit] < 1 else 2) if unit == "usd" else 0
        status = f"{self._phase}: {spent[unit]:,.{digits}f}/{self._limits[unit]:,.{digits}f} {unit}{self._best_text}"
        self._bar.set_description_str(status, refresh=False)
        if not self._bar.update(int(BAR_STEPS * min(shares[unit], 1)) - self._bar.n) and redraw:
            self._bar.refresh()
        return status


@contextmanager
def open_progress(enabled: bool | None, limits: Cost, get_spent: Callable[[], Cost]) -> Iterator[Progress]:
    """With `enabled=None`, the bar shows only on a terminal or in a notebook. In a log it is redrawn less often."""
    is_interactive = _is_interactive()
    with (
        tqdm(
            desc="starting",
            total=BAR_STEPS,
            bar_format=BAR_FORMAT,
            disable=not (is_interactive if enabled is None else enabled),
            leave=False,
            dynamic_ncols=True,
            smoothing=0,
            miniters=0,
            mininterval=0.1 if is_interactive else 30,
        ) as bar,
        _deduplicate_warnings(bar),
    ):
        yield Progress(bar, limits, get_spent)


def _is_interactive() -> bool:
    stream = sys.stderr
    return stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))


@contextmanager
def _deduplicate_warnings(bar: tqdm) -> Iterator[None]:
    """DSPy warns of each truncated or reformatted reply. Log each distinct warning once, on a cleared line."""
    first_records: dict[tuple[str, int], logging.LogRecord] = {}

    def filter_record(record: logging.LogRecord) -> bool:
        if (
            record.levelno == logging.WARNING
            and first_records.setdefault((record.pathname, record.lineno), record) is not record
        ):
            return False
        bar.clear()
        return True

    # A logger's own filters miss its children's records, and LiteLLM has no handler until its first call.
    filterers = [
        filterer
        for name in LIBRARY_LOGGERS
        for filterer in (logging.getLogger(name), *logging.getLogger(name).handlers)
    ]
    for filterer in filterers:
        filterer.addFilter(filter_record)
    try:
        yield
    finally:
        for filterer in filterers:
            filterer.removeFilter(filter_record)
