"""Fits the scaling of the columns."""

import numpy as np

from typicality.core.types import Array
from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import ChunkReader, Kernels, Scaling, Tensor

MIN_EMBEDDING_WIDTH = 32
MAX_RANGE_RATIO = 10  # columns whose ranges differ by a larger factor have different units
OUTLIER_RANGES = 10  # values are clipped this many ranges beyond the rest of their column, for its moments


def fit_scaling(
    kernels: Kernels,
    readers: list[ChunkReader],
    sample: Array,
    unscaled_column_mask: Array | None,
    params: BuildParams,
) -> tuple[Scaling, str]:
    """Return the scaling of the rows of `readers`, and its method: "standard" or "none".

    `unscaled_column_mask` marks the columns that `scale="auto"` does not standardize, if the input defines
    them. Columns are centered on their medians, so that float32 stays precise for the bulk of the rows under
    any offset or outlier.
    """
    sorted_columns = np.sort(np.ascontiguousarray(sample.T, np.result_type(sample.dtype, np.float32)), axis=1)
    trim_count = len(sample) // 1000 + 1 if len(sample) > 20 else 0
    quantiles = sorted_columns[:, [trim_count, len(sample) // 2, -1 - trim_count]]
    low, median, high = quantiles.T.astype(np.float64, order="C")
    is_cosine = params.metric == "cosine"

    method: str = params.scale
    if method != "auto":
        unscaled_column_mask = None
    elif unscaled_column_mask is None:
        method = "none" if is_cosine or _has_common_unit(sample, high - low, median) else "standard"
    else:
        method = "none" if unscaled_column_mask.all() else "standard"

    if method == "standard":
        mean, std = _compute_clipped_moments(kernels, readers, low, median, high)
        center = mean if is_cosine else median
        factor = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-300)
        if unscaled_column_mask is not None:
            factor = np.where(unscaled_column_mask, 1.0, factor)
    else:
        center = np.zeros_like(median) if is_cosine else median
        # One power of two for all columns brings very large and very small units into float32's range.
        magnitude = max(np.abs(high - center).max(), np.abs(center - low).max())
        magnitude = magnitude or np.abs(sorted_columns[:, [0, -1]] - center[:, None]).max() or 1.0
        factor = np.full_like(center, 2.0 ** -np.clip(np.round(np.log2(magnitude)), -1000, 1000))

    scaling = Scaling(
        center=kernels.to_device(center),
        factor=kernels.to_device(factor),
        normalize=is_cosine,
        shift=kernels.to_device(np.zeros_like(center)),
    )
    if is_cosine:
        directions = kernels.to_host(kernels.scale_rows(kernels.to_device(sample), scaling, max_norm=2.0))
        scaling = scaling._replace(shift=kernels.to_device(directions.mean(axis=0, dtype=np.float64)))
    return scaling, method


def _has_common_unit(sample: Array, ranges: Array, median: Array) -> bool:
    """Return whether the rows resemble pixels or embeddings rather than a table."""
    is_varying = ranges > 0
    if is_varying.sum() > 2:
        with np.errstate(over="ignore"):
            squared_norms = np.einsum("ij,ij->i", sample, sample, dtype=np.float64)
        # Unit vectors count as embeddings at any width.
        if np.mean(np.abs(squared_norms - 1) < 0.01) > 0.99:
            return True
    if is_varying.sum() < MIN_EMBEDDING_WIDTH:
        return False
    median_range = np.median(ranges[is_varying])
    # A border pixel or a rarely active unit has a small range, but is constant in most rows.
    narrow_columns = np.flatnonzero(is_varying & (ranges < median_range / MAX_RANGE_RATIO))
    is_mostly_constant = np.mean(sample[:, narrow_columns] == median[narrow_columns], axis=0) > 0.5
    return bool(ranges.max() <= median_range * MAX_RANGE_RATIO and is_mostly_constant.all())


def _compute_clipped_moments(
    kernels: Kernels, readers: list[ChunkReader], low: Array, median: Array, high: Array
) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation over all rows, with extreme outliers clipped."""
    xp = kernels.xp
    is_varying = high > low
    ranges = np.where(is_varying, high - low, 1.0)
    # A column that is constant after trimming is not clipped, because a rare flag is not an outlier.
    bounds = np.where(is_varying, OUTLIER_RANGES + 1.0, 1e100)
    device_median, device_ranges, device_bounds = map(kernels.to_device, (median, ranges, bounds))

    def compute_chunk_sums(reader: ChunkReader) -> Tensor:
        with np.errstate(over="ignore"):
            values = xp.clip((reader() - device_median) / device_ranges, -device_bounds, device_bounds)
        return xp.stack([xp.full_like(device_median, len(values)), values.sum(0), (values * values).sum(0)])

    counts, sums, squared_sums = kernels.to_host(sum(kernels.map(compute_chunk_sums, readers)))
    mean = sums / counts
    return median + mean * ranges, np.sqrt(np.maximum(squared_sums / counts - mean**2, 0)) * ranges
