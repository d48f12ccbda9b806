"""Delivery of the public events to a callback that may fail."""

import logging
from collections.abc import Callable
from copy import deepcopy

from dspy_l2i.report.events import Event, PublicEvent

logger = logging.getLogger("dspy_l2i")


def create_subscriber(
    callback: Callable[[PublicEvent], object], name: str, describe_error: Callable[[BaseException], str]
) -> Callable[[Event], None]:
    """Return a subscriber that passes a copy of each public event to `callback`.

    An `Exception` from `callback` is logged once per type of event and of error, and the compile continues.
    """
    logged_failures: set[tuple[type, type]] = set()

    def deliver_event(event: Event) -> None:
        if not isinstance(event, PublicEvent):
            return
        try:
            callback(deepcopy(event))
        except Exception as error:
            if (failure := (type(event), type(error))) not in logged_failures:
                logged_failures.add(failure)
                logger.warning("%s failed on %s: %s", name, type(event).__name__, describe_error(error))

    return deliver_event
