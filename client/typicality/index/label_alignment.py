"""Check on a sample of rows that a dataset's labels are in the order of an index's labels."""

import numpy as np

from typicality.core.labels import find_labelled_rows, get_class_values, get_task
from typicality.core.strings import make_string_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index.index import Index

SAMPLE_PAIR_COUNT = 32
ALIGNMENT_HINT = "use index.align(keys) for another order or index.subset(rows) for a part"


def select_alignment_rows(index: Index) -> Array:
    """Return the sorted indices of up to `2 * SAMPLE_PAIR_COUNT` rows to compare.

    The rows are pairs that are adjacent in `index.order`, so that a sampled class occurs twice even if it
    is rare or one of thousands.
    """
    stratum_sizes = np.bincount(index.strata)
    starts = np.cumsum(stratum_sizes) - stratum_sizes  # each stratum is contiguous in `index.order`
    starts = starts[np.linspace(0, len(starts) - 1, SAMPLE_PAIR_COUNT).astype(np.int64)]
    positions = np.minimum(np.concatenate([starts, starts + 1]), len(index) - 1)
    return np.unique(index.order[positions])


def find_label_mismatch(rows: Array, index: Index, dataset_labels: Array) -> str | None:
    """Describe two of `rows` whose `dataset_labels` contradict the index's labels, or return None.

    Classes may be recoded and targets rescaled, so the comparison is of the relation between each two
    rows: equality for classes, and order for targets. `index` must have labels.
    """
    stored = index.arrays["labels"]
    task = get_task(stored)
    if task == "multilabel" or (task == "regression" and stored[0].size > 1):
        return None  # one value per row cannot be compared with these
    is_labelled = find_labelled_rows(stored[rows])
    rows, dataset_labels = rows[is_labelled], dataset_labels[is_labelled]
    codes = get_class_values(stored[rows]) if task == "classification" else stored[rows].reshape(-1)
    names = index.info.get("label_names")
    has_class_codes = index.info.get("input", {}).get("read", {}).get("has_class_codes")
    is_coded = names is None or (has_class_codes and dataset_labels.dtype.kind != "U")
    index_labels = codes if is_coded else make_string_array(names or [], codes)
    if task == "classification":
        is_same_class = index_labels[:, None] == index_labels
        conflicts = is_same_class != (dataset_labels[:, None] == dataset_labels)
        if set(index_labels.tolist()) == set(dataset_labels.tolist()):  # the same codes, so not a recoding
            conflicts |= (index_labels != dataset_labels)[:, None] & ~is_same_class
    else:
        conflicts = (index_labels[:, None] < index_labels) & (dataset_labels[:, None] > dataset_labels)
    if not conflicts.any():
        return None
    pair = np.argwhere(conflicts)[0]
    return (
        f"rows {rows[pair].tolist()} have the labels {dataset_labels[pair].tolist()} in the dataset and "
        f"{index_labels[pair].tolist()} in the index"
    )


def check_targets(index: Index, y: Array) -> None:
    """Raise InputError if a sample of `y`, which has one scalar per row, contradicts the index's labels."""
    if "labels" not in index.arrays:
        return
    rows = select_alignment_rows(index)
    if mismatch := find_label_mismatch(rows, index, y[rows]):
        raise InputError(
            f"y is not aligned with the sampler's index: {mismatch}. If the rows differ, {ALIGNMENT_HINT}; "
            "if they are the same, pass check=False"
        )
