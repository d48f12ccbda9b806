"""The progress bar and its warning filter."""

import io
import logging

import pytest

from dspy_l2i import Budget
from dspy_l2i.report.progress import LIBRARY_LOGGERS, open_progress
from dspy_l2i.runtime.cost import Cost


@pytest.mark.parametrize(
    ("budget", "spent", "expected"),
    [
        (Budget(calls=1000, tokens=10_000), Cost(10, 9000, 0, 5), "9,000/10,000 tokens"),
        (Budget(usd=0.004), Cost(10, 9000, 0.001, 5), "0.0010/0.0040 usd"),
        (Budget(usd=2), Cost(), "0.00/2.00 usd"),
        (Budget(seconds=60), Cost(10, 9000, 0, 61), "61/60 seconds"),
    ],
)
def test_progress_bar_shows_the_limit_closest_to_exhaustion(capsys, budget, spent, expected):
    with open_progress(True, budget.get_limits(), lambda: spent) as progress:
        progress.update_bar(redraw=True)
    assert f"starting: {expected} |" in capsys.readouterr().err


@pytest.mark.parametrize("name", LIBRARY_LOGGERS)
def test_progress_bar_suppresses_only_repeated_warnings_while_active(name, monkeypatch):
    logger, streams = logging.getLogger(name), [io.StringIO(), io.StringIO()]
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(stream) for stream in streams])

    def log_messages():
        for _ in range(2):
            logger.warning("warning")
            logger.error("error")

    with open_progress(False, Budget().get_limits(), Cost):
        log_messages()
    log_messages()
    expected = ["warning", "error", "error", *["warning", "error"] * 2]
    assert [stream.getvalue().split() for stream in streams] == [expected] * 2
