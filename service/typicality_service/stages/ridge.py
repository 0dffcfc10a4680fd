"""Kernel ridge regression with closed-form leave-one-out predictions.

The design matrix has an intercept, the scaled features, and Gaussian kernel values against a few of the
points. The model is fitted on a sample of distinct rows, so its cost does not depend on the row count.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from typicality.core.types import Array
from typicality_service.kernels.base import Kernels, Tensor

MAX_LINEAR_WIDTH = 1024  # wider rows are folded to this width by a count sketch
CENTER_COUNT = 256
# The two parts of the design matrix each have a mean squared row norm of about 1.
PENALTY = 1.0
KERNEL_JITTER = 1e-3
# The multiply-adds spent on the leverages. Beyond it, a random projection approximates them.
LEVERAGE_BUDGET = 2**30
MIN_LEVERAGE_WIDTH = 64
MAX_LEVERAGE = 0.99
BLOCK_ROWS = 2048


class DesignMap(NamedTuple):
    """Maps scaled rows and their points to rows of the design matrix."""

    linear_factor: float
    centers: Tensor
    squared_width: float

    def compute_design(self, kernels: Kernels, linear: Tensor, points: Tensor) -> Tensor:
        xp = kernels.xp
        kernel_values = self.compute_kernel(kernels, points)
        return xp.hstack([linear * self.linear_factor, kernel_values, xp.ones_like(kernel_values[:, :1])])

    def compute_kernel(self, kernels: Kernels, points: Tensor) -> Tensor:
        xp = kernels.xp
        exponents = points @ (self.centers.T * (2 / self.squared_width))
        exponents -= (points * points).sum(1)[:, None] / self.squared_width
        exponents -= (self.centers * self.centers).sum(1) / self.squared_width
        return xp.exp(xp.clip(exponents, -30, 0, out=exponents), out=exponents)


class RidgeModel(NamedTuple):
    """A fitted model.

    Attributes:
        weights: One row per output, of shape (output_count, design_width).
        leverages: The diagonal of the hat matrix, one per fitted row. The leave-one-out prediction of a
            fitted row is `(prediction - leverage * target) / (1 - leverage)`.
    """

    design_map: DesignMap
    weights: Tensor
    leverages: Array

    def predict_rows(self, kernels: Kernels, linear: Tensor, points: Tensor) -> Array:
        """Return every output of each row. The design matrix is not formed, which saves a copy."""
        linear_width = linear.shape[1]
        outputs = linear @ self.weights[:, :linear_width].T * self.design_map.linear_factor
        outputs += self.design_map.compute_kernel(kernels, points) @ self.weights[:, linear_width:-1].T
        return kernels.to_host(outputs + self.weights[:, -1])

    def predict_pairs(
        self, kernels: Kernels, linear: Tensor, points: Tensor, rows: Array, outputs: Array
    ) -> Array:
        """Return output `outputs[i]` of row `rows[i]`, at a cost that is independent of the output count."""
        design = self.design_map.compute_design(kernels, linear, points)
        predictions = np.empty(len(rows), np.float32)
        for block in kernels.split_into_blocks(len(rows), BLOCK_ROWS):
            factors = design[kernels.to_device(rows[block])], self.weights[kernels.to_device(outputs[block])]
            predictions[block] = kernels.to_host(kernels.xp.einsum("ij,ij->i", *factors))
        return predictions


def fold_columns(kernels: Kernels, rows: Tensor) -> Tensor:
    """Return at most `MAX_LINEAR_WIDTH` columns whose inner products estimate those of `rows`."""
    row_count, width = rows.shape
    if width <= MAX_LINEAR_WIDTH:
        return rows
    xp = kernels.xp
    padded = xp.zeros((row_count, width + -width % MAX_LINEAR_WIDTH), dtype=xp.float32, device=kernels.device)
    padded[:, :width] = rows * kernels.to_device(
        np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)
    )
    return padded.reshape(row_count, -1, MAX_LINEAR_WIDTH).sum(1)


def fit_ridge(
    kernels: Kernels, linear: Tensor, points: Tensor, targets: scipy.sparse.csr_array
) -> RidgeModel:
    """Fit `targets`, one column per output, from `linear`, a result of `fold_columns`, and `points`."""
    rng = np.random.default_rng(0)
    design_map = _fit_design_map(kernels, linear, points, rng)
    blocks = kernels.split_into_blocks(len(points), BLOCK_ROWS)
    designs = list(
        kernels.map(lambda block: design_map.compute_design(kernels, linear[block], points[block]), blocks)
    )
    gram = sum(kernels.to_host(part).astype(np.float64) for part in kernels.map(lambda d: d.T @ d, designs))
    moments = sum(targets[block].T @ kernels.to_host(d) for block, d in zip(blocks, designs, strict=True))

    center_kernel = kernels.to_host(design_map.compute_kernel(kernels, design_map.centers))
    penalty = scipy.linalg.block_diag(
        np.eye(linear.shape[1]), center_kernel + KERNEL_JITTER * np.eye(len(center_kernel)), KERNEL_JITTER
    )
    # The second term exceeds the float32 rounding error of `gram`, so that the sum is positive definite.
    rounding_margin = np.diag(np.diag(gram)) * 1e-5
    factor = scipy.linalg.cholesky(gram + PENALTY * penalty + rounding_margin, check_finite=False)
    weights = scipy.linalg.cho_solve((factor, False), np.transpose(moments), check_finite=False)

    width = len(factor)
    probe_count = max(MIN_LEVERAGE_WIDTH, LEVERAGE_BUDGET // (len(points) * width))
    if probe_count >= width:
        probes = np.eye(width)
    else:
        probes = np.linalg.qr(rng.standard_normal((width, probe_count)))[0] * np.sqrt(width / probe_count)
    whitening = kernels.to_device(scipy.linalg.solve_triangular(factor, probes).astype(np.float32))
    leverages = kernels.map(lambda design: kernels.to_host(((design @ whitening) ** 2).sum(1)), designs)
    return RidgeModel(
        design_map,
        kernels.to_device(weights.T.astype(np.float32)),
        np.minimum(np.concatenate(list(leverages)), MAX_LEVERAGE),
    )


def _fit_design_map(kernels: Kernels, linear: Tensor, points: Tensor, rng: np.random.Generator) -> DesignMap:
    chosen = kernels.to_device(rng.permutation(len(points))[:CENTER_COUNT])
    centers = points[chosen]
    return DesignMap(
        linear_factor=_compute_median_squared_norm(kernels.to_host(linear[chosen])) ** -0.5,
        centers=centers,
        squared_width=_compute_median_squared_norm(kernels.to_host(centers)),
    )


def _compute_median_squared_norm(rows: Array) -> float:
    squared_norms = np.square(rows, dtype=np.float64).sum(axis=1)
    is_positive = squared_norms > 1e-20
    return float(np.median(squared_norms[is_positive])) if is_positive.any() else 1.0
