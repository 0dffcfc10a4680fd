"""Slow float64 reference implementations of the kernels, written from the definitions."""

import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy


def find_nearest_neighbours(points, k):
    """Return the indices and squared distances of each point's `k` nearest other points."""
    squared_distances = cdist(points, points, "sqeuclidean")
    np.fill_diagonal(squared_distances, np.inf)
    indices = np.argsort(squared_distances, axis=1, kind="stable")[:, :k]
    return indices, np.take_along_axis(squared_distances, indices, axis=1)


def compute_conditional_affinities(squared_distances, perplexity):
    def calibrate_row(row):
        def compute_entropy_error(log_precision):
            return entropy(softmax(-np.exp(log_precision) * row)) - np.log(perplexity)

        return softmax(-np.exp(brentq(compute_entropy_error, -60, 60)) * row)

    return np.array([calibrate_row(row) for row in squared_distances.astype(float)])


def compute_joint_affinities(indices, conditional):
    """Return the dense matrix of p_ij, which sums to 1."""
    dense = np.zeros((len(indices), len(indices)))
    np.put_along_axis(dense, indices.astype(int), conditional, axis=1)
    return (dense + dense.T) / (2 * len(dense))


def compute_cauchy_kernel(positions):
    kernel = 1 / (1 + cdist(positions, positions, "sqeuclidean"))
    np.fill_diagonal(kernel, 0)
    return kernel


def compute_kl_divergence(joint, positions):
    kernel = compute_cauchy_kernel(positions)
    is_edge = joint > 0
    return np.sum(joint[is_edge] * np.log(joint[is_edge] * kernel.sum() / kernel[is_edge]))


def compute_tsne_gradient(joint, positions, exaggeration=1):
    kernel = compute_cauchy_kernel(positions)
    forces = (exaggeration * joint - kernel / kernel.sum()) * kernel
    return 4 * (forces.sum(axis=1)[:, None] * positions - forces @ positions)


def compute_overlap(first, second):
    """Return the mean fraction of each row of `first` that occurs in the same row of `second`."""
    return (first[:, :, None] == second[:, None]).any(axis=2).mean()
