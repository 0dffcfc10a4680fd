"""Convert the `labels` of a request to a canonical array, which is what the client uploads.

The forms are independent of the task, and of the container that held the labels:

- One value per row, as from `as_labels`. A missing integer is UNLABELLED, a float NaN and a string "".
- A float matrix with at least two columns, and NaN for missing values.
- Label sets: a structured array whose field "items" is a padded row of integers or strings, and whose field
  "count" is the length of that row, or -1 if it is missing.
"""

import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from typicality.core.arrays import as_array, to_python_value
from typicality.core.labels import UNLABELLED, as_labels, is_whole
from typicality.core.strings import WIRE_DTYPE, is_text
from typicality.core.types import Array
from typicality.core.validation import format_row_indices
from typicality.errors import InputError

SET_FIELDS = ("count", "items")
# A .npy upload may contain NaN only in a field of this name, since features must be finite.
FLOAT_FIELDS = ("labels",)


def as_label_array(labels: Any, row_count: int | None = None, *, as_sets: bool = False) -> Array:
    """Return the canonical form of `labels`. With `as_sets`, lists of equal length are label sets too."""
    values = _load_values(labels)
    if isinstance(values, list):
        array = _convert_rows(values, as_sets=as_sets)
    elif is_label_sets(values):
        array = _convert_rows(list(unpack_label_sets(values)), as_sets=True)
    elif values.dtype.kind in "biuf":
        array = _convert_numbers(values)
    else:
        array = as_labels(values)
    if row_count is not None and len(array) != row_count:
        raise InputError(f"there are {len(array)} labels for {row_count} rows")
    return array


def is_label_sets(array: Array) -> bool:
    return array.dtype.names == SET_FIELDS and array.ndim == 1


def pack_label_sets(rows: Sequence[Collection[Any] | None]) -> Array:
    """Return the canonical form of one collection of integers or strings, or None, per row."""
    items = as_labels([item for row in rows for item in row or ()])
    if not is_text(items) and not is_whole(items):
        raise InputError("the rows of labels differ in length, so they must list integers or strings")
    items = items.astype(str if is_text(items) else np.int64)
    counts = np.array([-1 if row is None else len(row) for row in rows], np.int64)
    width = int(counts.max(initial=1))
    packed = np.zeros(len(rows), [("count", "<i8"), ("items", items.dtype, (width,))])
    packed["count"] = counts
    packed["items"][np.arange(width) < counts[:, None]] = items
    return packed


def unpack_label_sets(packed: Array) -> list[list[Any] | None]:
    """Invert `pack_label_sets`."""
    if packed["count"].dtype.kind != "i" or packed["count"].ndim != 1 or packed["items"].ndim != 2:
        raise InputError('label sets need an integer field "count" and a 1-D field "items"')
    rows = zip(packed["count"].tolist(), packed["items"].tolist(), strict=True)
    return [None if count < 0 else items[:count] for count, items in rows]


def wrap_missing_floats(array: Array) -> Array:
    """Return a C-ordered `array` in the form in which it can be uploaded."""
    if array.dtype.kind != "f" or not np.isnan(array).any():
        return array
    wrapped = np.empty(len(array), [(FLOAT_FIELDS[0], array.dtype, array.shape[1:])])
    wrapped[FLOAT_FIELDS[0]] = array
    return wrapped


