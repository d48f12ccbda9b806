"""Wall-clock and CPU timing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Stopwatch:
    """Accumulates the time spent inside `measure_time` blocks. `cpu_seconds` covers all threads of the process."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0

    @contextmanager
    def measure_time(self) -> Iterator["Stopwatch"]:
        """A context manager, and also a decorator."""
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        yield self
        self.wall_seconds += time.perf_counter() - wall_start
        self.cpu_seconds += time.process_time() - cpu_start
