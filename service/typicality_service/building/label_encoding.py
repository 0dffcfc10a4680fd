"""Choose the task of a request's labels, and convert them to the form that an index stores."""

import re
from typing import NamedTuple

import numpy as np

from typicality.core.label_arrays import is_label_sets, pack_label_sets
from typicality.core.labels import (
    MAX_FLOAT_CLASSES,
    UNLABELLED,
    Task,
    find_labelled_rows,
    get_task,
    is_whole,
    to_stored_targets,
)
from typicality.core.strings import is_text, make_string_array
from typicality.core.types import Array
from typicality.core.validation import format_row_indices
from typicality.errors import InputError, TooLargeError
from typicality.index import Index

FEW_CLASSES = 20  # this many distinct integers are always classes
MAX_SINGLETON_FRACTION = 0.03  # of the distinct values of arbitrary class ids
PROBABILITY_SUM_TOLERANCE = 0.02  # allows for probabilities that were rounded
MAX_MATRIX_BYTES = 2**31
MAX_LABEL_COLUMNS = 2**15  # larger integers in label sets are names rather than column indices
LABEL_SEPARATOR = re.compile("[,;|]")


class StoredLabels(NamedTuple):
    """An index's `arrays["labels"]` and `info["label_names"]`. `typicality.core.labels` lists the forms."""

    values: Array
    names: list[str] | None = None


def encode_labels(labels: Array, task: Task | None, class_names: list[str] | None = None) -> StoredLabels:
    """Convert the result of `as_label_array`. If `task` is None, it is inferred.

    `class_names` are the names that the dataset declares for integer labels.
    """
    if task is None:
        task = "classification" if class_names and not is_label_sets(labels) else infer_task(labels)
    if task == "regression":
        return StoredLabels(_encode_targets(labels))
    if task == "multilabel":
        return _encode_label_sets(labels, class_names)
    return _encode_classes(labels, class_names)


def infer_task(labels: Array) -> Task:
    if is_label_sets(labels):
        return "multilabel"
    if is_text(labels):
        return "classification"
    present = labels[find_labelled_rows(labels)]
    if labels.ndim == 2:
        if _are_probabilities(present):
            return "classification"
        return "multilabel" if np.isin(present[~np.isnan(present)], (0, 1)).all() else "regression"
    if not is_whole(present):
        return "regression"
    values, counts = np.unique(present, return_counts=True)
    if labels.dtype.kind == "f" and len(values) > MAX_FLOAT_CLASSES:
        return "regression"
    return "classification" if _are_class_ids(values, counts) else "regression"


def _are_class_ids(values: Array, counts: Array) -> bool:
    """Whether the sorted integers `values`, which occur `counts` times, are ids rather than a quantity."""
    if len(values) <= FEW_CLASSES or (abs(values[0]) <= 1 and values[-1] <= 2 * len(values)):
        return True
    if 2 * len(values) > counts.sum():
        return False
    if len(values) <= MAX_FLOAT_CLASSES:
        return True
    # A quantity has rare values in its tails, or is rounded to a unit.
    is_rounded = np.gcd.reduce(values.astype(np.int64)) % 5 == 0
    return bool(not is_rounded and np.mean(counts == 1) <= MAX_SINGLETON_FRACTION)


def _are_probabilities(matrix: Array) -> bool:
    return bool((matrix >= 0).all() and (np.abs(matrix.sum(axis=1) - 1) <= PROBABILITY_SUM_TOLERANCE).all())


def _encode_targets(labels: Array) -> Array:
    if is_label_sets(labels):
        raise InputError('task="regression" needs the same number of targets in every row, not label sets')
    is_labelled = find_labelled_rows(labels)
    targets = np.full(labels.shape, np.nan)
    try:
        targets[is_labelled] = labels[is_labelled].astype(np.float64)
    except ValueError as error:
        raise InputError(f"the labels of a regression task must be numbers: {error}") from error
    if np.isinf(targets).any():
        raise InputError("the labels of a regression task must be finite")
    return to_stored_targets(targets)


def _encode_classes(labels: Array, class_names: list[str] | None) -> StoredLabels:
    if is_label_sets(labels):
        if len(rows := np.flatnonzero(labels["count"] > 1)):
            raise InputError(
                f"a classification task has one label per row, but there are several in "
                f'{format_row_indices(rows)}; pass task="multilabel"'
            )
        items = labels["items"][:, 0]
        labels = np.where(labels["count"] == 1, items, "" if is_text(items) else UNLABELLED)
    if labels.ndim == 2:
        return StoredLabels(_encode_probabilities(labels))
    is_labelled = find_labelled_rows(labels)
    present = labels[is_labelled]
    if not is_text(present) and not is_whole(present):
        present = _format_numbers(present)
    if is_text(present):
        names, present = np.unique(present, return_inverse=True)
        class_names = names.tolist()
    elif class_names is not None:
        _check_codes(present, class_names)
    codes = np.full(len(labels), UNLABELLED)
    codes[is_labelled] = present
    return StoredLabels(codes, class_names)


