"""Present an index's labels as table columns, and as one number per row for a color scale."""

import numpy as np

from typicality.core.labels import decode_labels, find_labelled_rows, get_task
from typicality.core.strings import make_string_array
from typicality.core.types import Array


def collect_label_columns(labels: Array, label_names: list[str] | None) -> dict[str, Array]:
    """Return 1-D columns by name. With an unlabelled row, they are object arrays in which it is None."""
    is_labelled = find_labelled_rows(labels)
    present = decode_labels(labels[is_labelled], label_names)
    if labels.ndim == 2 and get_task(labels) == "multilabel":
        names = np.array(label_names or range(labels.shape[1])).astype(str)
        present = make_string_array(["|".join(names[row > 0]) for row in present])
    if is_labelled.all():
        values = present
    else:
        values = np.full((len(labels), *present.shape[1:]), None)
        values[is_labelled] = present
    if values.ndim == 1:
        return {"label": values}
    return {f"label_{position}": column for position, column in enumerate(values.T)}


def compute_color_values(labels: Array) -> Array:
    """Return each row's first regression target, or its number of labels. An unlabelled row has NaN."""
    if get_task(labels) == "multilabel":
        return np.where(find_labelled_rows(labels), (labels > 0).sum(axis=1), np.nan)
    return labels.reshape(len(labels), -1)[:, 0]
