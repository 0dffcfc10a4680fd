"""Typicality sampling: Algorithm 3 of Peng, Li and Wang (2019)."""

import math

import numpy as np

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer, check_number
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.base import Batch, Sampler

FADE_LEVELS = 64  # the share is constant within a block, so a fade spans at least this many blocks


class TypicalitySampler(Sampler):
    """The paper's sampler: most of each batch comes from the high-density set H, and the rest from L.

    A batch of m rows has n1 = round(share * m) rows from H and n2 = m - n1 from L, each an independent
    simple random sample. An epoch has as many batches as with shuffling, and all are full.

    By default the gradient is biased towards H, as in the paper. That lowers the batch loss, so measure
    progress on held-out data.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        share: The fraction of each batch that is drawn from H.
        gamma: The fraction of rows in H. By default, the index's.
        unbiased: Weight rows of H by (N1 / N) / (n1 / m), and rows of L by (N2 / N) / (n2 / m).
        fade: Anneal `share` to H's fraction of the rows over this many steps, counted across epochs.
            Afterwards every row is equally likely.

    Raises:
        InputError: If an argument is invalid, n1 or n2 is 0 or exceeds the size of its set, or the paper's
            condition (9), n1 / N1 >= n2 / N2, does not hold.

    Example:
        loader = DataLoader(dataset, batch_sampler=TypicalitySampler(index, batch_size=50))
    """

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        share: float = 0.8,
        gamma: float | None = None,
        unbiased: bool = False,
        fade: int | None = None,
    ) -> None:
        super().__init__(index, batch_size, seed)
        high, low = (index.high, index.low) if gamma is None else index.split(gamma)
        self._high, self._low = high, low
        self._high_per_batch = round(check_number("share", share, 0, 1, inclusive=False) * self.batch_size)
        self._fade = None if fade is None else check_integer("fade", fade, 1)
        self.needs_weights = check_flag("unbiased", unbiased)
        self._config |= {"share": self._high_per_batch / self.batch_size, "gamma": len(high) / len(index)}
        self._config |= {"unbiased": self.needs_weights, "fade": self._fade}
        if self._fade:
            self._steps_per_block = min(self._steps_per_block, max(1, self._fade // FADE_LEVELS))
        self._check_counts()

    def _check_counts(self) -> None:
        n1 = self._high_per_batch
        n2 = self.batch_size - n1
        high_size, low_size = len(self._high), len(self._low)
        prefix = f"a batch of {self.batch_size} takes {n1} rows from H and {n2} from L"
        if not (n1 and n2):
            raise InputError(f"{prefix}, but needs at least one of each: increase batch_size or change share")
        if n1 > high_size or n2 > low_size:
            raise InputError(f"{prefix}, but H has {high_size} rows and L has {low_size}: reduce batch_size")
        if n1 * low_size < n2 * high_size:
            raise InputError(
                f"{prefix}, which have {high_size} and {low_size} rows. That violates the paper's "
                "condition (9), n1 / N1 >= n2 / N2: increase share or reduce gamma"
            )

    def _compute_expected_high_count(self, global_step: int) -> float:
        proportional_count = self.batch_size * len(self._high) / len(self.index)
        progress = min(global_step / self._fade, 1) if self._fade else 0
        return self._high_per_batch + progress * (proportional_count - self._high_per_batch)

    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Batch:
        rng = self._make_rng(epoch, first_step)
        batch_size = self.batch_size
        high_size, low_size = len(self._high), len(self._low)
        expected_count = self._compute_expected_high_count(epoch * len(self) + first_step)
        high_count = math.floor(expected_count)
        if rng.random() < expected_count % 1:  # stochastic rounding
            high_count += 1
        low_count = batch_size - high_count
        # Interleave H and L evenly, so that each rank's shard of a batch has the same proportions.
        is_high = (np.arange(batch_size) * high_count + rng.integers(batch_size)) % batch_size < high_count
        indices = np.empty((step_count, batch_size), np.int64)
        indices[:, is_high] = self._high.take(_draw_simple_samples(rng, high_size, step_count, high_count))
        indices[:, ~is_high] = self._low.take(_draw_simple_samples(rng, low_size, step_count, low_count))
        weights = np.ones((step_count, batch_size), np.float32)
        if self.needs_weights:
            rows_per_draw = np.where(
                is_high, high_size / expected_count, low_size / (batch_size - expected_count)
            )
            weights *= rows_per_draw * batch_size / len(self.index)
        return Batch(indices.ravel(), weights.ravel())


def _draw_simple_samples(
    rng: np.random.Generator, row_count: int, sample_count: int, sample_size: int
) -> Array:
    """Draw independent samples from range(row_count), each without replacement and in random order."""
    # Sampling with replacement is faster, and uniform if no row repeats. Redraw only the other samples.
    samples = rng.integers(row_count, size=(sample_count, sample_size), dtype=np.uint32)
    sorted_samples = np.sort(samples, axis=1)
    has_duplicate = (sorted_samples[:, 1:] == sorted_samples[:, :-1]).any(axis=1)
    for i in np.flatnonzero(has_duplicate):
        samples[i] = rng.choice(row_count, sample_size, replace=False)
    return samples
