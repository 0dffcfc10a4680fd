"""The exact error of a batch's mean gradient, computed from per-row gradients."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_mask, as_vectors
from typicality.core.types import Array
from typicality.core.validation import check_integer

__all__ = ["Moments", "simple_error", "two_stratum_error"]


class Moments(NamedTuple):
    """The bias-variance decomposition of a batch gradient's mean squared error.

    Attributes:
        squared_bias: The squared distance between the expected batch gradient and the full gradient.
        variance: The batch gradient's variance, summed over its components.
    """

    squared_bias: float
    variance: float

    @property
    def error(self) -> float:
        """The expected squared distance from the full gradient: `squared_bias + variance`."""
        return self.squared_bias + self.variance


def compute_variance_of_mean(sum_of_squares: float, row_count: int, sample_size: int) -> float:
    """Return the variance of the mean of `sample_size` of `row_count` rows, drawn without replacement.

    `sum_of_squares` is the sum of the rows' squared distances from their mean.
    """
    return (1 - sample_size / row_count) * sum_of_squares / max(row_count - 1, 1) / sample_size


def simple_error(gradients: ArrayLike, batch_size: int) -> float:
    """Compute the gradient error of a simple random sample, by Lemma 2 of Peng, Li and Wang (2019).

    Args:
        gradients: One gradient per row, of shape (rows, parameters).
        batch_size: The number of rows drawn, without replacement.

    Returns:
        The expected squared distance between the batch's mean gradient and the full gradient.

    Raises:
        InputError: If `gradients` is not finite, or `batch_size` is not from 1 to the number of rows.

    Example:
        ```python
        error = simple_error(gradients, batch_size=50)
        ```
    """
    vectors = as_vectors(gradients).astype(np.float64)
    return _compute_sampling_variance(vectors, check_integer("batch_size", batch_size, 1, len(vectors)))


def two_stratum_error(gradients: ArrayLike, high: ArrayLike, from_high: int, from_low: int) -> Moments:
    """Compute the gradient error of an unweighted batch of simple random samples from H and from L.

    The result is exact for any H: it needs none of the paper's assumptions.

    Args:
        gradients: One gradient per row, of shape (rows, parameters).
        high: The rows of H, as indices or a boolean mask. The other rows form L.
        from_high: The number of rows drawn from H, without replacement.
        from_low: The number of rows drawn from L, without replacement.

    Returns:
        The squared bias and the variance of the batch's mean gradient.

    Raises:
        InputError: If `gradients` is not finite, `high` is invalid, or a count is not from 1 to the size of
            its stratum.

    Example:
        ```python
        squared_bias, variance = two_stratum_error(gradients, index.high, from_high=40, from_low=10)
        ```
    """
    vectors = as_vectors(gradients).astype(np.float64)
    is_high = as_mask(high, len(vectors))
    strata = vectors[is_high], vectors[~is_high]
    sample_sizes = (
        check_integer("from_high", from_high, 1, len(strata[0])),
        check_integer("from_low", from_low, 1, len(strata[1])),
    )
    bias = -vectors.mean(axis=0)
    variance = 0.0
    for stratum, sample_size in zip(strata, sample_sizes, strict=True):
        fraction = sample_size / sum(sample_sizes)
        bias += fraction * stratum.mean(axis=0)
        variance += fraction**2 * _compute_sampling_variance(stratum, sample_size)
    return Moments(float(bias @ bias), variance)


def _compute_sampling_variance(vectors: Array, sample_size: int) -> float:
    sum_of_squares = float(vectors.var(axis=0).sum()) * len(vectors)
    return compute_variance_of_mean(sum_of_squares, len(vectors), sample_size)
