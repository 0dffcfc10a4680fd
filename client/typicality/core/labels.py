"""The canonical form of one value per row, and the forms in which an index stores its labels.

The dtype and shape of `arrays["labels"]` determine the task:

| Array | Task | An unlabelled row |
|---|---|---|
| int64 (n,): classes, or indices into `info["label_names"]` | classification | UNLABELLED |
| float32 (n, k): class probabilities | classification | NaN |
| int8 (n, k): 1 for each of the row's labels, and 0 for the others | multilabel | -1 |
| float64 (n,) or (n, k): targets | regression | NaN |

Floats of shape (n,) with few distinct values, all integers, are classes. Such targets have shape (n, 1).
"""

from collections.abc import Iterable, Sized
from typing import Any, Literal

import numpy as np

from typicality.core.arrays import as_array, to_python_value
from typicality.core.hashing import to_canonical_layout
from typicality.core.strings import (
    WIRE_DTYPE,
    choose_dtype,
    get_lengths,
    is_text,
    make_string_array,
    unpack_terminated,
)
from typicality.core.types import Array
from typicality.core.validation import format_row_indices
from typicality.errors import InputError

MAX_TEXT_LENGTH = 1024  # characters
MAX_FLOAT_CLASSES = 100
MAX_EXACT_INTEGER = 2**53  # in a float64
UNLABELLED = np.iinfo(np.int64).min  # -1 would not do: it is a class of the labels -1 and 1

type Task = Literal["classification", "regression", "multilabel"]


def as_labels(labels: Any, row_count: int | None = None, name: str = "labels") -> Array:
    """Convert `labels` to a 1-D array of int64, float64 or strings, so that equal labels hash equally.

    `row_count` is the required length, if any. `name` is for error messages.
    """
    if _contains_text(labels) or _contains_large_integer(labels):
        array = np.asarray(labels, object)
    else:
        array = as_array(labels, f"the array of {name}")
    if array.dtype == WIRE_DTYPE:
        array = unpack_terminated(array)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{name} must be one value per row, not an array of shape {array.shape}")
    if row_count is not None and len(array) != row_count:
        raise InputError(f"there are {len(array)} {name} for {row_count} rows")
    if array.dtype.kind in "OT":
        array = _convert_objects(array.tolist(), name)
    if array.dtype.kind == "f":
        _check_none_missing(~np.isfinite(array), name)
        return to_canonical_layout(array.astype(np.float64))
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        array = array.astype(str)
    if array.dtype.kind in "biu":
        return to_canonical_layout(array.astype(np.int64))
    if array.dtype.kind in "UO":
        lengths = get_lengths(array)
        too_long = np.flatnonzero(lengths > MAX_TEXT_LENGTH)
        if len(too_long):
            raise InputError(
                f"{name} may have at most {MAX_TEXT_LENGTH} characters; "
                f"the limit is exceeded in {format_row_indices(too_long)}"
            )
        return array.astype(choose_dtype(lengths))
    raise InputError(f"{name} must be integers, floats or text, not {array.dtype}")


def as_ids(ids: Any, row_count: int | None = None) -> Array:
    """Convert `ids` to a 1-D array of int64 or strings."""
    array = as_labels(ids, row_count, "ids")
    if array.dtype.kind == "f":
        raise InputError("ids must be integers or text, not floats")
    return array


def pack_text(texts: Array) -> Array:
    """Encode fixed-width strings as zero-padded UTF-8 of shape (n, width), which any zarr reader opens."""
    encoded = np.strings.encode(texts, errors="replace")
    return encoded.view(np.uint8).reshape(len(texts), -1)


def unpack_text(packed: Array) -> Array:
    """Invert `pack_text`."""
    return np.array(decode_rows(packed), str)


def decode_rows(packed: Array) -> list[str]:
    """Return the strings of a `pack_text` array as a list, without padding."""
    encoded = to_canonical_layout(packed).view(f"S{packed.shape[1]}")[:, 0]
    return [value.decode() for value in encoded.tolist()]


def _contains_text(values: Any) -> bool:
    """Whether a sequence holds strings, which `np.asarray` would pad to the longest one's width."""
    if isinstance(values, list | tuple):
        return any(
            isinstance(value, str) or (isinstance(value, list | tuple) and _contains_text(value))
            for value in values
        )
    if isinstance(values, str | np.ndarray) or hasattr(values, "detach"):  # a path, an array or a tensor
        return False
    return (
        isinstance(values, Sized)
        and isinstance(values, Iterable)
        and isinstance(next(iter(values), None), str)
    )


def _contains_large_integer(values: Any) -> bool:
    """Whether a sequence holds an integer that `np.asarray` could round, by converting it to a float."""
    return isinstance(values, list | tuple) and any(
        isinstance(value, np.uint64) or (isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER)
        for value in values
    )


