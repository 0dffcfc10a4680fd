"""Select rows to label first: partition the embedding into regions, and take one central row of each."""

import numpy as np

from typicality.core.types import Array

# Per k-means run. A larger selection is split along the feature order, which keeps the cost linear.
MAX_CENTERS = 128
SAMPLES_PER_CENTER = 64
KMEANS_ITERATIONS = 10
CHUNK_ROWS = 2048


def select_rows_to_label(
    feature_order: Array, neighbours: Array, embedding: Array | None, count: int
) -> Array:
    """Return `count` row indices, ascending. Without `embedding`, the regions are runs of `feature_order`."""
    order = feature_order.astype(np.int64)
    regions = np.arange(len(order)) * count // len(order)
    if embedding is not None:
        boundaries = np.searchsorted(regions, np.arange(MAX_CENTERS, count, MAX_CENTERS))
        for rows, block in zip(np.split(order, boundaries), np.split(regions, boundaries), strict=True):
            # `block` is a view, so this assignment refines `regions`.
            block[:] = block[0] + _cluster_points(embedding[rows], block[-1] - block[0] + 1)
    # Centrality is the in-degree in the neighbour graph. The densest row is often only a near-duplicate.
    in_degrees = np.bincount(neighbours.ravel(), minlength=len(order))[order]
    ranking = np.lexsort((-in_degrees, regions))
    is_region_best = np.diff(regions[ranking], prepend=-1) > 0
    # Evenly spaced rows replace the selections of empty regions.
    remaining = ranking[~is_region_best]
    missing_count = count - int(is_region_best.sum())
    replacements = remaining[np.arange(missing_count) * len(remaining) // max(missing_count, 1)]
    positions: Array = np.concatenate([ranking[is_region_best], replacements])
    return np.sort(order[positions])


def _cluster_points(points: Array, cluster_count: int) -> Array:
    """Return each point's k-means cluster.

    `points` is in feature order, so evenly spaced points are good initial centers.
    """
    centers = points[(2 * np.arange(cluster_count) + 1) * len(points) // (2 * cluster_count)]
    stride = -(-len(points) // (SAMPLES_PER_CENTER * cluster_count))
    sample = points[::stride]
    for _ in range(KMEANS_ITERATIONS):
        clusters = _assign_to_centers(sample, centers)
        sizes = np.bincount(clusters, minlength=cluster_count)[:, None]
        sums = np.stack([np.bincount(clusters, axis, cluster_count) for axis in sample.T], axis=1)
        np.divide(sums, sizes, out=centers, where=sizes > 0)
    return _assign_to_centers(points, centers)


def _assign_to_centers(points: Array, centers: Array) -> Array:
    half_squared_norms = (centers**2).sum(axis=1) / 2
    chunks = (points[start : start + CHUNK_ROWS] for start in range(0, len(points), CHUNK_ROWS))
    return np.concatenate([(half_squared_norms - chunk @ centers.T).argmin(axis=1) for chunk in chunks])
