"""The split into typical rows (H) and the rest (L)."""

import numpy as np

from typicality.core.labels import encode_classes, group_unlabelled
from typicality.core.types import Array
from typicality.errors import InputError


def partition_rows(
    density: Array, gamma: float, labels: Array | None, *, per_class: bool
) -> tuple[Array, Array]:
    """Return the row indices of H, the densest fraction `gamma` of all rows or of each class, and of L."""
    mask = select_top_fraction(compute_ranking_score(density, labels, per_class=per_class), gamma)
    return np.flatnonzero(mask), np.flatnonzero(~mask)


def compute_ranking_score(density: Array, labels: Array | None, *, per_class: bool) -> Array:
    """Return the score by which H is selected: the density, or its quantile within each row's class."""
    if not per_class:
        return density
    classes = check_classes(labels)
    class_sizes = np.bincount(classes)
    order = np.lexsort((_hash_indices(np.arange(len(density))), density, classes))
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
    quantiles = np.empty(len(order))
    quantiles[order] = (ranks + 0.5) / np.repeat(class_sizes, class_sizes)
    return quantiles


def check_classes(labels: Array | None) -> Array:
    """Return each row's class, with unlabelled rows as one more. Raise InputError if there are no classes."""
    classes = encode_classes(labels)
    if classes is None:
        raise InputError("per_class needs labels that are classes")
    return group_unlabelled(classes)


def select_top_fraction(scores: Array, gamma: float) -> Array:
    """Return a mask of the `round(gamma * n)` highest scores, with at least one True and one False."""
    count = min(max(round(gamma * len(scores)), 1), len(scores) - 1)
    threshold = np.partition(scores, -count)[-count]
    mask: Array = scores > threshold
    ties = np.flatnonzero(scores == threshold)
    mask[ties[np.argsort(_hash_indices(ties))[: count - mask.sum()]]] = True
    return mask


def _hash_indices(rows: Array) -> Array:
    """Return tie-breaking keys. Identical rows tie, and the index itself would favour early rows."""
    return rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
