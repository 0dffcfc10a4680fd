"""An object store on S3."""

import copy
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import UnsupportedOperation
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self
from urllib.parse import unquote

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from typicality.errors import ServiceError
from typicality_service.store.backends.base import LONG_RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT, ObjectStore
from typicality_service.store.backends.s3_connection import get_connection
from typicality_service.store.backends.s3_requests import RequestSender
from typicality_service.store.backends.s3_zarr import ZarrWriter

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

CONDITIONAL_PUT_KEY = "_conditional_put"
DOWNLOAD_BUFFER_BYTES = 2**18


class S3ObjectStore(ObjectStore):
    poll_seconds = 0.2  # S3 charges for each read
    min_write_interval = 1.0  # Google Cloud Storage's limit for one key

    def __init__(self, url: str, retry_timeout: float = SHORT_RETRY_TIMEOUT) -> None:
        self.location = url.rstrip("/")
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        self._prefix = f"{unquote(prefix)}/" if prefix else ""
        self._sender = RequestSender(get_connection(), bucket, retry_timeout)
        with self.translate_storage_errors(), tempfile.TemporaryFile() as file:
            # Unlike os.getuid, this works on Windows. It is 0 there, where TEMP is per user.
            self._user_id = os.fstat(file.fileno()).st_uid
        self.temporary_directory = Path(tempfile.gettempdir()) / f"typicality-{self._user_id}"

    def with_retry_timeout(self, seconds: float) -> Self:
        view = copy.copy(self)
        view._sender = RequestSender(self._sender.connection, self._sender.bucket, seconds)
        return view

    @contextmanager
    def temporary_path(self, suffix: str = "") -> Iterator[Path]:
        directory = self.temporary_directory
        with self.translate_storage_errors():
            directory.mkdir(mode=0o700, exist_ok=True)
            status = directory.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != self._user_id:
                raise ServiceError(f"{directory} is not a directory that this user owns; set TMPDIR")
            directory.chmod(0o700)
        with super().temporary_path(suffix) as path:
            yield path

    def check_conditional_puts(self) -> None:
        """Raise ServiceError if a put-if-absent can replace an object. Runs once per process and location."""
        checked_locations = self._sender.connection.checked_locations
        if self.location in checked_locations:
            return
        is_present = self.read_bytes(CONDITIONAL_PUT_KEY) is not None
        # With read-only credentials no write can succeed, and reading must stay possible.
        with self.translate_storage_errors(), suppress(PermissionError):
            with suppress(UnsupportedOperation):
                if not is_present:
                    self._create_object(CONDITIONAL_PUT_KEY, uuid.uuid4().bytes)
                if not self._create_object(CONDITIONAL_PUT_KEY, uuid.uuid4().bytes):
                    checked_locations.add(self.location)
                    return
            raise ServiceError(
                f"the server of {self.location} does not honour conditional puts (If-None-Match: *), without "
                "which concurrent writers would overwrite each other; upgrade it, or use a directory"
            )

    def _get_object(self, key: str) -> bytes:
        return self._sender.send_request(partial(self._read_object, key=key))

    def _read_object(self, client: S3Store, key: str) -> bytes:
        return bytes(self._sender.open_object(client, self._prefix + key).bytes())

    def _put_object(self, key: str, data: bytes, replace: bool, durable: bool) -> bool:
        if replace:
            self._sender.send_request(
                lambda client: client.put(self._prefix + key, data, use_multipart=False)
            )
            return True
        self.check_conditional_puts()
        return self._create_object(key, data)

    def _create_object(self, key: str, data: bytes) -> bool:
        def put_if_absent(client: S3Store) -> bool:
            try:
                client.put(self._prefix + key, data, mode="create")
            except AlreadyExistsError:
                # This is a 412 or a 409. The object has `data` if an earlier attempt succeeded and its
                # response was lost. After a 409 it may be absent, and the put is retried.
                with suppress(FileNotFoundError):
                    return self._read_object(client, key) == data
                raise
            return True

        return self._sender.send_request(put_if_absent)

    def put_file(self, path: Path, key: str) -> None:
        chunk_size = max(2**23, path.stat().st_size // 9000)  # a multipart upload has at most 10,000 parts
        # Always the long timeout, because after a failure the file would have to be uploaded again.
        sender = self.with_retry_timeout(LONG_RETRY_TIMEOUT)._sender
        sender.send_request(lambda client: client.put(self._prefix + key, path, chunk_size=chunk_size))

    def get_file(self, key: str, path: Path) -> None:
        options: GetOptions = {}
        with path.open("wb") as file:
            while not self._sender.send_request(partial(self._resume_download, key, file, options)):
                pass

    def _resume_download(self, key: str, file: BinaryIO, options: GetOptions, client: S3Store) -> bool:
        """Append the rest of the object to `file`, and return whether it is complete.

        An interruption after some progress is no failure: obstore's timeout ends every long download.
        """
        offset = file.tell()
        if offset:
            options["range"] = {"offset": offset}
        response = self._sender.open_object(client, self._prefix + key, options)
        size = response.meta["size"]
        options["if_match"] = response.meta["e_tag"]  # so that two versions are never concatenated
        try:
            file.writelines(response.stream(DOWNLOAD_BUFFER_BYTES))
        except BaseError:
            if file.tell() == offset:
                raise
        return file.tell() == size

    def open_zarr_store(self, prefix: str) -> ZarrWriter:
        return ZarrWriter(
            read=lambda key: self.read_bytes(f"{prefix}/{key}"),
            write=lambda key, data: self._put_object(f"{prefix}/{key}", data, replace=True, durable=True),
        )

    def flush(self, prefix: str) -> None:
        """Do nothing, because an acknowledged S3 write is already durable."""

    def list_names(self, prefix: str) -> list[str]:
        with self.translate_storage_errors():
            listing = self._sender.send_request(
                lambda client: client.list_with_delimiter(self._prefix + prefix)
            )
        paths = [Path(item["path"]) for item in listing["objects"]]
        return sorted(path.stem for path in paths if path.suffix == ".json")

    def list_modification_times(self, prefix: str) -> dict[str, float]:
        with self.translate_storage_errors():
            items = self._list_objects(prefix)
        return {self._get_key(item): item["last_modified"].timestamp() for item in items}

    def list_sizes(self, key: str) -> dict[str, int]:
        """Return the size of each non-empty object under the prefix `key`, or else of the object `key`."""
        items = self._list_objects(key)
        with suppress(FileNotFoundError):
            items = items or [self._sender.send_request(lambda client: client.head(self._prefix + key))]
        return {self._get_key(item): item["size"] for item in items if item["size"]}

    def _list_objects(self, prefix: str) -> Sequence[ObjectMeta]:
        return self._sender.send_request(lambda client: client.list(self._prefix + prefix).collect())

    def _get_key(self, item: ObjectMeta) -> str:
        return item["path"].removeprefix(self._prefix)

    def delete(self, *keys: str) -> None:
        for key in keys:
            with self.translate_storage_errors(), suppress(FileNotFoundError):
                self._sender.send_request(partial(S3Store.delete, paths=self._prefix + key))

    def delete_all(self, prefix: str) -> None:
        self.delete(*self.list_modification_times(prefix))
