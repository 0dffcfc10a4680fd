"""Importance sampling from fixed scores."""

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.hashing import digest_array
from typicality.core.types import Array
from typicality.core.validation import check_flag, check_number, format_row_indices
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.base import Batch, Sampler
from typicality.samplers.sequences import generate_stride_permutation

CELL_WIDTH = 8  # of the lookup table that narrows the search for an interval


class ImportanceSampler(Sampler):
    """Draws row i with probability p_i proportional to its score, and weights it by 1 / (n p_i).

    The gradient is unbiased for any scores, and its variance is minimal if they are the rows' gradient
    norms. Rows are drawn with replacement, each in constant expected time, and every batch is full.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        scores: One non-negative number per row: your own, `typicality.lipschitz_bounds` or
            `typicality.torch.gradient_norms`.
        floor: Scores are clipped from below at this fraction of their mean. Every row can then be drawn,
            and no weight exceeds 1 + 1 / floor.
        stratify: Draw one row from each of `batch_size` equally probable segments of the index's order,
            which never increases the variance. If False, the draws are independent.

    Raises:
        InputError: If an argument is invalid, or `scores` is negative, non-finite or all zero.

    Example:
        for batch in ImportanceSampler(index, batch_size=50, scores=scores).batches(epoch):
            losses = loss_fn(model(X[batch.indices]), y[batch.indices])
            (losses * torch.from_numpy(batch.weights)).mean().backward()
    """

    needs_weights = True

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        scores: ArrayLike,
        floor: float = 0.01,
        stratify: bool = True,
    ) -> None:
        super().__init__(index, batch_size, seed)
        scores = _validate_scores(scores, len(index))
        floor = check_number("floor", floor, 1e-6, 1)
        self._stratify = check_flag("stratify", stratify)
        self._config |= {"scores": digest_array(scores), "floor": floor, "stratify": self._stratify}
        # In the index's order, row i gets an interval of [0, n) of length n p_i. In place, to save memory.
        self._edges = np.zeros(len(index) + 1)
        lengths = self._edges[1:]
        lengths[:] = scores.take(index.order)
        lengths /= lengths.max()  # so that the sum cannot overflow
        np.maximum(lengths, floor * lengths.mean(), out=lengths)
        lengths /= lengths.mean()
        np.cumsum(lengths, out=lengths)
        self._edges[-1] = len(index)
        cell_starts = np.arange(0, len(index) + CELL_WIDTH + 1, CELL_WIDTH)
        self._first_intervals = np.searchsorted(self._edges[1:-1], cell_starts, "right")

    @property
    def probabilities(self) -> Array:
        """Each row's probability of being selected in one draw."""
        probabilities = np.empty(len(self.index))
        probabilities[self.index.order] = np.diff(self._edges) / len(self.index)
        return probabilities

    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Batch:
        rng = self._make_rng(epoch, first_step)
        batch_size = self.batch_size
        points = rng.random((step_count, batch_size))
        if self._stratify:  # segments are in low-discrepancy order, so a rank's shard is stratified too
            shifts = rng.integers(batch_size, size=(step_count, 1))
            segments = (generate_stride_permutation(batch_size, 0, 0, batch_size) + shifts) % batch_size
            points = (points + segments) / batch_size
        positions = self._find_intervals(points.ravel() * len(self.index))
        weights = 1 / (self._edges[positions + 1] - self._edges[positions])
        return Batch(self.index.order[positions].astype(np.int64), weights.astype(np.float32))

    def _find_intervals(self, points: Array) -> Array:
        """Return the index of the interval that contains each point, by bisection within its cell.

        Cells are equally probable and contain n edges in total, so the expected cost does not grow with n.
        """
        cells = points.astype(np.int64) // CELL_WIDTH
        low: Array = self._first_intervals[cells]
        high = self._first_intervals[cells + 1]
        active = np.flatnonzero(low < high)
        while len(active):
            middle = (low[active] + high[active]) >> 1
            is_above = self._edges[middle + 1] <= points[active]
            low[active[is_above]] = middle[is_above] + 1
            high[active[~is_above]] = middle[~is_above]
            active = active[low[active] < high[active]]
        return low


def _validate_scores(scores: ArrayLike, row_count: int) -> Array:
    values = as_array(scores, "scores")
    if values.shape != (row_count,) or values.dtype.kind not in "biuf":
        raise InputError(
            f"scores must be one number for each of {row_count} rows, not {values.dtype} {values.shape}"
        )
    if not 0 <= values.min() <= values.max() < np.inf:
        invalid_rows = np.flatnonzero(~np.isfinite(values) | (values < 0))
        raise InputError(f"scores are negative, NaN or infinite in {format_row_indices(invalid_rows)}")
    if not values.any():
        raise InputError("scores are all zero")
    return values
