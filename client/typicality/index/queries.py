"""Queries on an index's arrays: extremes of density, class balance and the per-row columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from typicality.core.labels import find_labelled_rows, get_class_values, get_task
from typicality.core.types import Array
from typicality.index.label_columns import collect_label_columns

MAX_REPORTED_CLASSES = 25_000  # in info["classes"]; labels with more values are integer targets

# Two arrays of node indices, which are linked pairwise.
type Links = tuple[Array, Array]


def rank_by_density(density: Array, *, descending: bool) -> Array:
    """Return the row indices sorted by `density`. Ties are in ascending order of index."""
    return np.argsort(-density if descending else density, kind="stable")


def label_connected_components(node_count: int, sources: Array, targets: Array) -> Array:
    """Return the lowest node of each node's component, by vectorized union-find over the edges."""
    return merge_components(np.arange(node_count), [(sources, targets)])


def merge_components(roots: Array, link_batches: Iterable[Links]) -> Array:
    """Return the lowest node of each node's component after adding the links. Overwrites `roots`."""
    for sources, targets in link_batches:
        while (is_unmerged := roots[sources] != roots[targets]).any():
            sources = sources[is_unmerged]
            targets = targets[is_unmerged]
            # Union: attach the higher of each edge's two roots to the lower.
            higher_roots = np.maximum(roots[sources], roots[targets])
            lower_roots = np.minimum(roots[sources], roots[targets])
            np.minimum.at(roots, higher_roots, lower_roots)
            # Path compression.
            while (roots != (ancestors := roots[roots])).any():
                roots = ancestors
    return roots


def compute_high_fractions(
    labels: Array | None, label_names: list[str] | None, high: Array
) -> dict[Any, float]:
    """Return the fraction of each class's rows that are in `high`, by label. Empty without classes.

    With `label_names`, `labels` holds indices into that list.
    """
    if labels is None or (task := get_task(labels)) == "regression":
        return {}
    if task == "multilabel":
        classes = np.flatnonzero((labels > 0).any(axis=0))
        class_sizes, high_counts = ((part > 0).sum(axis=0)[classes] for part in (labels, labels[high]))
    else:
        is_labelled = find_labelled_rows(labels)
        values = get_class_values(labels)
        classes, class_sizes = np.unique(values[is_labelled], return_counts=True)
        high_values = values[high[is_labelled[high]]]
        high_counts = np.bincount(np.searchsorted(classes, high_values), minlength=len(classes))
    class_labels: list[Any] = classes.tolist()
    if label_names is not None:
        class_labels = [label_names[code] for code in class_labels]
    fractions = high_counts / class_sizes
    return dict(zip(class_labels, fractions.round(4).tolist(), strict=True))


def describe_classes(labels: Array | None, label_names: list[str] | None, high: Array) -> dict[str, float]:
    """Return `info["classes"]`: the result of `compute_high_fractions`, with strings as keys."""
    fractions = compute_high_fractions(labels, label_names, high)
    if len(fractions) > MAX_REPORTED_CLASSES:
        return {}
    return {str(label): fraction for label, fraction in fractions.items()}


def collect_columns(
    arrays: Mapping[str, Array], ids: Array | None, label_names: list[str] | None
) -> dict[str, Array]:
    """Return the per-row results by column name. `ids` is the decoded array."""
    row_count = len(arrays["density"])
    is_high = np.zeros(row_count, bool)
    is_high[arrays["high"]] = True
    x, y = arrays["embedding"].T if "embedding" in arrays else (None, None)
    columns = {
        "row": np.arange(row_count),
        "id": ids,
        **(collect_label_columns(arrays["labels"], label_names) if "labels" in arrays else {}),
        "density": arrays["density"],
        "high": is_high,
        "x": x,
        "y": y,
        "stratum": arrays["strata"],
        "neighbour": arrays["neighbours"][:, 0],
        "nearest": arrays["distances"][:, 0].astype(np.float32),
        "closeness": arrays.get("closeness"),
        "agreement": arrays.get("agreement"),
        "doubt": arrays.get("doubt"),
    }
    return {name: column for name, column in columns.items() if column is not None}