def _encode_probabilities(matrix: Array) -> Array:
    """Return the class indices of one-hot rows, or else probabilities. A row of zeros is unlabelled."""
    is_labelled = ~np.isnan(matrix).any(axis=1) & matrix.any(axis=1)
    present = matrix[is_labelled]
    if not _are_probabilities(present):
        raise InputError(
            "a matrix of class labels must be one-hot, or have rows of probabilities that sum to 1; "
            'otherwise pass task="multilabel" or task="regression"'
        )
    if is_whole(present):
        return np.where(is_labelled, matrix.argmax(axis=1), UNLABELLED)
    return np.where(is_labelled[:, None], matrix, np.nan).astype(np.float32)


def _encode_label_sets(labels: Array, class_names: list[str] | None) -> StoredLabels:
    if _is_indicator_matrix(labels):
        return StoredLabels(np.where(np.isnan(labels), -1, labels >= 0.5).astype(np.int8))
    if not is_label_sets(labels):
        labels = pack_label_sets(_list_label_sets(labels))
    counts = labels["count"]
    rows, positions = np.nonzero(np.arange(labels["items"].shape[1]) < counts[:, None])
    items = labels["items"][rows, positions]
    if not is_text(items):  # a negative index is padding
        rows, items = rows[items >= 0], items[items >= 0]
    if is_text(items) or (class_names is None and items.max(initial=0) >= MAX_LABEL_COLUMNS):
        names, items = np.unique(items.astype(str), return_inverse=True)
        class_names = names.tolist()
    elif class_names is not None:
        _check_codes(items, class_names)
    matrix = _allocate_matrix(len(labels), len(class_names) if class_names else items.max(initial=0) + 1)
    matrix[rows, items] = 1
    matrix[counts < 0] = -1
    return StoredLabels(matrix, class_names)


def _is_indicator_matrix(labels: Array) -> bool:
    return labels.ndim == 2 and not (labels > 1).any()


def _list_label_sets(labels: Array) -> list[list[str] | list[float] | None]:
    """Read each row of a matrix as class indices, and each string as a list such as `a|b` or `[0, 2]`."""
    is_labelled = find_labelled_rows(labels).tolist()
    if is_text(labels):
        rows = [
            [name for part in LABEL_SEPARATOR.split(text.strip("[]{}")) if (name := part.strip(" '\""))]
            for text in labels.tolist()
        ]
        are_indices = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for row in rows for name in row)
        lists = [list(map(int, row)) for row in rows] if are_indices else rows
    elif is_whole(labels[~np.isnan(labels)].clip(min=-1)):
        lists = [[item for item in row if item >= 0] for row in labels.reshape(len(labels), -1).tolist()]
    else:
        raise InputError('task="multilabel" needs lists of classes, or a matrix of values from 0 to 1')
    return [row if has_label else None for row, has_label in zip(lists, is_labelled, strict=True)]  # type: ignore[misc]


def _allocate_matrix(row_count: int, label_count: int) -> Array:
    if row_count * int(label_count) > MAX_MATRIX_BYTES:
        raise TooLargeError(
            f"{row_count:,} rows of {label_count:,} distinct labels exceed the limit of "
            f"{MAX_MATRIX_BYTES:,} cells in a multi-label matrix; drop the rarest labels"
        )
    return np.zeros((row_count, label_count), np.int8)


def _format_numbers(values: Array) -> Array:
    distinct, codes = np.unique(values, return_inverse=True)
    return make_string_array([str(value).removesuffix(".0") for value in distinct.tolist()], codes)


def _check_codes(codes: Array, class_names: list[str]) -> None:
    invalid = codes[(codes < 0) | (codes >= len(class_names))]
    if len(invalid):
        raise InputError(f"the label {invalid[0]} is not an index into the {len(class_names)} class names")


