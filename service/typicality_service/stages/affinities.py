"""The input affinities of t-SNE."""

from typicality_service.kernels.base import Affinities, Kernels, Tensor


def compute_conditional_affinities(kernels: Kernels, squared_distances: Tensor, perplexity: float) -> Tensor:
    """Return p_j|i over each point's neighbours. `perplexity` is capped at a third of the other points."""
    max_perplexity = max((len(squared_distances) - 1) / 3, 1.0)
    return kernels.calibrate_affinities(squared_distances, min(perplexity, max_perplexity))


def compute_joint_affinities(
    kernels: Kernels, indices: Tensor, conditional: Tensor, prune_threshold: float = 0
) -> Affinities:
    """Return n times the joint probabilities (p_j|i + p_i|j) / 2n.

    Each p_j|i below `prune_threshold` times the uniform probability 1 / k is dropped, and its row rescaled.
    """
    return kernels.symmetrize_affinities(indices, conditional, prune_threshold / indices.shape[1])
