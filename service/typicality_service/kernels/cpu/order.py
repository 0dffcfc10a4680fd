"""The leaf order of a tree of 2-means splits, built depth first so that a node's points stay in the cache.

A plane is an array of shape (2, width): a point on it, and its normal.
"""

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel
from typicality_service.kernels.splits import LEAF_SIZE, MIN_SIDE_FRACTION, SPLIT_ITERATIONS, get_sample_size

_get_sample_size = compile_kernel(get_sample_size)


@compile_kernel
def sort_by_splits(points: Array, order: Array) -> None:
    """Rearrange the random permutation `order` in place."""
    projections = np.empty(len(order), np.float32)
    partitioned = np.empty_like(order)
    plane = np.empty((2, points.shape[1]), np.float32)
    side_sums = np.empty((2, points.shape[1]), np.float32)
    stack = [(0, len(order))]
    while stack:
        start, stop = stack.pop()
        node = order[start:stop]
        size = stop - start
        if size <= LEAF_SIZE:
            continue
        # Partitioning is stable, so a node's first points are a random sample of it.
        _fit_split_plane(points, node[: _get_sample_size(size)], plane, side_sums)
        # Orient the plane so that the side of the preceding point comes first.
        if start and _project_on_normal(points, order[start - 1], plane) > 0:
            for column in range(points.shape[1]):
                plane[1, column] *= -1
        left_count = 0
        for i in range(size):
            projections[i] = _project_on_normal(points, node[i], plane)
            left_count += projections[i] <= 0
        if min(left_count, size - left_count) < MIN_SIDE_FRACTION * size:
            # Split at the median instead, by replacing the projections with their shifted ranks.
            left_count = size // 2
            projections[np.argsort(projections[:size], kind="mergesort")] = np.arange(size) - left_count + 1
        left, right = 0, left_count
        for i in range(size):  # branch-free, because the side is unpredictable
            is_left = projections[i] <= 0
            partitioned[left if is_left else right] = node[i]
            left, right = left + is_left, right + (not is_left)
        for i in range(size):
            node[i] = partitioned[i]
        stack.append((start + left_count, stop))
        stack.append((start, start + left_count))


@compile_kernel
def _fit_split_plane(points: Array, sample: Array, plane: Array, side_sums: Array) -> None:
    """Run 2-means on `points[sample]`, and set `plane` to the bisector of the two means."""
    _set_bisector(points[sample[0]], 1, points[sample[1]], 1, plane)
    for _ in range(SPLIT_ITERATIONS):
        side_sums[:] = 0
        right_count = 0
        for index in sample:
            side = int(_project_on_normal(points, index, plane) > 0)
            right_count += side
            for column in range(points.shape[1]):
                side_sums[side, column] += points[index, column]
        if not 0 < right_count < len(sample):
            return
        _set_bisector(side_sums[0], len(sample) - right_count, side_sums[1], right_count, plane)


@compile_kernel
def _set_bisector(left_sum: Array, left_count: int, right_sum: Array, right_count: int, plane: Array) -> None:
    left_factor, right_factor = np.float32(1 / left_count), np.float32(1 / right_count)
    for column in range(len(left_sum)):
        left_mean, right_mean = left_sum[column] * left_factor, right_sum[column] * right_factor
        plane[0, column], plane[1, column] = (left_mean + right_mean) / np.float32(2), right_mean - left_mean


@compile_kernel
def _project_on_normal(points: Array, index: int, plane: Array) -> np.float32:
    total = np.float32(0)
    for column in range(points.shape[1]):
        total += (points[index, column] - plane[0, column]) * plane[1, column]
    return total
