"""Sets of arrays as zarr v3 groups, each committed by a manifest."""

import math
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any, TypedDict, cast

import numpy as np
import zarr

from typicality.core.hashing import digest_array, digest_json, to_canonical_layout
from typicality.core.types import Array
from typicality.errors import CorruptError, NotFoundError, ServiceError
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.keys import get_record_key

FORMAT = 1
CHUNK_BYTES = 2**23
HASH_THREAD_COUNT = 4  # hashing an array takes longer than writing it
READ_THREAD_COUNT = 8  # each fetches one chunk at a time
ACCESS_MARKER = "used"  # an object whose modification time is the entry's last use


class ArrayDescription(TypedDict):
    dtype: str
    shape: list[int]
    digest: str


class Manifest[Info = Any](TypedDict):
    """The record that commits an entry. Its stored form also has a "checksum" of these keys.

    Attributes:
        format: The version of the store's format.
        id: The entry's key.
        digest: The digest of all arrays, as `Index.digest` computes it.
        group: The path of the entry's zarr group, relative to the prefix.
        arrays: The description of each array, by name.
        info: An `IndexInfo`, or a stage's metadata.
    """

    format: int
    id: str
    digest: str
    group: str
    arrays: dict[str, ArrayDescription]
    info: Info


class ArrayStore:
    """Entries under one prefix. An entry exists once `<key>.json` does, and is replaced only if corrupt.

    Each writer writes its own group, `<key>/<random id>/`, so concurrent writers cannot mix their chunks.
    CorruptError means that stored bytes are missing or fail their digest. No other failure raises it.
    """

    def __init__(self, object_store: ObjectStore, prefix: str, *, durable: bool) -> None:
        self.object_store = object_store
        self.prefix = prefix
        self.durable = durable

    def load_manifest(self, key: str) -> Manifest | None:
        """Return the entry's manifest, or None if it was never committed."""
        manifest = self.object_store.read_json(get_record_key(self.prefix, key))
        if manifest is None:
            return None
        if not isinstance(manifest, dict) or manifest.pop("checksum", None) != digest_json(manifest):
            raise CorruptError(f"the manifest of {key} is corrupt; build it again to repair it")
        if manifest["format"] != FORMAT:
            raise ServiceError(
                f"{key} is stored in format {manifest['format']}; upgrade typicality to read it"
            )
        return cast(Manifest, manifest)

    def save_arrays(self, key: str, arrays: Mapping[str, Array], info: Mapping[str, Any]) -> Manifest:
        """Commit an entry unless a valid one exists, and return the committed manifest."""
        group = f"{key}/{uuid.uuid4().hex}"
        try:
            descriptions = self._write_group(f"{self.prefix}/{group}", arrays)
        except BaseException:
            self.object_store.delete_all(f"{self.prefix}/{group}")
            raise
        digest = digest_json({name: array["digest"] for name, array in descriptions.items()})
        manifest: Manifest = {
            "format": FORMAT,
            "id": key,
            "digest": digest,
            "group": group,
            "arrays": descriptions,
            "info": dict(info),
        }
        checksummed_manifest = {**manifest, "checksum": digest_json(manifest)}
        manifest_key = get_record_key(self.prefix, key)
        while not self.object_store.write_json(
            manifest_key, checksummed_manifest, replace=False, durable=self.durable
        ):
            existing = None
            try:
                existing = self.load_manifest(key)
                if not existing:
                    continue
                # The groups are equal if S3 accepted this writer's put, and a retry of it then failed.
                if existing["group"] != group:
                    for name in existing["arrays"]:
                        self.read_array(existing, name)
                    self.object_store.delete_all(f"{self.prefix}/{group}")
                return existing
            except NotFoundError:
                continue
            except CorruptError:
                self.object_store.write_json(manifest_key, checksummed_manifest, durable=self.durable)
                if existing:
                    self.object_store.delete_all(f"{self.prefix}/{existing['group']}")
                break
        return manifest

    def read_array(self, manifest: Manifest, name: str) -> Array:
        """Read one array and verify its digest. Raises NotFoundError if the entry has been deleted."""
        key = manifest["id"]
        expected = manifest["arrays"][name]
        array = self._read_chunks(f"{self.prefix}/{manifest['group']}/{name}", expected)
        if array is not None and digest_array(array) == expected["digest"]:
            return array
        # A delete or a repair changes the manifest before it removes chunks.
        current = self.load_manifest(key)
        if current and current["group"] == manifest["group"]:
            raise CorruptError(f"the array {name} of {key} is corrupt; build it again to repair it")
        if current and current["arrays"].get(name) == expected:
            return self.read_array(current, name)
        raise NotFoundError(f"{key} was {'replaced' if current else 'deleted'} during the read of {name}")

    def read_entry(self, key: str) -> tuple[Manifest, dict[str, Array]] | None:
        """Read the manifest and all arrays of one version of the entry, or None if it does not exist."""
        while manifest := self.load_manifest(key):
            with suppress(NotFoundError):
                return manifest, {name: self.read_array(manifest, name) for name in manifest["arrays"]}
        return None

    def touch(self, manifest: Manifest) -> None:
        """Update the entry's last-use time, which garbage collection reads."""
        self.object_store.write_json(f"{self.prefix}/{manifest['id']}/{ACCESS_MARKER}", None, durable=False)

    def delete(self, key: str) -> None:
        """Delete an entry, manifest first. A group that a running build is writing is not deleted."""
        try:
            manifest = self.load_manifest(key)
        except CorruptError:
            manifest = None
        self.object_store.delete(get_record_key(self.prefix, key), f"{self.prefix}/{key}/{ACCESS_MARKER}")
        if manifest:
            self.object_store.delete_all(f"{self.prefix}/{manifest['group']}")

    def _read_chunks(self, path: str, description: ArrayDescription) -> Array | None:
        """Read the array at `path`, or return None if a chunk is missing or has the wrong size.

        Chunks are equal-sized, uncompressed runs of rows, so the array is their concatenation. zarr's
        reader is not used: its exceptions do not distinguish invalid bytes from a failure of this process.
        """
        array = np.empty(description["shape"], description["dtype"])
        buffer = array.reshape(-1).view(np.uint8)
        if not array.size:
            return array

        def read_chunk(chunk_index: int) -> bytes:
            return self.object_store.read_bytes(f"{path}/c/{chunk_index}" + "/0" * (array.ndim - 1)) or b""

        first_chunk = read_chunk(0)
        chunk_size = len(first_chunk)
        if not chunk_size:
            return None
        offsets = range(0, array.nbytes, chunk_size)
        with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
            chunks = chain(
                [first_chunk], pool.map(read_chunk, range(1, len(offsets)), buffersize=READ_THREAD_COUNT)
            )
            for offset, chunk in zip(offsets, chunks, strict=True):
                if len(chunk) != chunk_size:
                    return None
                buffer[offset : offset + chunk_size] = np.frombuffer(chunk, np.uint8)[: array.nbytes - offset]
        return array

    def _write_group(self, path: str, arrays: Mapping[str, Array]) -> dict[str, ArrayDescription]:
        arrays = {name: to_canonical_layout(array) for name, array in arrays.items()}
        with ThreadPoolExecutor(HASH_THREAD_COUNT) as pool, self.object_store.translate_storage_errors():
            digests = pool.map(digest_array, arrays.values())
            self.object_store.write_json(
                f"{path}/zarr.json", {"zarr_format": 3, "node_type": "group"}, durable=False
            )
            for name, array in arrays.items():
                # Split the rows evenly, because zarr pads the last chunk to full size.
                chunk_count = 1 + array.nbytes // CHUNK_BYTES
                chunk_rows = max(1, math.ceil(len(array) / chunk_count))
                chunks = (chunk_rows, *(max(1, size) for size in array.shape[1:]))
                config: Any = {"write_empty_chunks": True}
                # A store rooted at the array keeps zarr from writing group records into every parent.
                root = self.object_store.open_zarr_store(f"{path}/{name}")
                zarr.create_array(root, data=array, chunks=chunks, compressors=None, config=config)
            if self.durable:
                self.object_store.flush(path)
        return {
            name: {"dtype": array.dtype.str, "shape": [*array.shape], "digest": digest}
            for (name, array), digest in zip(arrays.items(), digests, strict=True)
        }
