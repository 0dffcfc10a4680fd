"""Subsample a large batch by the losses of a forward pass."""

from typing import NamedTuple

import numpy as np

from typicality.core.types import Array
from typicality.samplers.adaptive.planner import mix_with_uniform
from typicality.samplers.sequences import sample_systematic


class ScreenedBatch(NamedTuple):
    """The positions, within a screened batch, of the rows to train on, and their weights."""

    positions: Array
    weights: Array


def screen_batch(strata: Array, weights: Array, losses: Array, keep: int, offset: float) -> ScreenedBatch:
    """Sample `keep` rows systematically across the strata, in proportion to weight times sqrt(loss)."""
    is_finite = np.isfinite(losses)
    min_loss = np.float64(losses[is_finite].min() if is_finite.any() else 0)
    excess_losses = np.where(is_finite, losses - min_loss, 0)
    rates = mix_with_uniform(weights * np.sqrt(excess_losses))
    positions = sample_systematic(np.argsort(strata, kind="stable"), rates, keep, offset)
    return ScreenedBatch(positions, (weights[positions] / rates[positions]).astype(np.float32))
