"""Build, extend and load indexes in this process. These calls need the full `typicality` package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from typicality.audit import AuditReport
from typicality.audit.auditor import AuditBackend, run_audit
from typicality.core.progress import ProgressOption
from typicality.core.types import Array
from typicality.errors import ServiceNotInstalledError
from typicality.index import Index
from typicality.index.placement import Placement
from typicality.request.options import BuildOptions, ExtendOptions, PerRowValues, PlaceOptions

StoreLocation = str | os.PathLike[str] | None


def build(
    data: Any,
    labels: PerRowValues = None,
    *,
    store: StoreLocation = None,
    progress: ProgressOption = None,
    **options: Unpack[BuildOptions],
) -> Index:
    """Build the index of a dataset, or load it from the store if it was built before.

    Args:
        data: An array or tensor whose first axis is the row axis; a table, sparse matrix, dataset or list
            of strings; or the path of a file or directory, a glob, or a list of files.
        labels: One class, regression target, vector or label set per row, or the name of their column.
            None or NaN marks an unlabelled row.
        store: A directory or s3:// URL. Defaults to TYPICALITY_STORE, or else to the user's cache directory.
        progress: Whether to draw a progress bar, or a function to call with the name of the current stage
            and its completed fraction. None draws a bar in a terminal or a notebook.
        **options: `ids`, one key per row or the name of their column; `name`, under which `fetch` finds the
            index; `overwrite`, to reassign a `name` that refers to an index of different data; and the
            fields of `BuildParams` and `ReadOptions`.

    Returns:
        The index, which is also saved in the store.

    Raises:
        InputError: An option is unknown or invalid, or the data, labels or ids cannot be used.
        TooLargeError: The data exceeds a limit, or the build would not fit in memory.
        ConflictError: `name` refers to an index of different data, and `overwrite` is not set.
        ServiceError: The store cannot be reached or written.

    Example:
        >>> index = typicality.build(X, labels=y, name="digits", gamma=0.3)
    """
    return _open_backend(store).build(data, labels, progress=progress, **options)


def extend(
    index: Index,
    data: Any,
    labels: PerRowValues = None,
    *,
    store: StoreLocation = None,
    progress: ProgressOption = None,
    **options: Unpack[ExtendOptions],
) -> Index:
    """Build a new index with the rows of `index`, followed by the rows of `data`.

    The existing rows keep their row indices and embedding coordinates, and `index` is not modified.

    Args:
        index: The index to extend. Its build parameters apply.
        data: The new rows, in any form that `build` accepts, with the same features as `index`.
        labels: The labels of the new rows, required if and only if `index` has labels. For a table or an
            archive, defaults to the column that `index` used.
        store: The store that holds `index`. The default is as in `build`.
        progress: As in `build`.
        **options: `ids`, `name`, `overwrite` and the fields of `ReadOptions`, as in `build`.

    Returns:
        The extended index, which is also saved in the store.

    Raises:
        InputError: `index` is a subset, an option is invalid, or the new features, labels or ids do not
            match those of `index`.
        NotFoundError: The store does not hold `index`.
        ConflictError: `name` refers to an index of different data, and `overwrite` is not set.

    Example:
        >>> extended = typicality.extend(index, X_new, labels=y_new)
    """
    return _open_backend(store).extend(index, data, labels, progress=progress, **options)


def place(
    index: Index,
    data: Any,
    *,
    store: StoreLocation = None,
    progress: ProgressOption = None,
    **options: Unpack[PlaceOptions],
) -> Placement:
    """Compute the density, nearest neighbours and embedding of new rows, without adding them to `index`.

    Args:
        index: The index to score the rows against.
        data: The new rows, in any form that `build` accepts, with the same features as `index`.
        store: The store that holds `index`. The default is as in `build`.
        progress: As in `build`.
        **options: `ids` and the fields of `ReadOptions`, as in `build`.

    Returns:
        Arrays with one entry per new row.

    Raises:
        InputError: `index` is a subset, an option is invalid, or the features do not match those of `index`.
        NotFoundError: The store does not hold `index`.

    Example:
        >>> outliers = typicality.place(index, X_new).nearest > 3
    """
    return _open_backend(store).place(index, data, progress=progress, **options)


def audit_index(
    index: Index,
    test_data: Any = None,
    probabilities: Any = None,
    *,
    losses: Any = None,
    store: StoreLocation = None,
    progress: ProgressOption = None,
    **options: Unpack[PlaceOptions],
) -> AuditReport:
    """Find an index's wrong labels, duplicates and outliers, and the test rows that repeat its rows.

    Args:
        index: The index to audit.
        test_data: Held-out rows to check for leakage, in any form that `place` accepts.
        probabilities: A model's predictions for the index's rows, preferably out of fold, with one column per
            class in sorted order, per label, or per regression target. They improve the label errors.
        losses: A model's mean training loss on each row, or NaN. They improve the label errors' ranking.
        store: The store that holds `index`, which `test_data` and the findings' texts need. The default is as
            in `build`.
        progress: As in `build`.
        **options: `ids` and the fields of `ReadOptions`, for reading `test_data`.

    Returns:
        The findings.

    Raises:
        InputError: `test_data`, `probabilities` or `losses` do not match `index`, or `index` is a subset and
            there is `test_data`.
        NotFoundError: There is `test_data`, and the store does not hold `index`.

    Example:
        >>> report = typicality.audit_index(index, test_data=X_test)
    """
    return run_audit(lambda: _open_backend(store), index, test_data, probabilities, losses, progress, options)


def fetch(reference: str, *, store: StoreLocation = None) -> Index:
    """Load an index from a store.

    Args:
        reference: The index's name or id.
        store: The store that holds the index. The default is as in `build`.

    Returns:
        The index, verified against its stored digests.

    Raises:
        NotFoundError: The store or the index does not exist.
        CorruptError: The stored index fails verification.

    Example:
        >>> index = typicality.fetch("digits")
    """
    return _open_backend(store).index(reference)


def search_neighbours(vectors: Array, seed: int) -> tuple[Array, Array]:
    """Return each row's nearest rows, and an order in which similar rows are adjacent. Uses no store."""
    with _require_service_package():
        from typicality_service.building import neighbour_search
    return neighbour_search.search_neighbours(vectors, seed)


def _open_backend(store: StoreLocation) -> AuditBackend:
    with _require_service_package():
        from typicality_service.building.backend import LocalBackend
    return LocalBackend(store)


@contextmanager
def _require_service_package() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ServiceNotInstalledError(
            f"building or loading an index in this process needs the full typicality package ({error}); "
            "with only typicality-client installed, use typicality.Client(url)"
        ) from error
