"""Estimates of a build's quality, from samples small enough to have a negligible cost."""

import numpy as np
from scipy.spatial import KDTree

from typicality.core.types import Array
from typicality_service.kernels.base import Kernels, Tensor
from typicality_service.stages.results import EmbedMetadata
from typicality_service.stages.tsne import compute_normalizer

EMBEDDING_SAMPLE_SIZE = 512
CORRELATION_SAMPLE_SIZE = 8192
PRESERVATION_NEIGHBOUR_COUNT = 10


def measure_embedding_quality(
    kernels: Kernels, indices: Tensor, conditional: Tensor, positions: Tensor
) -> EmbedMetadata:
    """Estimate the KL divergence, and the fraction of the 10 nearest neighbours that are preserved."""
    to_device, to_host = kernels.to_device, kernels.to_host
    node_count = len(positions)
    sample = np.random.default_rng(0).permutation(node_count)[:EMBEDDING_SAMPLE_SIZE].astype(np.int32)
    sample_indices = to_host(indices[to_device(sample)])

    # Add p_i|j to p_j|i for the neighbours j that also have the sampled node i as a neighbour.
    is_mutual = to_host(indices[to_device(sample_indices)]) == sample[:, None, None]
    rows, ranks, reverse_ranks = np.nonzero(is_mutual)
    forward = to_host(conditional[to_device(sample)]).astype(np.float64)
    symmetric = forward + 1e-30
    symmetric[rows, ranks] += to_host(
        conditional[to_device(sample_indices[rows, ranks]), to_device(reverse_ranks)]
    )
    host_positions = to_host(positions)
    squared_distances = ((host_positions[sample_indices] - host_positions[sample, None]) ** 2).sum(2)
    # The ratio p_ij / q_ij is symmetric, so weighting by p_j|i instead of p_ij gives the same sum over pairs.
    ratios = symmetric / (2 * node_count) * (1 + squared_distances) * compute_normalizer(kernels, positions)
    divergence = (forward * np.log(ratios)).sum(1).mean()

    k = min(PRESERVATION_NEIGHBOUR_COUNT, sample_indices.shape[1])
    tree = KDTree(host_positions, leafsize=64, compact_nodes=False, balanced_tree=False)
    _, embedded_indices = tree.query(host_positions[sample], k + 1)
    preservation = (sample_indices[:, :k, None] == embedded_indices[:, None]).any(2).mean()
    return {"kl": round(max(float(divergence), 0.0), 3), "neighbours_kept": round(float(preservation), 3)}


def compute_rank_correlation(first: Array, second: Array) -> float | None:
    """Estimate Spearman's correlation. Return None if either array is constant on the sample."""
    sample = np.random.default_rng(0).permutation(len(first))[:CORRELATION_SAMPLE_SIZE]
    ranks = []
    for values in (first[sample], second[sample]):
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) == 1:
            return None
        ranks.append((np.cumsum(counts) - counts / 2)[inverse])
    return round(float(np.asarray(np.corrcoef(ranks))[0, 1]), 3)
