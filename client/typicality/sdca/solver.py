"""Minimize sum_i cost_i * loss(w.x_i, y_i) + |w|^2 / 2 by coordinate ascent on its dual."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.sdca.kernels import (
    COST,
    CURVATURE,
    DUAL,
    LOGIT,
    STATE_COLUMN_COUNT,
    TARGET,
    compute_duality_gap,
    run_dual_ascent,
)
from typicality.sdca.losses import HINGE, LOGISTIC, SQUARED

# Over-relaxation: steps use this fraction of each row's curvature. The longer steps speed up the dual's
# slowest directions, and with any factor above 0.5 every step still increases the dual objective.
CURVATURE_FACTOR = 0.65
MIN_AVERAGING_INTERVAL = 1024  # coordinate steps between two averaged iterates
MAX_AVERAGED_ITERATES = 32
MAX_GAP_CHECK_INTERVAL = 10  # passes
MAX_ACTIVE_SET_REPEATS = 256  # per pass


class Solution(NamedTuple):
    """The result of `solve_dual`.

    Attributes:
        weights: One weight per feature, followed by that of the constant feature.
        gap: The duality gap, relative to the objective at w = 0.
        pass_count: The number of passes that were run.
    """

    weights: Array
    gap: float
    pass_count: int


class DualProblem:
    """The dual variables of one problem, and the primal weights that correspond to them."""

    def __init__(
        self,
        features: Array | sparse.csr_array,
        intercept_scale: float,
        loss: int,
        targets: Array,
        costs: Array,
    ) -> None:
        row_count, feature_count = features.shape
        if isinstance(features, np.ndarray):
            csr_arrays = features.reshape(-1), None, np.arange(row_count + 1) * feature_count
        else:
            csr_arrays = features.data, features.indices, features.indptr
        squared_norms = row_norms(features, squared=True) + intercept_scale**2
        self.state = np.zeros((row_count, STATE_COLUMN_COUNT))
        self.state[:, TARGET] = targets
        self.state[:, COST] = costs
        self.state[:, CURVATURE] = CURVATURE_FACTOR * costs * squared_norms
        self.state[:, LOGIT] = -40  # sigmoid(-40) equals the initial dual variable, 0, to rounding
        self.loss = loss
        self.weights = np.zeros(feature_count + 1)
        self.outputs = np.zeros(row_count)
        self._kernel_arguments = (*csr_arrays, intercept_scale, loss, self.state)
        self._gap_scale = _compute_objective_at_zero(loss, targets, costs) or 1.0
        if not (np.isfinite(self.state[:, CURVATURE].max()) and math.isfinite(self._gap_scale)):
            raise InputError("X, y or C is too large: the squared row norms or targets, times C, overflow")

    def run_pass(self, rows: Array) -> tuple[Array, float]:
        """Take a step on each of `rows`. Return averaged weights, and the dual's relative increase.

        Each step adds noise to the weights, so their average over the second half of the pass is much
        closer to the optimum than the last iterate.
        """
        half = len(rows) // 2
        interval = max(MIN_AVERAGING_INTERVAL, len(self.weights), half // MAX_AVERAGED_ITERATES)
        dual_increase = self._run_steps(rows[:half])
        weight_sum = self.weights.copy()
        starts = range(half, len(rows), interval)
        for start in starts:
            dual_increase += self._run_steps(rows[start : start + interval])
            weight_sum += self.weights
        return weight_sum / (len(starts) + 1), dual_increase / self._gap_scale

    def compute_gap(self, weights: Array) -> float:
        """Return the relative duality gap at `weights`, an upper bound on their suboptimality."""
        difference = weights - self.weights
        loss_gap = compute_duality_gap(*self._kernel_arguments, weights, self.outputs)
        return max(loss_gap + float(difference @ difference) / 2, 0) / self._gap_scale

    def repeat_by_curvature(self, rows: Array) -> Array:
        """Return `rows`, with each repeated k times if its curvature is k times their mean.

        As with importance sampling, the convergence rate then depends on the mean row norm, not the largest.
        """
        scores = self.state[rows, CURVATURE] + 1
        return np.repeat(rows, np.maximum(scores * len(rows) / scores.sum(), 1).astype(np.int64))

    def find_active_rows(self) -> Array:
        """Return the hinge rows whose dual variable may still change, as of the last `compute_gap`."""
        gradients = 1 - self.state[:, TARGET] * self.outputs
        duals = self.state[:, DUAL]
        is_at_bound = ((duals == 0) & (gradients < 0)) | ((duals == 1) & (gradients > 0))
        max_free_gradient = np.abs(gradients[~is_at_bound]).max(initial=0)
        return np.flatnonzero(~is_at_bound | (np.abs(gradients) < max_free_gradient))

    def _run_steps(self, rows: Array) -> float:
        return run_dual_ascent(*self._kernel_arguments, self.weights, rows)


def solve_dual(
    problem: DualProblem,
    tol: float,
    max_passes: int,
    rng: np.random.Generator,
    get_epoch_rows: Callable[[int], Array] | None,
) -> Solution:
    """Run passes until the gap is at most `tol`, each over `get_epoch_rows(epoch)` or else a shuffle."""
    row_count = len(problem.state)
    use_shrinking = problem.loss == HINGE and get_epoch_rows is None
    active_rows = problem.repeat_by_curvature(np.arange(row_count))
    gap = math.inf
    gap_per_increase = 1.0
    last_checked_pass = 0
    for pass_count in range(1, max_passes + 1):
        if get_epoch_rows is not None:
            rows = get_epoch_rows(pass_count - 1)
        else:  # a small active set is repeated, so that a pass has about `row_count` steps
            repeats = np.clip(row_count // max(len(active_rows), 1), 1, MAX_ACTIVE_SET_REPEATS)
            rows = rng.permuted(np.broadcast_to(active_rows, (repeats, len(active_rows))), axis=1).ravel()
        weights, dual_increase = problem.run_pass(rows)
        # Computing the gap costs a pass. It is about proportional to the dual's increase, which predicts it.
        may_have_converged = dual_increase * gap_per_increase <= 1.5 * tol
        is_check_due = pass_count in (last_checked_pass + MAX_GAP_CHECK_INTERVAL, max_passes)
        if use_shrinking or may_have_converged or is_check_due:
            gap = problem.compute_gap(weights)
            last_checked_pass = pass_count
            if gap <= tol:
                break
            gap_per_increase = gap / max(dual_increase, 1e-300)
            if use_shrinking:
                active_rows = problem.repeat_by_curvature(problem.find_active_rows())
    return Solution(weights, gap, pass_count)


def _compute_objective_at_zero(loss: int, targets: Array, costs: Array) -> float:
    if loss == SQUARED:
        return float(costs @ targets**2 / 2)
    if loss == LOGISTIC:
        return float(costs.sum() * math.log(2))
    return float(costs.sum())
