"""An order of the rows in which adjacent rows are similar, and each point's leverage."""

import numpy as np

from typicality_service.kernels.base import Kernels, Tensor

VERSION = 2


def order_rows(kernels: Kernels, points: Tensor, row_to_point: Tensor, seed: int) -> Tensor:
    """Return a permutation of the rows, computed without labels in O(n log n)."""
    xp = kernels.xp
    permutation = kernels.to_device(np.random.default_rng(seed).permutation(len(points)))
    order = kernels.sort_by_splits(points, permutation)
    if len(points) < len(row_to_point):
        point_ranks = xp.argsort(order)
        order = xp.argsort(point_ranks[row_to_point], stable=True)
    return xp.asarray(order, dtype=xp.int32)


def compute_leverage(kernels: Kernels, points: Tensor) -> Tensor:
    """Return each point's squared distance from the centroid, scaled to mean 1. Gradients grow with it."""
    xp = kernels.xp
    blocks = [points[block] for block in kernels.split_into_blocks(len(points))]
    total = sum(kernels.map(lambda block: block.sum(0, dtype=xp.float64), blocks))
    centroid = xp.asarray(total / len(points), dtype=xp.float32)

    def compute_squared_distances(block: Tensor) -> Tensor:
        offsets = xp.asarray(block - centroid, dtype=xp.float64)
        return xp.einsum("ij,ij->i", offsets, offsets)

    squared_distances = xp.concatenate(list(kernels.map(compute_squared_distances, blocks)))
    return xp.asarray(squared_distances / (float(squared_distances.mean()) or 1), dtype=xp.float32)
