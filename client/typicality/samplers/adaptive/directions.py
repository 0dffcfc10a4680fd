"""Refine the index's order by the direction of each row's last error.

A classifier's gradient lies mostly in a few directions, one for each pair of a true and a confused class.
Sampling that is stratified by those pairs cancels this part of the noise within a few batches.
"""

import numpy as np

from typicality.core.types import Array

MIN_DIRECTED_RATE = 0.6  # a row with a lower rate has too small an error for its direction to matter
CLASS_BITS = 16


def encode_directions(outputs: Array, strata: Array) -> Array:
    """Return a uint32 per row, which is equal for rows of one stratum whose errors have similar directions.

    A stratum has one label, or a narrow range of targets, so the model's output determines the direction.
    The labels are not used, since the model may number its classes differently from the index.

    Args:
        outputs: Results of `summarize_logits`, whose first column is finite.
        strata: Each row's stratum.
    """
    first_column = outputs[:, 0].astype(np.float64)
    means = np.bincount(strata, first_column).take(strata) / np.bincount(strata).take(strata)
    is_scalar = np.isnan(outputs[:, 2])
    classes = np.nan_to_num(outputs[:, 2:]).astype(np.uint32)
    class_pairs = (classes[:, 0] << CLASS_BITS) + classes[:, 1]
    return np.where(is_scalar, (first_column > means) + np.uint32(1), class_pairs)


def sort_by_direction(rows: Array, strata: Array, directions: Array, rates: Array) -> Array:
    """Sort `rows` by stratum and direction, keeping their order otherwise. The rest are indexed by row."""
    keys = strata.take(rows).astype(np.int64) << 2 * CLASS_BITS
    keys += directions.take(rows) * (rates.take(rows) >= MIN_DIRECTED_RATE)
    return rows.take(np.argsort(keys, kind="stable"))
