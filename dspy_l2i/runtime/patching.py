"""Reference-counted monkeypatches that coexist with the patches of other libraries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from threading import Lock
from typing import Any

from dspy_l2i.dspy_compat import Patch


class PatchSet:
    """Installs patches for as long as any `activate` block is open.

    A wrapper that another library has patched over cannot be removed. It is disabled instead, and then only calls the
    function that it wrapped.
    """

    def __init__(self, create_patches: Callable[[], Sequence[Patch]]) -> None:
        self._create_patches = create_patches
        self._installed: dict[Any, tuple[Any, str, Any]] = {}  # enabled wrapper -> (owner, attribute, original)
        self._user_count = 0
        self._lock = Lock()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Install each patch that is not outermost, which also restores one that another library has removed."""
        with self._lock:
            self._user_count += 1
            for owner, attribute, function in self._create_patches():
                if getattr(owner, attribute) not in self._installed:
                    self._install(owner, attribute, function)
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                while self._installed and not self._user_count:
                    wrapper, (owner, attribute, original) = self._installed.popitem()
                    if getattr(owner, attribute) is wrapper and original is None:
                        delattr(owner, attribute)
                    elif getattr(owner, attribute) is wrapper:
                        setattr(owner, attribute, original)

    def _install(self, owner: Any, attribute: str, function: Callable[..., Any]) -> None:
        original = getattr(owner, attribute)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs) if wrapper in self._installed else original(*args, **kwargs)

        self._installed[wrapper] = (owner, attribute, vars(owner).get(attribute))  # None if it is inherited
        setattr(owner, attribute, wrapper)
