"""The interface that a remote service and a store in this process have in common."""

import os
import warnings
from pathlib import Path
from typing import Any, Never, Protocol, TypedDict, Unpack

from typicality.core.progress import ProgressOption
from typicality.index import Index
from typicality.index.info import IndexInfo
from typicality.index.placement import Placement
from typicality.request.options import BuildOptions, ExtendOptions, PerRowValues, PlaceOptions


class IndexSummary(TypedDict):
    """One entry of a list of indexes. `info` is empty if the index's manifest is corrupt."""

    id: str
    names: list[str]
    info: IndexInfo | dict[str, Never]


class ArrayRecord(TypedDict):
    """The description of one stored array."""

    dtype: str
    shape: list[int]
    digest: str


class IndexRecord(TypedDict):
    """The description of a stored index, without the contents of its arrays."""

    id: str
    digest: str
    arrays: dict[str, ArrayRecord]
    info: IndexInfo


class Backend(Protocol):
    """Builds and holds indexes. `Client` implements it over REST, and `LocalBackend` in this process.

    `Client` documents the methods. A `reference` is an index's name or id.
    """

    def build(
        self,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[BuildOptions],
    ) -> Index: ...

    def extend(
        self,
        index: Index,
        data: Any,
        labels: PerRowValues = None,
        *,
        progress: ProgressOption = None,
        **options: Unpack[ExtendOptions],
    ) -> Index: ...

    def place(
        self, index: Index, data: Any, *, progress: ProgressOption = None, **options: Unpack[PlaceOptions]
    ) -> Placement: ...

    def index(self, reference: str) -> Index: ...

    def indexes(self) -> list[IndexSummary]: ...

    def inspect(self, reference: str) -> IndexRecord: ...

    def delete(self, reference: str) -> None: ...


def emit_build_warnings(index: Index, backend_file: str) -> None:
    """Emit the index's warnings, attributed to the first caller outside this package and `backend_file`."""
    package_prefix = f"{Path(__file__).parents[1]}{os.sep}"
    for message in index.info["warnings"]:
        warnings.warn(message, stacklevel=2, skip_file_prefixes=(package_prefix, backend_file))
