"""An object store in a local directory.

obstore is not used here: it never calls fsync, and its threads deadlock a process forked after a build.
"""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from zarr.storage import LocalStore

from typicality.core.filesystem import fsync_path, join_posix_path, remove_path, retry_sharing_violations
from typicality.errors import InputError
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.keys import TEMPORARY_PREFIX


class LocalObjectStore(ObjectStore):
    poll_seconds = 0.03

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(path).expanduser().resolve()
        self.location = str(self.root)
        self.temporary_directory = self.root / TEMPORARY_PREFIX
        if self.root.is_file():
            raise InputError(f"a store is a directory, and {path} is a file")
        with self.translate_storage_errors():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _get_object(self, key: str) -> bytes:
        return retry_sharing_violations(self._get_path(key).read_bytes)

    def _put_object(self, key: str, data: bytes, replace: bool, durable: bool) -> bool:
        with self.temporary_path() as path, suppress(FileExistsError):
            path.write_bytes(data)
            self.put_file(path, key, replace, durable)
            return True
        return False

    def put_file(self, path: Path, key: str, replace: bool = True, durable: bool = True) -> None:
        if durable:
            fsync_path(path)  # before the rename, or a power failure could leave an empty file at `key`
        target = self._get_path(key)
        target.parent.mkdir(parents=True, exist_ok=True)
        if replace:
            retry_sharing_violations(partial(path.replace, target))
        else:
            target.hardlink_to(path)  # raises FileExistsError atomically
        if durable:
            for parent in Path(key).parents:
                fsync_path(self.root / parent)

    def get_file(self, key: str, path: Path) -> None:
        path.hardlink_to(self._get_path(key))

    def open_zarr_store(self, prefix: str) -> LocalStore:
        return LocalStore(self._get_path(prefix))

    def flush(self, prefix: str) -> None:
        directory = self._get_path(prefix)
        with self.translate_storage_errors():
            for path in [*directory.rglob("*"), directory, directory.parent]:
                fsync_path(path)

    def list_names(self, prefix: str) -> list[str]:
        # Path.glob would report an unreadable directory as empty.
        with self.translate_storage_errors(), suppress(FileNotFoundError):
            return sorted(path.stem for path in self._get_path(prefix).iterdir() if path.suffix == ".json")
        return []

    def list_modification_times(self, prefix: str) -> dict[str, float]:
        modification_times = {}
        with self.translate_storage_errors():
            for parent, _, files in os.walk(self._get_path(prefix), onerror=_raise_unless_absent):
                for path in (Path(parent, name) for name in files):
                    with suppress(FileNotFoundError):
                        modification_times[path.relative_to(self.root).as_posix()] = path.stat().st_mtime
        return modification_times

    def delete(self, *keys: str) -> None:
        with self.translate_storage_errors():
            for key in keys:
                retry_sharing_violations(partial(self._get_path(key).unlink, missing_ok=True))

    def delete_all(self, prefix: str) -> None:
        remove_path(self._get_path(prefix))

    def _get_path(self, key: str) -> Path:
        return join_posix_path(self.root, key)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