def _convert_objects(values: list[Any], name: str) -> Array:
    """Return a numeric array, or an object array of `str` if any value is a string or a path."""
    values = [to_python_value(value) for value in values]
    _check_none_missing(np.array([value is None for value in values]), name)
    if values and all(isinstance(value, int) for value in values):
        fits_int64 = min(values) >= -(2**63) and max(values) < 2**63
        return np.array(values, np.int64) if fits_int64 else np.array(list(map(str, values)), object)
    is_string = np.array([isinstance(value, str) for value in values], bool)
    non_strings = [value for value in values if not isinstance(value, str)]
    if is_string.any():
        non_strings = [str(value) if isinstance(value, int) else value for value in non_strings]
        non_strings.append("")  # makes numpy convert the numbers to strings
    array = as_array(non_strings, f"the array of {name}")
    if array.dtype == object or array.ndim != 1:
        raise InputError(f"{name} must be integers, floats or text, not other Python objects")
    if not is_string.any():
        return array
    strings = np.empty(len(values), object)
    # A fixed-width array drops trailing NULs, so both forms do.
    strings[is_string] = np.array([str.rstrip(v, "\0") for v in values if isinstance(v, str)], object)
    strings[~is_string] = array[:-1]
    return strings


def _check_none_missing(is_missing: Array, name: str) -> None:
    if is_missing.any():
        raise InputError(
            f"{name} are missing, NaN or infinite in {format_row_indices(np.flatnonzero(is_missing))}"
        )


def is_whole(values: Array) -> bool:
    """Whether every number is an integer that int64 holds."""
    return values.dtype.kind != "f" or bool(((values == np.round(values)) & (abs(values) < 2.0**63)).all())


def find_labelled_rows(labels: Array) -> Array:
    """Return the mask of the rows that have a label."""
    if is_text(labels):
        is_present = labels != ""
    elif labels.dtype.kind == "f":
        is_present = ~np.isnan(labels)
    else:
        is_present = labels != (UNLABELLED if labels.ndim == 1 else -1)
    mask: Array = is_present.any(axis=1) if labels.ndim == 2 else is_present
    return mask


def get_task(labels: Array) -> Task:
    """Return the task of an index's `arrays["labels"]`."""
    if labels.ndim == 2:
        if labels.dtype.kind != "f":
            return "multilabel"
        return "classification" if labels.dtype == np.float32 else "regression"
    if labels.dtype.kind == "f":
        values = labels[~np.isnan(labels)]
        if not is_whole(values) or len(np.unique(values)) > MAX_FLOAT_CLASSES:
            return "regression"
    return "classification"


def to_stored_targets(targets: Array) -> Array:
    """Return float64 regression targets in a shape for which `get_task` gives "regression"."""
    if targets.ndim == 2 and targets.shape[1] > 1:
        return targets
    column = targets.reshape(-1)
    return column if get_task(column) == "regression" else column[:, None]


def select_labels(labels: Array, rows: Array) -> Array:
    """Return `labels[rows]` in a form that has the task of `labels`."""
    return to_stored_targets(labels[rows]) if get_task(labels) == "regression" else labels[rows]


def get_class_values(labels: Array) -> Array:
    """Return the class of each row of a classification task. Of probabilities, it is the most probable."""
    return labels.argmax(axis=1) if labels.ndim == 2 else labels


def encode_classes(labels: Array | None) -> Array | None:
    """Number the classes that occur from 0, and return each row's number, or -1 if it is unlabelled.

    Returns None if there are no labels, or the task is not classification.
    """
    if labels is None or get_task(labels) != "classification":
        return None
    is_labelled = find_labelled_rows(labels)
    codes = np.full(len(labels), -1, np.int64)
    codes[is_labelled] = np.unique(get_class_values(labels)[is_labelled], return_inverse=True)[1]
    return codes


def group_unlabelled(classes: Array) -> Array:
    """Replace the -1 in the result of `encode_classes` with the number of one more class."""
    return np.where(classes < 0, classes.max() + 1, classes)


def decode_labels(labels: Array, label_names: list[str] | None) -> Array:
    """Convert `arrays["labels"]` to `Index.labels`, where a missing number is NaN and a missing name None."""
    if labels.ndim == 2:
        return labels[:, 0] if labels.shape[1] == 1 and labels.dtype.kind == "f" else labels
    is_labelled = find_labelled_rows(labels)
    present = labels[is_labelled]
    if label_names is not None:
        present = make_string_array(label_names, present)
    if is_labelled.all():
        return present
    is_exact_float = label_names is None and (
        labels.dtype.kind == "f" or (abs(present) < MAX_EXACT_INTEGER).all()
    )
    decoded = np.full(len(labels), np.nan if is_exact_float else None)
    decoded[is_labelled] = present
    return decoded
