"""The client's on-disk cache of downloaded indexes."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from typicality.core.filesystem import get_cache_directory
from typicality.errors import InputError, TypicalityError
from typicality.index import Index

LOCK_TIMEOUT = 3600  # seconds to wait for another process's download


class IndexCache:
    """Stores each index as `<index key>.npz`, and for each request key a file that holds an index key."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        directory = directory or os.environ.get("TYPICALITY_CACHE") or get_cache_directory() / "client"
        self.directory = Path(directory).expanduser()

    def lookup_path(self, request_key: str) -> Path | None:
        """Return the path of the index that was last downloaded for `request_key`, if it is cached."""
        with suppress(OSError, ValueError):
            index_key = (self.directory / request_key).read_text()
            path = self.directory / f"{index_key}.npz"
            if path.is_file():
                return path
        return None

    def get_or_download(
        self, index_key: str, request_keys: Iterable[str], download: Callable[[], Index]
    ) -> Index:
        """Return the index cached as `index_key`, and record it as the result of each of `request_keys`.

        If it is missing or corrupt, only one of several concurrent processes calls `download`.
        """
        from filelock import FileLock  # imported here to keep `import typicality` fast

        path = self.directory / f"{index_key}.npz"
        with ExitStack() as stack:
            with self._warn_on_write_error():
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Only the operating system's lock is certain to be released when its holder is killed.
                lock = FileLock(path.with_suffix(".lock"), LOCK_TIMEOUT, fallback_to_soft=False)
                stack.enter_context(lock)
            try:
                index = Index.load(path)
            except TypicalityError:
                index = download()
                with self._warn_on_write_error():
                    index.save(path)
            with self._warn_on_write_error():
                for request_key in request_keys:
                    (self.directory / request_key).write_text(index_key)
        return index

    @contextmanager
    def _warn_on_write_error(self) -> Iterator[None]:
        """The cache is optional: a read-only home directory must not stop training."""
        try:
            yield
        except (OSError, InputError) as error:
            warnings.warn(f"cannot cache the index in {self.directory}: {error}", stacklevel=1)
