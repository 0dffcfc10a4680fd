"""Assignment of rows to strata, and Neyman allocation of draws to strata."""

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.labels import as_labels, encode_classes, group_unlabelled
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index

# A stratum's minimum allocation relative to its proportional one. It limits the weights to 10.
MIN_RELATIVE_ALLOCATION = 0.1


def resolve_strata(index: Index, strata: str | ArrayLike) -> Array:
    """Return each row's stratum, numbered from 0 in the sorted order of the strata's names."""
    if not isinstance(strata, str):
        try:
            names = as_labels(strata, len(index))
        except InputError as error:
            raise InputError(f"strata must label every row: {error}") from error
    elif strata == "clusters":
        names = index.arrays["strata"]
    elif strata == "density":
        names = np.ones(len(index), np.int8)
        names[index.high] = 0
    elif strata == "classes":
        classes = encode_classes(index.arrays.get("labels"))
        if classes is None:
            raise InputError('strata="classes" needs an index that was built with class labels')
        return group_unlabelled(classes)
    else:
        raise InputError(f"strata must be clusters, classes, density or one label per row, not {strata!r}")
    return np.unique(names, return_inverse=True)[1]


def compute_stratum_std(strata: Array, spread: ArrayLike) -> Array:
    """Return each stratum's standard deviation: `spread` itself, or computed from its per-row values."""
    values = as_array(spread, "spread")
    sizes = np.bincount(strata)
    if values.dtype.kind not in "biuf" or not values.ndim or not np.isfinite(values).all():
        raise InputError("spread must be an array of finite numbers")
    if values.shape == sizes.shape:
        if (values < 0).any():
            raise InputError("spread has one standard deviation per stratum, and none may be negative")
        return values.astype(np.float64)
    if len(values) != len(strata):
        raise InputError(
            f"spread needs an entry for each of {len(sizes)} strata or {len(strata)} rows, not {len(values)}"
        )
    squared_sums = np.zeros(len(sizes))
    for column in values.reshape(len(strata), -1).T:
        means = np.bincount(strata, column) / sizes
        squared_sums += np.bincount(strata, (column - means[strata]) ** 2)
    return np.sqrt(squared_sums / sizes)


def allocate_neyman(sizes: Array, deviations: Array, draw_count: int) -> Array:
    """Allocate `draw_count` draws in proportion to size times deviation, with at least one per stratum."""
    mean_deviation = np.average(deviations, weights=sizes)
    targets = sizes * (
        np.maximum(deviations / mean_deviation, MIN_RELATIVE_ALLOCATION) if mean_deviation else 1.0
    )
    ends: Array = np.round(np.cumsum(targets) / targets.sum() * (draw_count - len(sizes))).astype(np.int64)
    return np.diff(ends, prepend=0) + 1
