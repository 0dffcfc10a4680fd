"""File operations that behave alike on POSIX and on Windows, and the cache directory."""

import atexit
import ntpath
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from typicality.errors import InputError

IS_WINDOWS = os.name == "nt"
SHARING_TIMEOUT_SECONDS = 5.0
SHARING_RETRY_SECONDS = 0.01

_pending_removals: set[Path] = set()


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)  # keep restrictive permissions
                yield file
                file.flush()
                os.fsync(file.fileno())
            retry_sharing_violations(lambda: temporary_path.replace(target))
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def retry_sharing_violations[Result](operation: Callable[[], Result]) -> Result:
    """Return `operation()`. On Windows, retry PermissionError for up to `SHARING_TIMEOUT_SECONDS`.

    Windows cannot replace or delete a file that is open, or open a file that is being replaced.
    """
    deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
    while IS_WINDOWS and time.monotonic() < deadline:
        with suppress(PermissionError):
            return operation()
        time.sleep(SHARING_RETRY_SECONDS)
    return operation()


def fsync_path(path: Path) -> None:
    """Flush a file or a directory to disk. Windows flushes only files, through a writable descriptor."""
    if IS_WINDOWS and path.is_dir():
        return
    descriptor = retry_sharing_violations(lambda: os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY))
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def join_posix_path(directory: Path, relative_path: str) -> Path:
    """Return the path of `relative_path`, whose segments are separated by slashes, under `directory`.

    Raises:
        InputError: Windows would read a segment as a drive, a device, several segments or another name.
    """
    if IS_WINDOWS and ("\\" in relative_path or ntpath.isreserved(f"./{relative_path}")):
        raise InputError(
            f"{relative_path!r:.300} is not a valid path on Windows, where a name cannot contain any of "
            '\\:*?"<>|, end with a dot or a space, or be a device such as NUL'
        )
    return directory / relative_path


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_temporary_path(path: Path) -> None:
    """Delete `path`, which must never be reused. If that fails, each later call and the exit retry it.

    Windows and NFS cannot delete a tree while an array still maps one of its files.
    """
    _pending_removals.add(path)
    _retry_pending_removals()


@atexit.register
def _retry_pending_removals() -> None:
    for path in _pending_removals.copy():
        with suppress(OSError):
            remove_path(path)
        if not os.path.lexists(path):
            _pending_removals.discard(path)


@contextmanager
def open_temporary_directory() -> Iterator[Path]:
    """Yield a new directory whose files may still be memory-mapped when the block exits."""
    path = Path(tempfile.mkdtemp())
    try:
        yield path
    finally:
        remove_temporary_path(path)


def get_cache_directory() -> Path:
    """Return the per-user cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "typicality"
