"""Array conversion, chunked reading and .npy streaming."""

import io
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from typicality.core.hashing import digest_array, digest_json, to_canonical_layout
from typicality.core.resources import get_cpu_count
from typicality.core.types import Array
from typicality.core.validation import check_finite, format_row_indices
from typicality.errors import InputError, TooLargeError

# Enters every dataset's digest: changing it changes the ids of all uploads and indexes.
CHUNK_VALUES = 2**21
MAX_ROWS = 2**31 - 1
LARGE_BYTES = 2**28  # above this size, the pages of a memory map are released after reading
CHUNK_BYTES = 2**20


def read_npy(path: str | os.PathLike[str]) -> Array:
    """Memory-map a .npy file, read-only. Pickled objects are rejected."""
    try:
        return np.asarray(np.lib.format.open_memmap(Path(path).expanduser(), mode="r"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # numpy's header parser raises several exception types
        raise InputError(f"the file is not a complete .npy array without pickled objects: {error}") from error


def as_array(value: Any, name: str) -> Array:
    """Convert an array, a torch tensor, nested lists or a .npy path to numpy. `name` is for errors."""
    if isinstance(value, str | os.PathLike):
        return read_npy(value)
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked values; fill or drop them")
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if value.is_floating_point() and value.element_size() < 4:
                value = value.float()  # numpy has no bfloat16
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is ragged: its rows differ in length or shape") from error
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as a dense array: {error}") from error


def to_python_value(value: Any) -> Any:
    """Convert arrays, tensors and paths to built-in types, and every kind of missing value to None."""
    if isinstance(value, (str, int)) or value is None or (type(value) is float and value == value):
        return value  # the fast path, for most values of a large table
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "mM":
        return None if value.ndim == 0 and np.isnat(value) else value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [to_python_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return {to_python_value(item) for item in value}
    if isinstance(value, Mapping):
        return {key: to_python_value(item) for key, item in value.items()}
    return None if type(value).__name__ in ("NAType", "NaTType") else value  # pandas' missing values


def _find_shared_mmap(array: Any) -> mmap.mmap | None:
    """Return the memory map that backs `array`, if any.

    A copy-on-write map is excluded, because releasing its pages would discard its changes.
    """
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_shared = isinstance(array, np.memmap) and array.mode != "c"
    return array.base if is_shared and hasattr(array.base, "madvise") else None


class ChunkedArray:
    """Numeric rows, read in chunks so that a memory-mapped file is never copied in full.

    The first axis indexes the rows and the others are flattened: images of shape (n, h, w, c) have
    h * w * c features, and a 1-D array is one column.
    """

    def __init__(self, data: Any) -> None:
        array = as_array(data, "the data")
        if array.ndim == 0:
            raise InputError(f"the data must be a dense array of rows, not a {type(data).__name__}")
        if array.size == 0:
            raise InputError(f"the data is empty: its shape is {array.shape}")
        if array.dtype == object:
            array = as_array(array.tolist(), "the data")
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise InputError(f"the data must be real numbers of at most 64 bits, not {array.dtype}")
        if len(array) > MAX_ROWS:
            raise TooLargeError(f"the data may have at most {MAX_ROWS:,} rows, not {len(array):,}")
        self.array = array[:, None] if array.ndim == 1 else array
        self.shape: tuple[int, ...] = self.array.shape
        self.dtype: np.dtype[Any] = array.dtype.newbyteorder("<")
        self.feature_count = math.prod(self.shape[1:])
        self._mmap = _find_shared_mmap(array) if array.nbytes > LARGE_BYTES else None

    def __len__(self) -> int:
        return self.shape[0]

    def get_chunk_slices(self) -> list[slice]:
        """Return slices that partition the rows. They depend only on the shape, not on the storage."""
        chunk_rows = max(1, CHUNK_VALUES // self.feature_count)
        return [slice(start, min(start + chunk_rows, len(self))) for start in range(0, len(self), chunk_rows)]

    def read(self, rows: slice | Array) -> Array:
        """Return `rows` as a C-ordered, little-endian 2-D array."""
        if self._mmap:  # release the pages read so far; they stay in the kernel's page cache
            self._mmap.madvise(mmap.MADV_DONTNEED)
        return to_canonical_layout(self.array[rows]).reshape(-1, self.feature_count)

    @cached_property
    def digest(self) -> str:
        """A hash of the shape, dtype and values."""
        return digest_json([self.shape, self._map_chunks(lambda chunk: digest_array(self.read(chunk)))])

    def check_finite(self) -> None:
        """Raise InputError, listing the rows, if any value is NaN or infinite."""
        if self.dtype.kind != "f":
            return
        rows = np.concatenate(self._map_chunks(self._find_non_finite_rows))
        if len(rows):
            raise InputError(f"the data has NaN or infinity in {format_row_indices(rows)} (counting from 0)")

    def _find_non_finite_rows(self, chunk: slice) -> Array:
        return np.flatnonzero(~np.isfinite(self.read(chunk)).all(axis=1)) + int(chunk.start)

    def _map_chunks[T](self, function: Callable[[slice], T]) -> list[T]:
        with ThreadPoolExecutor(min(8, get_cpu_count())) as pool:
            return list(pool.map(function, self.get_chunk_slices()))


def as_vectors(data: Any) -> Array:
    """Convert `data` to finite floats of shape (row_count, feature_count)."""
    rows = ChunkedArray(data)
    vectors = rows.read(slice(None)).astype(np.result_type(rows.dtype, np.float32), copy=False)
    check_finite("the vectors are", np.isfinite(vectors).all(axis=1))
    return vectors


def as_mask(high: Any, row_count: int) -> Array:
    """Convert `high`, row indices or a boolean mask, to a boolean mask of shape (row_count,)."""
    array = as_array(high, "high")
    if array.dtype == bool and array.shape == (row_count,):
        return array
    if array.ndim != 1 or array.dtype.kind not in "iu" or ((array < 0) | (array >= row_count)).any():
        raise InputError(
            f"high must be row indices from 0 to {row_count - 1}, or a mask of {row_count} booleans"
        )
    mask = np.zeros(row_count, bool)
    mask[array] = True
    if mask.sum() < len(array):
        raise InputError("high lists a row more than once")
    return mask


def iter_npy_bytes(dtype: np.dtype[Any], shape: tuple[int, ...], chunks: Iterable[Array]) -> Iterator[bytes]:
    """Stream a .npy file of the concatenated C-ordered `chunks`, without holding all of it in memory."""
    header = io.BytesIO()
    descr = np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    yield header.getvalue()
    for chunk in chunks:
        flat = chunk.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), CHUNK_BYTES):
            yield flat[start : start + CHUNK_BYTES].tobytes()


def compute_ramp(value: Array | float, ends: tuple[float, float]) -> Array:
    """Interpolate linearly from 0 at `ends[0]` to 1 at `ends[1]`, and clip to that range."""
    fraction: Array = np.clip((value - ends[0]) / np.float64(ends[1] - ends[0]), 0, 1)
    return fraction
