"""Fetch upstream files from a pinned commit or a local directory."""

from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 60


class SourceError(Exception):
    """One task's source files are missing or malformed."""


class HostUnreachableError(SourceError):
    """The connection to the mirror failed, so the remaining downloads would fail too."""


@dataclass(frozen=True)
class Origin:
    """Maps `remote_prefix` in the repository to `local_prefix` in the cache. Each is empty or ends with a slash."""

    repo: str
    commit: str
    remote_prefix: str
    local_prefix: str


@dataclass(frozen=True)
class SourceCache:
    """A file missing from `directory` is downloaded from `mirror`, unless `mirror` is None."""

    directory: Path
    mirror: str | None

    def fetch_file(self, origin: Origin, name: str) -> Path:
        path = self.directory / origin.local_prefix / name
        if not path.is_file():
            if self.mirror is None:
                raise SourceError(f"{path} is missing. It is {origin.remote_prefix}{name} in {origin.repo}.")
            url = f"{self.mirror.rstrip('/')}/{origin.repo}/{origin.commit}/{origin.remote_prefix}{name}"
            write_atomically(path, _download_url(url))
        return path


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file and rename it, so an interrupted write leaves `path` unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.part")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def _download_url(url: str) -> bytes:
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except (HTTPError, HTTPException) as error:
        raise SourceError(f"Cannot download {url}: {error}") from error
    except (OSError, ValueError) as error:
        raise HostUnreachableError(f"Cannot reach {url}: {error}. With no network, pass --source.") from error