def _load_values(labels: Any) -> Array | list[Any]:
    """Return an array of numbers or strings, or else a list with one Python value per row."""
    if hasattr(labels, "toarray"):  # a SciPy sparse matrix
        labels = labels.toarray()
    is_numpy_backed = isinstance(getattr(labels, "dtype", None), np.dtype) or hasattr(labels, "detach")
    # NumPy would convert a nullable integer column to floats, which rounds large values.
    if np.ma.is_masked(labels) or (hasattr(labels, "to_list") and not is_numpy_backed):
        labels = labels.tolist() if np.ma.is_masked(labels) else labels.to_list()
    elif hasattr(labels, "to_pylist") and not hasattr(labels, "columns"):
        labels = labels.to_pylist()
    is_array = isinstance(labels, str | os.PathLike) or hasattr(labels, "__array__")
    if is_array or isinstance(labels, dict | set) or not hasattr(labels, "__iter__"):
        array = as_array(labels, "the array of labels")
        if array.dtype.names == FLOAT_FIELDS:
            array = array[FLOAT_FIELDS[0]]
        if array.ndim not in (1, 2):
            raise InputError(
                f"labels must be one value or vector per row, not an array of shape {array.shape}"
            )
        is_string_column = array.ndim == 1 and (array.dtype.kind == "U" or array.dtype == WIRE_DTYPE)
        if is_string_column or array.dtype.kind not in "OTU":
            return array
        labels = array.tolist()
    return [to_python_value(value) for value in labels]


def _convert_rows(rows: list[Any], *, as_sets: bool) -> Array:
    present = [row for row in rows if row is not None]
    if not any(isinstance(row, list | set) for row in present):
        return _convert_scalars(rows)
    as_sets |= any(isinstance(row, set) for row in present)
    lists = [row if isinstance(row, list | None) else _list_items(row) for row in rows]
    widths = {len(row) for row in lists if row is not None}
    if widths == {1} and not as_sets:
        return _convert_scalars([row and row[0] for row in lists])
    has_text = any(isinstance(item, str) for row in lists for item in row or ())
    if as_sets or has_text or len(widths) > 1 or widths == {0}:
        return pack_label_sets([row and [item for item in row if item not in (None, "")] for row in lists])
    missing_row = [None] * widths.pop()
    try:
        return _convert_numbers(np.array([row or missing_row for row in lists], np.float64))
    except (TypeError, ValueError) as error:
        raise InputError("labels must be numbers, text or flat lists of them") from error


def _list_items(row: Any) -> list[Any]:
    return sorted(row, key=str) if isinstance(row, set) else [row]


def _convert_scalars(values: list[Any]) -> Array:
    is_present = np.array([value is not None and value != "" for value in values], bool)
    if not is_present.any():
        return np.full(len(values), UNLABELLED)
    present = [value for value, has_value in zip(values, is_present, strict=True) if has_value]
    if all(isinstance(value, int | float) for value in present) and any(map(math.isinf, present)):
        return _convert_numbers(np.array(values, np.float64))  # raises, with the row indices
    array = as_labels(present)
    if is_present.all():
        return array
    missing_value = "" if is_text(array) else UNLABELLED if array.dtype.kind == "i" else np.nan
    filled = np.full(len(values), missing_value, array.dtype)
    filled[is_present] = array
    return as_labels(filled) if is_text(array) else _convert_numbers(filled)


def _convert_numbers(array: Array) -> Array:
    if array.ndim > 2 or not math.prod(array.shape[1:]):
        raise InputError(f"labels must be one value or vector per row, not an array of shape {array.shape}")
    if array.dtype.kind == "f" and len(infinite_rows := np.unique(np.nonzero(np.isinf(array))[0])):
        raise InputError(f"labels are infinite in {format_row_indices(infinite_rows)}")
    if array.ndim == 2 and array.shape[1] > 1:
        with np.errstate(over="ignore"):
            single = np.ascontiguousarray(array, "<f4")
        return single if np.array_equal(single, array, equal_nan=True) else np.ascontiguousarray(array, "<f8")
    values = array.reshape(-1)
    if array.dtype.kind != "f" or not (is_missing := np.isnan(values)).any():
        return as_labels(values)
    values = values.astype(np.float64)
    if not is_whole(values[~is_missing]):
        return values
    # pandas converts integers to floats if one is missing.
    return np.where(is_missing, UNLABELLED, np.nan_to_num(values).astype(np.int64))
