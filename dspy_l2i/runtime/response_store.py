"""The SQLite store of every reply that a run has paid for. A run resumes by replaying against it."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from pydantic import StrictInt, TypeAdapter

from dspy_l2i.errors import RunFolderError

FORMAT = 2
FILE_NAME = "ledger.sqlite"


class ResponseStore:
    """A key-value store of JSON data, in memory if `directory` is None.

    In a directory it survives a kill at any point, only one process can hold it, and it refuses another run's
    `fingerprint`.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, fingerprint: dict[str, str]) -> None:
        self._directory = None if directory is None else Path(directory).expanduser()
        self._lock = Lock()
        with self._lock_and_translate_errors():
            if self._directory is not None:
                self._directory.mkdir(parents=True, exist_ok=True)
            path = ":memory:" if self._directory is None else self._directory / FILE_NAME
            self._connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self._initialize(fingerprint)
        except BaseException:
            self.close()
            raise

    def get(self, key: str) -> Any:
        with self._lock_and_translate_errors(), self.translate_decode_errors(key):
            row = self._connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
            return row and json.loads(row[0])

    def put(self, key: str, value: Any) -> None:
        with self._lock_and_translate_errors():
            self._connection.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", (key, json.dumps(value)))

    def get_or_compute[T](self, key: str, value_type: type[T], compute: Callable[[], T]) -> T:
        """Memoize local work, so that a replay takes the same path even if floating-point results vary."""
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        with self.translate_decode_errors(key):
            return TypeAdapter(value_type).validate_python(value)

    @contextmanager
    def translate_decode_errors(self, key: str) -> Iterator[None]:
        """Raise `RunFolderError` if the block cannot interpret the entry `key`."""
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RunFolderError(
                f"The entry {key!r} of the run directory {self._directory} is damaged: {error!r}. Use another run_dir."
            ) from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _initialize(self, fingerprint: dict[str, str]) -> None:
        with self._lock_and_translate_errors():
            self._connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT); COMMIT;"
            )
            # A run that failed before its first reply, for example on a misspelled model, does not own the directory.
            self._connection.execute("DELETE FROM entries WHERE key = 'run' AND (SELECT COUNT(*) FROM entries) = 1")
            is_empty = not self._connection.execute("SELECT 1 FROM entries").fetchone()
        if is_empty:
            self.put("run", {"format": FORMAT, **fingerprint})
        saved = self.get("run")
        with self.translate_decode_errors("run"):
            self.format: int = TypeAdapter(StrictInt).validate_python(saved["format"])
            if self.format not in (1, FORMAT):
                raise RunFolderError(f"The run directory {self._directory} has format {self.format}. Upgrade dspy_l2i.")
            optional = {"dataset or seed", "predictors"} if self.format == 1 else set()
            if missing := fingerprint.keys() - saved.keys() - optional:
                raise KeyError(min(missing))
        # Format 1 has other hashes of the data and program. Skipping them is safe: replies are keyed by request.
        if changed := [part for part, value in fingerprint.items() if saved.get(part, value) != value]:
            raise RunFolderError(
                f"The run directory {self._directory} holds a run with a different {' and '.join(changed)}. "
                "Restore that to resume, or choose another run_dir."
            )

    @contextmanager
    def _lock_and_translate_errors(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except RunFolderError:
            raise
        except (sqlite3.Error, OSError) as error:
            advice = "Check that it is a writable directory and that its disk isn't full, then run again to resume."
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                advice = f"Its {FILE_NAME} is damaged. Use another run_dir."
            elif getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                message = f"Another compile is using the run directory {self._directory}. Wait, or use another run_dir."
                raise RunFolderError(message) from error
            raise RunFolderError(f"Cannot use the run directory {self._directory}: {error}. {advice}") from error
