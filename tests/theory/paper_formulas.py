"""The formulas of Peng, Li and Wang (2019) as printed, and exact errors by enumerating every batch.

In the paper's notation, a batch of m rows takes n1 from H and n2 from L.
"""

from itertools import combinations, product

import numpy as np


def enumerate_batches(*strata):
    """Return all batches, one per row, that take `count` of `rows` from each stratum `(rows, count)`."""
    return np.array([sum(parts, ()) for parts in product(*(combinations(*stratum) for stratum in strata))])


def compute_exact_moments(gradients, batches):
    """Return the squared bias and the variance of the batches' mean gradients."""
    means = gradients[batches].mean(axis=1)
    return np.sum((means.mean(axis=0) - gradients.mean(axis=0)) ** 2), means.var(axis=0).sum()


def compute_beta(high_size, low_size, n1, n2):
    return n1 * (high_size + low_size) / ((n1 + n2) * high_size)


def evaluate_lemma_3(high, low, n1, n2):
    full_gradient = np.concatenate([high, low]).mean(axis=0)
    m = n1 + n2
    return (
        (compute_beta(len(high), len(low), n1, n2) - 1) ** 2 * (full_gradient @ full_gradient)
        + (1 - n1 / len(high)) * n1 / m**2 * np.sum((high - full_gradient) ** 2) / (len(high) - 1)
        + (1 - n2 / len(low)) * n2 / m**2 * np.sum(low**2) / (len(low) - 1)
    )


def evaluate_theorem_1(mu_over_l, beta2, high_size, low_size, n1, n2):
    """Return the contraction factor of the expected suboptimality per step."""
    m = n1 + n2
    return (
        1
        - mu_over_l
        + (1 - n1 / high_size) * 2 * n1 * (beta2 + 2) / m**2
        + (1 - n2 / low_size) * n2 * (beta2 + 1) / (2 * m**2)
        + (compute_beta(high_size, low_size, n1, n2) - 1) ** 2
    )


def compute_cube_roots(m, extra_term=0.0):
    """Return the cube roots of the optimal beta formula, with `extra_term` added under the square root."""
    root = np.sqrt(m**3 / 27 + extra_term)
    return np.cbrt(m / 4 + root), np.cbrt(m / 4 - root)
