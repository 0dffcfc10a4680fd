"""The interface of an object storage backend."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from typicality.core.filesystem import remove_temporary_path
from typicality.errors import CorruptError, ServiceError

if TYPE_CHECKING:
    from zarr.abc.store import Store as ZarrStore

# For how many seconds a transient failure is retried.
SHORT_RETRY_TIMEOUT = 3.0  # for a caller that is waiting for a response, or that repeats the call itself
LONG_RETRY_TIMEOUT = 120.0  # for a build, which would lose its work


class ObjectStore(ABC):
    """The objects under one directory or S3 prefix. Every write is atomic.

    Attributes:
        location: The directory's absolute path, or the s3:// URL.
        temporary_directory: The local directory for temporary files.
        poll_seconds: The interval at which to poll a key.
        min_write_interval: The minimum number of seconds between periodic writes to one key.
        storage_errors: The exception types that indicate a failure of the backend.
    """

    location: str
    temporary_directory: Path
    poll_seconds: float
    min_write_interval = 0.0
    storage_errors: tuple[type[Exception], ...] = (OSError,)

    def with_retry_timeout(self, seconds: float) -> Self:
        """Return a view of this store that retries for `seconds`, instead of `SHORT_RETRY_TIMEOUT`."""
        return self  # a file system's errors are not transient

    @contextmanager
    def translate_storage_errors(self, summary: str = "the store failed") -> Iterator[None]:
        """Raise ServiceError for any of `storage_errors`, such as a full disk or an outage."""
        try:
            yield
        except self.storage_errors as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise ServiceError(f"{summary}: {cause}") from error

    def read_bytes(self, key: str) -> bytes | None:
        """Return the object at `key`, or None if it does not exist. Other I/O errors raise ServiceError."""
        with self.translate_storage_errors(), suppress(FileNotFoundError):
            return self._get_object(key)
        return None

    def read_json(self, key: str) -> Any:
        """Return the JSON object or string at `key`, or None if absent. Other content raises CorruptError."""
        content = self.read_bytes(key)
        if content is None:
            return None
        with suppress(ValueError):
            value = json.loads(content)
            if isinstance(value, dict | str):
                return value
        raise CorruptError(f"the stored record {key} is corrupt")

    def read_if_valid(self, key: str) -> Any:
        """Like `read_json`, but return None for a corrupt record."""
        with suppress(CorruptError):
            return self.read_json(key)
        return None

    def write_json(self, key: str, value: Any, *, replace: bool = True, durable: bool = True) -> bool:
        """Store a JSON value, and return whether it was written.

        With `replace=False` this is put-if-absent. It may also return True if the key already held an equal
        value, because S3's response to a retry is the same. With `durable=False` a power failure may lose
        the write.
        """
        with self.translate_storage_errors():
            return self._put_object(key, json.dumps(value).encode(), replace, durable)

    @contextmanager
    def temporary_path(self, suffix: str = "") -> Iterator[Path]:
        """Yield a unique path for a temporary file or directory, and delete it after the block."""
        with self.translate_storage_errors():
            self.temporary_directory.mkdir(mode=0o700, exist_ok=True)
        path = self.temporary_directory / (uuid.uuid4().hex + suffix)
        try:
            yield path
        finally:
            remove_temporary_path(path)

    @abstractmethod
    def _get_object(self, key: str) -> bytes: ...

    @abstractmethod
    def _put_object(self, key: str, data: bytes, replace: bool, durable: bool) -> bool: ...

    @abstractmethod
    def put_file(self, path: Path, key: str) -> None:
        """Store the temporary file at `path` as the object at `key`. The file may be moved."""

    @abstractmethod
    def get_file(self, key: str, path: Path) -> None:
        """Copy the object at `key` to `path`. The copy stays valid if the object is deleted."""

    @abstractmethod
    def open_zarr_store(self, prefix: str) -> ZarrStore:
        """Return a zarr store rooted at `prefix`, for `zarr.create_array`."""

    @abstractmethod
    def flush(self, prefix: str) -> None:
        """Make what zarr wrote under `prefix` durable against a power failure."""

    @abstractmethod
    def list_names(self, prefix: str) -> list[str]:
        """Return the sorted names, without suffix, of the .json objects directly under `prefix`."""

    @abstractmethod
    def list_modification_times(self, prefix: str) -> dict[str, float]:
        """Return the modification time, in Unix seconds, of every key under `prefix`."""

    @abstractmethod
    def delete(self, *keys: str) -> None:
        """Delete the objects at `keys`, ignoring missing ones."""

    @abstractmethod
    def delete_all(self, prefix: str) -> None:
        """Delete every object under `prefix`."""


def get_timestamp() -> str:
    """Return the current UTC time in the ISO 8601 form that records use."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
