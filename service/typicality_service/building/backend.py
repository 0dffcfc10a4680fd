"""The `Backend` that works directly on a store, in the caller's process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack, cast

from typicality.audit import AuditReport
from typicality.audit.auditor import run_audit
from typicality.core.progress import ProgressOption, open_progress_bar
from typicality.core.types import Array
from typicality.errors import NotFoundError
from typicality.index import Index
from typicality.index.info import IndexInfo
from typicality.index.placement import Placement
from typicality.request.backend import IndexRecord, IndexSummary, emit_build_warnings
from typicality.request.build_request import check_base_index, open_build_request
from typicality.request.options import BuildOptions, ExtendOptions, PerRowValues, PlaceOptions
from typicality_service.store.array_store import Manifest
from typicality_service.store.backends.base import LONG_RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT
from typicality_service.store.store import Store, open_object_store

if TYPE_CHECKING:
    from typicality_service.building.builder import Builder


def find_text_previews(store: Store, info: IndexInfo) -> Manifest:
    """Return the stage whose array "preview" has the start of each row's text, or raise `NotFoundError`."""
    manifest = store.stages.load_manifest(info["kept"].get("preview", "none"))
    if not manifest or len(manifest["arrays"]["preview"]["shape"]) != 2:
        raise NotFoundError("the index has no texts")
    return manifest


class LocalBackend:
    """The default project of the store at `location`. Only `build` creates a store that does not exist."""

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self.location = location

    def build(
        self,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[BuildOptions],
    ) -> Index:
        with (
            open_build_request(data, labels, options) as request,
            self._open_builder(progress, create_store=True) as builder,
        ):
            index = builder.build(request)
        emit_build_warnings(index, __file__)
        return index

    def extend(
        self,
        index: Index,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[ExtendOptions],
    ) -> Index:
        with (
            open_build_request(data, labels, options, base=check_base_index(index)) as request,
            self._open_builder(progress) as builder,
        ):
            return builder.extend(request)

    def place(
        self, index: Index, data: Any, *, progress: ProgressOption = None, **options: Unpack[PlaceOptions]
    ) -> Placement:
        with (
            open_build_request(data, None, options, base=check_base_index(index), append=False) as request,
            self._open_builder(progress) as builder,
        ):
            return builder.place(request)

    def audit_index(
        self,
        index: Index,
        test_data: Any = None,
        probabilities: Any = None,
        *,
        losses: Any = None,
        progress: ProgressOption = None,
        **options: Unpack[PlaceOptions],
    ) -> AuditReport:
        return run_audit(lambda: self, index, test_data, probabilities, losses, progress, options)

    def index(self, reference: str) -> Index:
        return self._open_store().load_index(reference)

    def indexes(self) -> list[IndexSummary]:
        return cast(list[IndexSummary], self._open_store().list_summaries())

    def inspect(self, reference: str) -> IndexRecord:
        return cast(IndexRecord, self._open_store().load_manifest(reference))

    def delete(self, reference: str) -> None:
        self._open_store().delete(reference)

    def _load_text_previews(self, index_id: str) -> Array:
        store = self._open_store()
        return store.stages.read_array(
            find_text_previews(store, store.load_manifest(index_id)["info"]), "preview"
        )

    def _open_store(self, *, create: bool = False, retry_timeout: float = SHORT_RETRY_TIMEOUT) -> Store:
        return Store(open_object_store(self.location, create=create, retry_timeout=retry_timeout))

    @contextmanager
    def _open_builder(self, progress: ProgressOption, *, create_store: bool = False) -> Iterator[Builder]:
        # Imported here, so that the methods that only read the store do not load the stages and readers.
        from typicality_service.building.builder import Builder
        from typicality_service.limits import Limits

        with open_progress_bar(progress) as on_progress:
            limits = Limits.from_environment(is_service=False)
            store = self._open_store(create=create_store, retry_timeout=LONG_RETRY_TIMEOUT)
            yield Builder(store, on_progress, limits)
