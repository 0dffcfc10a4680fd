"""Uploaded files, stored whole or in parts, and named by a digest of their bytes."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

from typicality.core.multipart import PartManifest, compute_multipart_id
from typicality.errors import CorruptError, NotFoundError
from typicality_service.store.backends.base import ObjectStore

UPLOAD_ID_PATTERN = r"[0-9a-f]{64}(-[0-9]{1,5})?(\.[a-z0-9]{1,12}){1,2}"
CONCURRENT_PART_COUNT = 4  # when an upload is opened


class UploadInfo(TypedDict):
    """The stored record of an upload. `size` is in bytes, and `shape` is None except for a .npy file."""

    id: str
    size: int
    shape: list[int] | None


class UploadStore:
    """An upload's id is its digest and its format, as in `9f86...0a08.npy`. Its record is written last.

    A multipart upload has a manifest and one object per part, which are concatenated only in the reader's
    local copy. All are under the upload's id, so garbage collection treats abandoned parts like any upload.
    """

    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        self.object_store = object_store
        self.prefix = prefix

    def add(self, path: Path, record: UploadInfo) -> None:
        """Store the validated temporary file at `path`."""
        with self.object_store.translate_storage_errors():
            self.object_store.put_file(path, self._get_data_key(record["id"]))
        self.touch(record)

    def add_manifest(self, manifest: PartManifest) -> str:
        """Start or resume a multipart upload, and return its id."""
        id = compute_multipart_id(manifest)
        self.object_store.write_json(self._get_manifest_key(id), manifest)
        return id

    def add_part(self, path: Path, id: str, index: int) -> None:
        """Store the verified temporary file at `path` as part `index`, unless that part is stored."""
        key = self._get_data_key(id, index)
        if not self._has_object(key):
            with self.object_store.translate_storage_errors():
                self.object_store.put_file(path, key)

    def list_missing_parts(self, id: str, part_count: int) -> list[int]:
        keys = self.object_store.list_modification_times(f"{self.prefix}/{id}")
        return [index for index in range(part_count) if self._get_data_key(id, index) not in keys]

    def touch(self, record: UploadInfo) -> None:
        """Write the record, which commits the upload and updates the time that garbage collection reads."""
        self.object_store.write_json(self._get_record_key(record["id"]), record)

    def get_record(self, id: str) -> UploadInfo:
        """Return the upload's record, or raise NotFoundError if it is missing or corrupt."""
        if re.fullmatch(UPLOAD_ID_PATTERN, id):
            record: UploadInfo | None = self.object_store.read_if_valid(self._get_record_key(id))
            if record:
                return record
        raise NotFoundError(f"there is no upload {id!r}")

    def get_manifest(self, id: str) -> PartManifest:
        """Return a multipart upload's manifest, or raise NotFoundError if it is missing or corrupt."""
        if re.fullmatch(UPLOAD_ID_PATTERN, id):
            manifest: PartManifest = self.object_store.read_if_valid(self._get_manifest_key(id))
            with suppress(KeyError, TypeError):
                if compute_multipart_id(manifest) == id:
                    return manifest
        raise NotFoundError(f"there is no multipart upload {id!r}")

    def delete(self, id: str) -> None:
        self.object_store.delete(self._get_record_key(id))
        self.object_store.delete_all(f"{self.prefix}/{id}")

    @contextmanager
    def open_upload(self, id: str) -> Iterator[Path]:
        """Yield a verified local copy. What is corrupt is deleted, so that it can be uploaded again."""
        self.get_record(id)
        digest, _, format = id.partition(".")
        with self.object_store.temporary_path(suffix=f".{format}") as path:
            with self.object_store.translate_storage_errors():
                if "-" in digest:
                    is_valid = self._concatenate_parts(id, path)
                else:
                    is_valid = self._fetch_object(self._get_data_key(id), digest, path)
            if not is_valid:
                self.get_record(id)  # raises NotFoundError after a concurrent delete
                self.object_store.delete(self._get_record_key(id))
                raise CorruptError(f"the upload {id} is corrupt in the store; upload it again")
            yield path

    @contextmanager
    def open_part(self, id: str, manifest: PartManifest, index: int) -> Iterator[Path | None]:
        """Yield a verified local copy of part `index`, or None if it is missing or corrupt."""
        with self.object_store.temporary_path() as path, self.object_store.translate_storage_errors():
            is_valid = self._fetch_object(self._get_data_key(id, index), manifest["parts"][index], path)
            yield path if is_valid else None

    def _concatenate_parts(self, id: str, path: Path) -> bool:
        """Write the parts to `path`, and return whether all were valid."""
        try:
            manifest = self.get_manifest(id)
        except NotFoundError:
            return False
        path.touch()
        with ThreadPoolExecutor(CONCURRENT_PART_COUNT) as pool:
            copy_part = partial(self._copy_part, id, manifest, path)
            # The list checks every part, so that one more upload replaces all that are corrupt.
            return all(list(pool.map(copy_part, range(len(manifest["parts"])))))

    def _copy_part(self, id: str, manifest: PartManifest, path: Path, index: int) -> bool:
        with self.open_part(id, manifest, index) as part_path:
            if part_path is None:
                return False
            with part_path.open("rb") as source, path.open("r+b") as target:
                target.seek(index * manifest["part_size"])
                shutil.copyfileobj(source, target)
        return True

    def _fetch_object(self, key: str, expected_digest: str, path: Path) -> bool:
        """Copy the object at `key` to `path`, and return whether it is valid. A corrupt one is deleted."""
        try:
            self.object_store.get_file(key, path)
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == expected_digest:
                    return True
        except FileNotFoundError:
            if self._has_object(key):
                raise  # the missing path is the local copy's
        else:
            self.object_store.delete(key)
        return False

    def _has_object(self, key: str) -> bool:
        return key in self.object_store.list_modification_times(key.rpartition("/")[0])

    def _get_data_key(self, id: str, part_index: int | None = None) -> str:
        # Each part has its own prefix, so that `_has_object` lists one key and not all parts.
        return f"{self.prefix}/{id}/data" if part_index is None else f"{self.prefix}/{id}/{part_index}/data"

    def _get_manifest_key(self, id: str) -> str:
        return f"{self.prefix}/{id}/parts.json"

    def _get_record_key(self, id: str) -> str:
        return f"{self.prefix}/{id}/record.json"
