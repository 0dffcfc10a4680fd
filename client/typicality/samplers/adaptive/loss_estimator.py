"""Predict each row's loss, relative to the mean loss, from the losses that training reported."""

from dataclasses import dataclass

import numpy as np

from typicality.core.types import Array
from typicality.index import Index
from typicality.samplers.adaptive.feedback import FeedbackBatch

LEVEL_COUNT = 16  # bins of a label's fit in the index. An unobserved row gets the mean loss of its level
INITIAL_CONFIDENCE = 0.9  # the weight of a row's own loss directly after it is observed
CONFIDENCE_DECAY = 0.8  # per epoch
MOMENTUM = 0.3  # of the moving average of a row's losses, which augmentation and dropout make noisy
LEVEL_DECAY = 0.5  # of a level's sums, per update
PRIOR_WEIGHT = 3  # of a level's prior loss, in rows
MAX_OUTLIER_ROWS = 3
NORMALIZATION_WINDOW_ROWS = 500  # a loss is divided by the mean of about this many from adjacent steps
MAX_STATISTICS_ROWS = 20_000  # an update's level sums use about this many of its latest rows


@dataclass
class LossHistory:
    """The estimator's arrays that change during training.

    Attributes:
        last_losses: The moving average of each row's relative loss.
        confidences: The weight of `last_losses` in each row's prediction. Its level's mean has the rest.
        level_loss_sums: Per level, the decayed sum of relative losses, weighted by inverse sampling rate.
        level_weight_sums: Per level, the decayed sum of those weights.
        withheld_losses: Each row's relative loss that is not yet in `last_losses`, or NaN.
    """

    last_losses: Array
    confidences: Array
    level_loss_sums: Array
    level_weight_sums: Array
    withheld_losses: Array


class LossEstimator:
    """Blends a row's own losses, while they are recent, with the mean of rows whose labels fit as well.

    The fit is from the label's reference probability or, without one, the neighbours' agreement with it.
    """

    def __init__(self, index: Index) -> None:
        row_count = len(index)
        fit = index.arrays.get("agreement", np.ones(row_count, np.float32))
        if "reference_probability" in index.arrays:  # the root gives more levels to the many easy rows
            fit = 1 - np.sqrt(1 - np.fmin(index.arrays["reference_probability"], 1))
        self._row_levels = (fit * np.float32(LEVEL_COUNT - 1) + np.float32(0.5)).astype(np.uint8)
        self._prior_losses = (1.05 - np.linspace(0, 1, LEVEL_COUNT)) / (1.05 - fit.mean(dtype=np.float64))
        self.history = LossHistory(
            last_losses=np.zeros(row_count, np.float32),
            confidences=np.zeros(row_count, np.float32),
            level_loss_sums=np.zeros(LEVEL_COUNT),
            level_weight_sums=np.zeros(LEVEL_COUNT),
            withheld_losses=np.full(row_count, np.nan, np.float32),
        )

    @property
    def has_observations(self) -> bool:
        return bool(self.history.level_weight_sums.any())

    def predict_losses(self) -> Array:
        history = self.history
        loss_sums = history.level_loss_sums + PRIOR_WEIGHT * self._prior_losses
        level_means = loss_sums / (history.level_weight_sums + PRIOR_WEIGHT)
        predictions: Array = level_means.astype(np.float32)[self._row_levels]
        if self.has_observations:
            residuals = history.last_losses - predictions
            residuals *= history.confidences
            predictions += residuals
        return predictions

    def update_estimates(self, feedback: FeedbackBatch, rates: Array, is_withheld: Array) -> None:
        """Add `feedback` on rows that were drawn at the sampling `rates`. Non-finite scores are ignored.

        An entry marked in `is_withheld` affects only its level's mean, until `release_losses`.
        """
        is_finite = np.isfinite(feedback.scores)
        if not is_finite.any():
            return
        if not is_finite.all():
            feedback = feedback.select_rows(is_finite)
            is_withheld = is_withheld[is_finite]
        steps, rows = feedback.steps, feedback.rows
        inverse_rates = 1 / rates.take(rows)
        losses = compute_relative_losses(feedback, inverse_rates)
        self.history.confidences *= np.float32(CONFIDENCE_DECAY ** (len(rows) / len(rates)))
        self._update_rows(rows[~is_withheld], losses[~is_withheld])
        self.history.withheld_losses[rows[is_withheld]] = losses[is_withheld]
        # Start at a step boundary, because the order within a step depends on the number of ranks.
        start = np.searchsorted(steps, steps[-min(MAX_STATISTICS_ROWS, len(steps))])
        self._update_levels(rows[start:], losses[start:].astype(np.float64), inverse_rates[start:])

    def release_losses(self, is_released: Array) -> None:
        """Apply the withheld losses of the rows in the mask `is_released`."""
        withheld_losses = self.history.withheld_losses
        rows = np.flatnonzero(is_released & ~np.isnan(withheld_losses))
        self._update_rows(rows, withheld_losses.take(rows))
        withheld_losses[rows] = np.nan

    def _update_rows(self, rows: Array, losses: Array) -> None:
        history = self.history
        momentum = history.confidences[rows] * np.float32(MOMENTUM / INITIAL_CONFIDENCE)
        history.last_losses[rows] = losses + momentum * (history.last_losses[rows] - losses)
        history.confidences[rows] = INITIAL_CONFIDENCE

    def _update_levels(self, rows: Array, losses: Array, weights: Array) -> None:
        history = self.history
        levels = self._row_levels.take(rows)
        loss_sums = np.bincount(levels, losses * weights, LEVEL_COUNT)
        weight_sums = np.bincount(levels, weights, LEVEL_COUNT)
        history.level_loss_sums = LEVEL_DECAY * history.level_loss_sums + loss_sums
        history.level_weight_sums = LEVEL_DECAY * history.level_weight_sums + weight_sums


def compute_relative_losses(feedback: FeedbackBatch, weights: Array) -> Array:
    """Remove the scores' offset, scale and trend over steps, and clip outliers."""
    steps, rows, scores, _ = feedback
    losses = _shift_and_clip(rows, scores)
    window_count = max(len(steps) // NORMALIZATION_WINDOW_ROWS, 1)
    first_steps = np.linspace(steps[0], steps[-1] + 1, window_count, endpoint=False)
    starts = np.unique(np.searchsorted(steps, first_steps.astype(np.int64)))
    means = np.add.reduceat(losses * weights, starts) / np.add.reduceat(weights, starts, dtype=np.float64)
    means = np.repeat(means, np.diff(starts, append=len(steps)))
    relative_losses: Array = np.divide(losses, means, out=np.ones(len(steps), np.float32), where=means > 0)
    return relative_losses


def _shift_and_clip(rows: Array, scores: Array) -> Array:
    """Subtract the 1st percentile, and clip to between 0 and 10 times the range up to the 99.5th."""
    quantile_positions = [len(scores) // 100, -1 - len(scores) // 200, -1]
    low, high, maximum = np.sort(scores)[quantile_positions].astype(np.float64)
    # An outlier row is drawn so often that it could fill the top 0.5% by itself, so look below it.
    while True:
        outlier_rows = np.unique(rows[scores >= high])
        if len(outlier_rows) > MAX_OUTLIER_ROWS:
            break
        is_outlier = np.isin(rows, outlier_rows)
        if is_outlier.all():
            break
        high = np.float64(scores[~is_outlier].max())
    losses: Array = scores - low
    losses.clip(0, 10 * (high - low) if high > low else maximum - low, out=losses)
    return losses
