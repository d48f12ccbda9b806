"""Control of transformers' progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils.logging import set_tqdm_hook


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Show loading bars only on a terminal, and clear them when done. The hub's download bars are unaffected."""
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": None, "leave": False}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
