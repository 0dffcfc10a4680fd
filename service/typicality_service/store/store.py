"""One project's indexes, names, stages and uploads."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypedDict

from typicality.core.filesystem import get_cache_directory
from typicality.core.types import Array
from typicality.core.validation import check_name
from typicality.errors import CorruptError, InputError, NotFoundError
from typicality.index import Index, IndexInfo
from typicality_service.store.array_store import ArrayStore, Manifest
from typicality_service.store.backends.base import SHORT_RETRY_TIMEOUT, ObjectStore, get_timestamp
from typicality_service.store.backends.local import LocalObjectStore
from typicality_service.store.keys import PROJECTS_PREFIX, get_project_prefix, get_record_key
from typicality_service.store.leases import hold_lease
from typicality_service.store.names import NameStore
from typicality_service.store.uploads import UploadStore

DEFAULT_PROJECT = "default"


class IndexListing(TypedDict):
    """One item of `Store.list_summaries`. `info` is an `IndexInfo`, or empty if the manifest is corrupt."""

    id: str
    names: list[str]
    info: Mapping[str, Any]


def open_object_store(
    location: str | os.PathLike[str] | None = None,
    *,
    create: bool = True,
    retry_timeout: float = SHORT_RETRY_TIMEOUT,
) -> ObjectStore:
    """Open the store at `location`, else at TYPICALITY_STORE, else in the user's cache directory.

    On S3, each transient failure is retried for `retry_timeout` seconds.

    Raises:
        NotFoundError: `create` is False, and `location` is a local path that does not exist.
        ServiceError: `create` is True, and the S3 server is unreachable or ignores conditional puts.
    """
    must_exist = bool(location) and not create
    location = os.fspath(location or os.environ.get("TYPICALITY_STORE") or get_cache_directory() / "store")
    if location.startswith("s3://"):
        from typicality_service.store.backends.s3 import S3ObjectStore

        object_store = S3ObjectStore(location, retry_timeout)
        if create:
            object_store.check_conditional_puts()
        return object_store
    if "://" in location:
        raise InputError(f"a store is a directory or an s3:// URL, not {location}")
    if must_exist and not Path(location).expanduser().exists():
        raise NotFoundError(f"there is no store at {location}")
    return LocalObjectStore(location)


class Store:
    """One project's part of the store. Projects share no objects, so none can observe another's."""

    def __init__(self, object_store: ObjectStore, project: str = DEFAULT_PROJECT) -> None:
        self.object_store = object_store
        self.project = check_name(project)
        self.indexes = ArrayStore(object_store, get_project_prefix(project, "indexes"), durable=True)
        # Stages need no fsync: an index has its own copy of its arrays, and a build recomputes lost stages.
        self.stages = ArrayStore(object_store, get_project_prefix(project, "stages"), durable=False)
        self.names = NameStore(object_store, get_project_prefix(project, "names"))
        self.uploads = UploadStore(object_store, get_project_prefix(project, "uploads"))

    def register_project(self) -> None:
        """Record that the project exists. Garbage collection ignores unregistered directories."""
        key = get_record_key(PROJECTS_PREFIX, self.project)
        if not self.object_store.read_if_valid(key):
            self.object_store.write_json(key, {"created": get_timestamp()})

    def load_manifest(self, reference: str) -> Manifest[IndexInfo]:
        """Return the manifest of the index whose name or id is `reference`."""
        if manifest := self.indexes.load_manifest(self.names.resolve_reference(reference)):
            return manifest
        raise NotFoundError(f"there is no index {reference!r}")

    def load_index(self, reference: str) -> Index:
        """Return the index whose name or id is `reference`, verified against its manifest."""
        entry = self.indexes.read_entry(self.names.resolve_reference(reference))
        if not entry:
            raise NotFoundError(f"there is no index {reference!r}")
        manifest, arrays = entry
        return Index(manifest["id"], arrays, manifest["info"])

    def load_index_if_valid(self, id: str) -> Index | None:
        """Return the index, or None if it is missing or corrupt, or a pinned stage's manifest is.

        A corrupt index stays in the store until a build replaces it.
        """
        try:
            index = self.load_index(id)
        except CorruptError, NotFoundError:
            return None
        with suppress(CorruptError):
            if all(map(self.stages.load_manifest, index.info["kept"].values())):
                return index
        return None

    def load_pinned_stage(self, index: Index, role: str) -> dict[str, Array]:
        """Return the arrays of the stage `index.info["kept"][role]`, which new rows need."""
        key = index.info["kept"][role]
        try:
            if entry := self.stages.read_entry(key):
                return entry[1]
        except CorruptError:
            self.stages.delete(key)  # so that the next build recomputes it
        # Raises NotFoundError if the stage was collected after the index's deletion.
        self.load_manifest(index.id)
        raise CorruptError(
            f"stage {key!r} of index {index.id} is missing or corrupt, and place() and extend() need it; "
            "build the index again to repair it"
        )

    def list_summaries(self) -> list[IndexListing]:
        """List the project's indexes, oldest first."""
        targets = self.names.get_name_targets()
        listings: list[IndexListing] = []
        for id in self.object_store.list_names(self.indexes.prefix):
            info: Mapping[str, Any]
            try:
                info = self.load_manifest(id)["info"]
            except NotFoundError:
                continue
            except CorruptError:
                info = {}
            names = [name for name, target in targets.items() if target == id]
            listings.append({"id": id, "names": names, "info": info})
        return sorted(listings, key=lambda listing: listing["info"].get("created", ""))

    def delete(self, reference: str) -> None:
        """Delete an index and its names. If `reference` is one of several names, delete only that name."""
        targets = self.names.get_name_targets()
        if reference in self.names.list_names():
            id = targets.get(reference, "")  # a corrupt name has no target, but can still be deleted
        else:
            id = self.names.resolve_reference(reference)
            with suppress(CorruptError):
                self.load_manifest(id)  # raises NotFoundError for an unknown id
        names = [name for name, target in targets.items() if target == id]
        if reference != id and len(names) != 1:
            self.names.delete_names(reference)
        else:
            self.names.delete_names(*names)
            self.indexes.delete(id)

    def hold_build_lease(self, id: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
        """Hold the lease on building index `id`, calling `on_wait` while another process holds it."""
        return hold_lease(self.object_store, f"{get_project_prefix(self.project, 'leases')}/{id}", on_wait)

    def get_cached_index_id(self, request_digest: str) -> str | None:
        """Return the id that `cache_index_id` recorded, if any. That index may no longer exist."""
        id: str | None = self.object_store.read_if_valid(self._get_request_key(request_digest))
        return id

    def cache_index_id(self, request_digest: str, id: str) -> None:
        """Record that the request with `request_digest` produced index `id`."""
        self.object_store.write_json(self._get_request_key(request_digest), id, durable=False)

    def _get_request_key(self, request_digest: str) -> str:
        return get_record_key(get_project_prefix(self.project, "answers"), request_digest)
