"""Gaussian affinities of a given perplexity, in torch."""

import math

import torch
from torch import Tensor

from typicality_service.kernels.base import Affinities

NEWTON_ITERATIONS = 14  # fixed, because a convergence test would synchronize with the device


def calibrate_affinities(squared_distances: Tensor, perplexity: float) -> Tensor:
    """Solve for each row's log precision by Newton's method, with bisection as the safeguard."""
    shifted = squared_distances - squared_distances[:, :1]
    scale = shifted[:, min(int(perplexity), shifted.shape[1] - 1), None]
    shifted = shifted / torch.where(scale > 0, scale, shifted[:, -1:]).clamp(min=1e-30)
    log_precision = torch.ones_like(scale)
    low = torch.full_like(scale, -40)
    high = torch.full_like(scale, 40)
    for _ in range(NEWTON_ITERATIONS):
        x = (shifted * log_precision.exp()).clamp(max=40)
        weights = (-x).exp()
        total = weights.sum(1, keepdim=True)
        weights /= total
        mean = (weights * x).sum(1, keepdim=True)
        variance = (weights * x * x).sum(1, keepdim=True) - mean * mean
        entropy_error = total.log() + mean - math.log(perplexity)
        low = torch.where(entropy_error > 0, log_precision, low)
        high = torch.where(entropy_error > 0, high, log_precision)
        log_precision = log_precision + (entropy_error / variance.clamp(min=1e-9)).clamp(-3, 3)
        is_bracketed = (low <= log_precision) & (log_precision <= high)
        log_precision = torch.where(is_bracketed, log_precision, (low + high) / 2)
    return weights


def symmetrize_affinities(indices: Tensor, weights: Tensor, min_weight: float) -> Affinities:
    row_count = len(weights)
    weights = torch.where(weights >= min_weight, weights, 0)
    weights /= 2 * weights.sum(1, keepdim=True)
    rows, ranks = weights.nonzero(as_tuple=True)
    columns = indices[rows, ranks].long()
    half_weights = weights[rows, ranks]
    # An entry's key is its flat index in the dense matrix.
    keys, entries = torch.cat([rows * row_count + columns, columns * row_count + rows]).unique(
        return_inverse=True
    )
    # Deterministic, because an entry has at most two terms, and addition commutes.
    values = torch.zeros_like(keys, dtype=torch.float32).index_add_(0, entries, half_weights.repeat(2))
    offsets = torch.searchsorted(keys, torch.arange(row_count + 1, device=keys.device) * row_count)
    return Affinities(offsets, (keys % row_count).int(), values)
