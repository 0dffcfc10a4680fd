"""Density estimates. Each point is weighted by the number of identical rows that it represents."""

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.base import Kernels, Tensor
from typicality_service.kernels.mesh import Mesh, compute_kernel_spectrum, convolve_masses
from typicality_service.stages.row_neighbours import ROW_NEIGHBOUR_COUNT

VERSION = 1
CELLS_PER_BANDWIDTH = 4


def compute_scott_factor(row_count: int) -> float:
    """Return Scott's bandwidth factor for two dimensions."""
    return float(row_count ** (-1 / 6))


def compute_kde(
    kernels: Kernels,
    positions: Tensor,
    row_counts: Tensor,
    bandwidth_factor: float,
    queries: Tensor | None = None,
) -> Tensor:
    """Return the Gaussian KDE whose covariance is the data's times `bandwidth_factor ** 2`, as in SciPy.

    It is evaluated at `queries`, which must lie in the convex hull of `positions`, or else at `positions`.
    """
    xp = kernels.xp
    weights = xp.asarray(row_counts, dtype=xp.float64)
    total_weight = float(weights.sum())
    centered = xp.asarray(positions, dtype=xp.float64)
    mean = weights @ centered / total_weight
    centered = centered - mean
    covariance = kernels.to_host((centered.T * weights) @ centered) / (total_weight - 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    # The covariance is zero for a single point, and singular for collinear points.
    variances = np.maximum(eigenvalues, eigenvalues[-1] * 1e-6) if eigenvalues[-1] > 1e-20 else np.ones(2)
    bandwidths = bandwidth_factor * np.sqrt(variances)
    whitening = kernels.to_device(eigenvectors / bandwidths)

    whitened = xp.asarray(centered @ whitening, dtype=xp.float32)
    low = np.array([float(axis.min()) for axis in whitened.T])
    high = np.array([float(axis.max()) for axis in whitened.T])
    mesh = Mesh.from_bounds(low, high, 1 / CELLS_PER_BANDWIDTH)
    masses = kernels.scatter_to_mesh(whitened, xp.asarray(weights, dtype=xp.float32), mesh)
    spectrum = compute_kernel_spectrum(kernels, mesh, lambda squared_distance: xp.exp(-squared_distance / 2))
    field = convolve_masses(kernels, masses, spectrum)

    # The FFT's rounding errors must not take a sum below the point's own weight, or below zero.
    if queries is None:
        lower_bounds = weights
    else:
        whitened = xp.asarray((queries - mean) @ whitening, dtype=xp.float32)
        lower_bounds = xp.zeros_like(weights[:1])
    kernel_sums = xp.maximum(kernels.interpolate_field(whitened, field, mesh), lower_bounds)
    return kernel_sums / float(2 * np.pi * bandwidths.prod() * total_weight)


def compute_mean_knn_distance(
    kernels: Kernels, indices: Tensor, squared_distances: Tensor, row_counts: Tensor, duplicate_counts: Tensor
) -> Tensor:
    """Return each query's mean distance to its nearest rows.

    Args:
        indices: Each query's nearest points, at `squared_distances`.
        row_counts: The number of rows of each point.
        duplicate_counts: For each query, the number of additional rows at distance 0.
    """
    xp = kernels.xp
    k = min(ROW_NEIGHBOUR_COUNT, int(row_counts.sum()) - 1)

    def compute_block(block: slice) -> Tensor:
        counts = row_counts[indices[block, :k]]
        nearer_counts = counts.cumsum(1) - counts + duplicate_counts[block, None]
        # How many of each point's rows are among the query's k nearest.
        weights = xp.asarray(xp.minimum(xp.clip(k - nearer_counts, 0, None), counts), dtype=xp.float32)
        return (xp.sqrt(squared_distances[block, :k]) * weights).sum(1) / k

    return xp.concatenate(list(kernels.map(compute_block, kernels.split_into_blocks(len(indices)))))


def compute_distance_scale(mean_distances: Array) -> float:
    """Return the unit of an index's distances: the median of the positive `mean_distances`, or 1."""
    return float(np.median(mean_distances[mean_distances > 0])) if mean_distances.any() else 1.0


def compute_closeness(mean_distances: Tensor, distance_scale: float) -> Tensor:
    """Return the k-NN density: 1 for a row with many duplicates, 1/2 at the median, near 0 for an outlier."""
    return 1 / (1 + mean_distances / distance_scale)
