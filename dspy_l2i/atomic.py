"""Atomic writes: files are written to a staging directory, and replace their targets only if all of them can."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with stage_file(Path(path)) as staged_path:
        staged_path.write_text(text, encoding="utf-8")


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a staging path with the name of `path`, whose parent directory must exist."""
    if path.exists() and not path.is_file():  # a pipe or device cannot be replaced
        yield path
        return
    path.parent.stat()  # so that the error names the missing directory
    with stage_directory(path.parent) as staging_directory:
        yield staging_directory / path.name


@contextmanager
def stage_directory(directory: Path, obsolete_paths: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty staging directory, and move its files into `directory` if the block succeeds.

    `obsolete_paths` are deleted in the same transaction. No other file in `directory` is modified.
    """
    with ExitStack() as rollback, ExitStack() as cleanup:
        _create_directory(directory, rollback)
        staging_directory = _create_temporary_directory(directory, cleanup) / (directory.resolve().name or "root")
        staging_directory.mkdir()
        yield staging_directory
        replacements: dict[Path, Path | None] = dict.fromkeys(obsolete_paths)
        for source in sorted(staging_directory.rglob("*")):
            target = directory / source.relative_to(staging_directory)
            if source.is_dir():
                _create_directory(target, rollback)
            else:
                replacements.pop(target, None)
                target = target.resolve()
                replacements[target] = _prepare_replacement(source, target, cleanup)
        _replace_files(replacements, cleanup)
        rollback.pop_all()


def _create_directory(directory: Path, rollback: ExitStack) -> None:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"The path '{directory}' exists but is not a directory.")
    if not (directory := directory.resolve()).exists():
        _create_directory(directory.parent, rollback)
        directory.mkdir(exist_ok=True)
        rollback.callback(_remove_if_empty, directory)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _create_temporary_directory(parent: Path, cleanup: ExitStack) -> Path:
    return Path(cleanup.enter_context(TemporaryDirectory(prefix=".l2i-", dir=parent)))


def _prepare_replacement(source: Path, target: Path, cleanup: ExitStack) -> Path:
    """Move `source` to the file system of `target`, flush it, and give it the permissions of an in-place write."""
    replacement = _create_temporary_directory(target.parent, cleanup) / "new"
    if target.exists():
        target.open("ab").close()  # a rename would ignore that the target is read-only
        status = target.stat()
    else:
        replacement.touch()  # applies the umask, which safetensors does not
        status = replacement.stat()
    shutil.move(source, replacement)
    with replacement.open("ab") as file:
        os.fsync(file.fileno())
    with suppress(OSError, AttributeError):  # not every user, file system or platform can set an owner
        os.chown(replacement, status.st_uid, status.st_gid)
    with suppress(OSError):
        replacement.chmod(status.st_mode)
    return replacement


def _replace_files(replacements: dict[Path, Path | None], cleanup: ExitStack) -> None:
    """Replace each target, or delete it if its replacement is None. An error restores all earlier files."""
    with ExitStack() as rollback:
        for target, replacement in replacements.items():
            if not target.exists():
                rollback.callback(target.unlink, missing_ok=True)
            elif len(replacements) > 1:
                backup = _create_temporary_directory(target.parent, cleanup) / "old"
                try:
                    os.link(target, backup, follow_symlinks=False)
                except (OSError, NotImplementedError):
                    shutil.copy2(target, backup, follow_symlinks=False)
                rollback.callback(backup.replace, target)
            if replacement is None:
                target.unlink(missing_ok=True)
            else:
                replacement.replace(target)
        rollback.pop_all()