def append_labels(base: Index, labels: Array, class_names: list[str] | None) -> StoredLabels:
    """Return the labels of `base` followed by `labels`, which are converted by the base's task."""
    old = StoredLabels(base.arrays["labels"], base.info.get("label_names"))
    task = get_task(old.values)
    has_class_codes = bool(base.info["input"].get("read", {}).get("has_class_codes"))
    if has_class_codes and class_names is None:
        class_names = old.names
        if labels.dtype == np.int64:
            labels = np.where(labels == -1, UNLABELLED, labels)
    elif class_names is not None and old.names is None:
        class_names = None
        if labels.dtype == np.int64 and old.values.ndim == 1 and (old.values == -1).any():
            labels = np.where(labels == UNLABELLED, -1, labels)  # the base stores -1 as a class
    new = encode_labels(labels, task, class_names)
    if task == "regression":
        parts = [part.values.reshape(len(part.values), -1) for part in (old, new)]
        return StoredLabels(to_stored_targets(_concatenate_matrices(*parts)))
    if task == "multilabel" and _is_indicator_matrix(labels):
        return old._replace(values=_concatenate_matrices(old.values, new.values))
    if task == "classification" and 2 in (old.values.ndim, new.values.ndim):
        if old.values.ndim == 1:
            raise InputError("the index has one class per row, and the new labels are probabilities")
        return StoredLabels(_concatenate_matrices(old.values, _to_probabilities(new, old.values.shape[1])))
    if task == "classification" and labels.dtype.kind == "f" and new.names and not old.names:
        raise InputError(
            "the index's labels are classes, and the new labels would make them a regression target"
        )
    return _merge_classes(old, new, keep_order=has_class_codes)


def _to_probabilities(labels: StoredLabels, class_count: int) -> Array:
    if labels.values.ndim == 2:
        return labels.values
    is_labelled = find_labelled_rows(labels.values)
    one_hot = labels.values[:, None] == np.arange(class_count)
    if labels.names or (one_hot.any(axis=1) != is_labelled).any():
        raise InputError(f"the new labels must be probabilities, or class indices below {class_count}")
    return np.where(is_labelled[:, None], one_hot, np.nan).astype(np.float32)


def _concatenate_matrices(old: Array, new: Array) -> Array:
    if np.isnan(new).all():
        new = np.full((len(new), old.shape[1]), np.nan, old.dtype)
    if old.shape[1] != new.shape[1]:
        raise InputError(f"the index has {old.shape[1]} labels per row, and the new rows have {new.shape[1]}")
    return np.concatenate([old, new])


def _merge_classes(old: StoredLabels, new: StoredLabels, *, keep_order: bool) -> StoredLabels:
    """Concatenate class codes or multi-label matrices, whose sets of classes may differ."""
    if old.names is None and new.names is None:
        if old.values.ndim == 1:
            return StoredLabels(np.concatenate([old.values.astype(np.int64), new.values]))
        width = max(old.values.shape[1], new.values.shape[1])
        parts = [_recode_labels(part.values, np.arange(part.values.shape[1]), width) for part in (old, new)]
        return StoredLabels(np.concatenate(parts))
    old, new = _name_classes(old, new), _name_classes(new, old)
    assert old.names is not None and new.names is not None
    names = list(dict.fromkeys(old.names + new.names))
    codes = {name: code for code, name in enumerate(names if keep_order else sorted(names))}
    parts = [
        _recode_labels(values, np.array([codes[name] for name in part_names], np.int64), len(codes))
        for values, part_names in ((old.values, old.names), (new.values, new.names))
    ]
    return StoredLabels(np.concatenate(parts), list(codes))


def _name_classes(labels: StoredLabels, other: StoredLabels) -> StoredLabels:
    """Name numeric classes by their digits, which requires that the names of `other` are numbers too."""
    if labels.names is not None:
        return labels
    values = labels.values
    is_labelled = find_labelled_rows(values)
    if values.ndim == 2:
        columns = np.flatnonzero((values > 0).any(axis=0))
        named = StoredLabels(values[:, columns], list(map(str, columns)))
        if not len(columns):  # a first column keeps the -1 of unlabelled rows
            named = StoredLabels(values[:, :1], (other.names or [])[:1])
        has_classes = bool(len(columns))
    else:
        classes, codes = np.unique(values[is_labelled].astype(np.int64), return_inverse=True)
        named = StoredLabels(np.full(len(values), UNLABELLED), list(map(str, classes)))
        named.values[is_labelled] = codes
        has_classes = bool(len(classes))
    if has_classes and not all(
        re.fullmatch(r"-?(0|[1-9]\d*)(\.\d*[1-9])?", name) for name in other.names or ()
    ):
        raise InputError(
            "either the index's labels or the new ones are text: cannot concatenate strings and numbers"
        )
    return named


def _recode_labels(values: Array, new_codes: Array, class_count: int) -> Array:
    is_labelled = find_labelled_rows(values)
    if values.ndim == 1:
        recoded = np.full(len(values), UNLABELLED)
        recoded[is_labelled] = new_codes[values[is_labelled]]
        return recoded
    matrix = _allocate_matrix(len(values), class_count)
    matrix[:, new_codes] = values
    matrix[~is_labelled] = -1
    return matrix
