"""Extra projection axes for the 0/1 columns that PCA drops.

The indicator of a small subgroup has little variance, so PCA drops it, and the subgroup's rows would get
neighbours from outside the subgroup. Each such column gets a direction in a few extra dimensions instead.
"""

import numpy as np

from typicality.core.types import Array

MIN_LEVEL_FRACTION = 0.002  # of the sample; rarer levels are not subgroups
# A column is dropped if PCA keeps less of its variance. Either indicator of a binary category keeps 0.5.
MIN_RETAINED_FRACTION = 0.4
# Both relative to the total variance of the principal components.
VARIANCE_BUDGET = 0.2  # split equally between the dropped indicators
MAX_SQUARED_STEP = 0.4  # the squared distance between one indicator's 0 and its 1


def find_indicator_columns(sample: Array, *, is_table: bool) -> Array:
    """Return the indices of the columns of `sample` that hold only 0 and 1, and enough of each.

    An array that mostly has such columns is a bag of words or a binary image, and has no indicators.
    """
    one_counts = np.count_nonzero(sample == 1, axis=0)
    zero_counts = np.count_nonzero(sample == 0, axis=0)
    is_binary = one_counts + zero_counts == len(sample)
    if not is_table and is_binary.mean() > 0.5:
        return np.empty(0, np.int64)
    min_count = max(2, MIN_LEVEL_FRACTION * len(sample))
    return np.flatnonzero(is_binary & (np.minimum(one_counts, zero_counts) >= min_count))


def append_indicator_axes(
    axes: Array, scaled_sample: Array, columns: Array, max_width: int, rng: np.random.Generator
) -> Array:
    """Return `axes`, widened to at most `max_width` so that it preserves the indicator `columns`.

    Args:
        axes: The principal axes, of shape (feature_count, component_count).
        scaled_sample: Rows as they are multiplied by `axes`.
    """
    values = scaled_sample[:, columns]
    is_dropped = ((axes[columns] ** 2).sum(axis=1) < MIN_RETAINED_FRACTION) & (values.var(axis=0) > 0)
    columns = columns[is_dropped]
    values = values[:, is_dropped]
    if not len(columns):
        return axes
    total_variance = (scaled_sample @ axes).var(axis=0).sum()
    squared_weights = total_variance * np.minimum(
        VARIANCE_BUDGET / len(columns) / values.var(axis=0), MAX_SQUARED_STEP / np.ptp(values, axis=0) ** 2
    )
    # The directions are orthogonal if `max_width` allows it, and otherwise a random projection.
    width = min(len(columns), max_width - axes.shape[1])
    directions = np.linalg.qr(rng.standard_normal((len(columns), width)))[0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    extra_axes = np.zeros((len(axes), width), axes.dtype)
    extra_axes[columns] = directions * np.sqrt(squared_weights)[:, None]
    return np.hstack([axes, extra_axes])
