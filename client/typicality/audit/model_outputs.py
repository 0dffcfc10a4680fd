"""Check a model's predictions and losses against the index whose audit they are to improve."""

from typing import Any

import numpy as np

from typicality.core.arrays import as_array
from typicality.core.labels import encode_classes, find_labelled_rows, get_class_values, get_task
from typicality.core.types import Array
from typicality.core.validation import format_row_indices
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.reference import sample_rows

SUM_TOLERANCE = 0.02  # allows for half precision
SAMPLE_SIZE = 10_000
# Predictions are taken for another dataset's if they correlate with the labels this much less than the
# labels of each row's nearest neighbour do, and those correlate clearly.
MIN_RELATIVE_CORRELATION = 0.15
MIN_NEIGHBOUR_CORRELATION = 0.3
MIN_CHECKED_ROWS = 100


def as_predictions(probabilities: Any, index: Index) -> Array:
    """Return a model's output with one column per class code, label or regression target of `index`."""
    array = _as_per_row_numbers(probabilities, "probabilities", index)
    labels = index.arrays["labels"]
    task = get_task(labels)
    if array.ndim > 2:
        raise InputError(f"probabilities must have 1 or 2 axes, not the shape {array.shape}")
    array = array.reshape(len(array), -1)
    _check_rows(np.isfinite(array).all(axis=1), "probabilities are NaN or infinite in {}")
    if task != "regression":
        is_in_range = (array.min(axis=1) >= 0) & (array.max(axis=1) <= 1)
        _check_rows(is_in_range, "probabilities are not from 0 to 1 in {}; convert logits to probabilities")
    if task == "classification":
        array = _select_class_columns(array, labels, index.info.get("label_names"))
    elif array.shape[1] != labels[0].size:
        raise InputError(f"probabilities have {array.shape[1]} columns, and the labels have {labels[0].size}")
    _check_related(array, labels, index.neighbours[:, 0])
    return array


def as_losses(losses: Any, index: Index) -> Array:
    array = _as_per_row_numbers(losses, "losses", index)
    if array.ndim != 1:
        raise InputError(f"losses must have one value per row, not the shape {array.shape}")
    _check_rows(~(array < 0) & ~np.isinf(array), "losses are negative or infinite in {}")
    return array.astype(np.float64)


def _as_per_row_numbers(values: Any, name: str, index: Index) -> Array:
    if "labels" not in index.arrays:
        raise InputError(f"{name} need an index that was built with labels")
    array = as_array(values, f"the array of {name}")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers, not {array.dtype}")
    if array.shape[:1] != (len(index),) or not array.size:
        raise InputError(f"{name} have the shape {array.shape}, and the index has {len(index)} rows")
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def _select_class_columns(array: Array, labels: Array, label_names: list[str] | None) -> Array:
    """Accept a column per class that occurs, or per class index, or only that of the second of two."""
    values = np.unique(get_class_values(labels)[find_labelled_rows(labels)])
    if array.shape[1] == 1 and len(values) == 2:
        return np.hstack([1 - array, array])
    index_count = labels.shape[1] if labels.ndim == 2 else len(label_names or ()) or values.max(initial=0) + 1
    has_absent_classes = array.shape[1] == index_count and values.min(initial=0) >= 0
    if array.shape[1] != len(values) and not has_absent_classes:
        raise InputError(
            f"probabilities have {array.shape[1]} columns, and the index has {len(values)} classes"
        )
    _check_rows(np.abs(array.sum(axis=1) - 1) <= SUM_TOLERANCE, "probabilities do not sum to 1 in {}")
    return array if array.shape[1] == len(values) else array[:, values.astype(np.int64)]


def _check_related(predictions: Array, labels: Array, nearest_rows: Array) -> None:
    is_labelled = find_labelled_rows(labels)
    rows = sample_rows(
        is_labelled & is_labelled[nearest_rows], min(SAMPLE_SIZE, 2**23 // predictions.shape[1])
    )
    if len(rows) < MIN_CHECKED_ROWS:
        return
    classes = encode_classes(labels)

    def get_centered_targets(rows: Array) -> Array:
        if classes is None:
            return _center_columns(np.nan_to_num(labels[rows].reshape(len(rows), -1)))
        return _center_columns(classes[rows, None] == np.arange(predictions.shape[1]))

    targets = get_centered_targets(rows)
    neighbour_correlation = np.vdot(targets, get_centered_targets(nearest_rows[rows]))
    correlation = np.vdot(targets, _center_columns(predictions[rows]))
    if neighbour_correlation > max(MIN_NEIGHBOUR_CORRELATION, correlation / MIN_RELATIVE_CORRELATION):
        raise InputError(
            "probabilities predict the labels no better than chance; their rows must be in the order of the "
            "index's rows, and their columns in the order of the sorted labels"
        )


def _center_columns(values: Array) -> Array:
    """Subtract each column's mean, and scale the whole matrix to the norm 1."""
    centered: Array = values - values.mean(axis=0, dtype=np.float64)
    centered /= np.linalg.norm(centered) or 1
    return centered


def _check_rows(is_valid: Array, message: str) -> None:
    if not is_valid.all():
        raise InputError(message.format(format_row_indices(np.flatnonzero(~is_valid))))
