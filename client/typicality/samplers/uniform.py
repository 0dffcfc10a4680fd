"""Uniform sampling, the baseline for every other sampler."""

import numpy as np

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer
from typicality.index import Index
from typicality.samplers.base import Batch, Sampler


class UniformSampler(Sampler):
    """Shuffles the rows each epoch, as `shuffle=True` does.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        independent: Draw each batch as an independent simple random sample, as in Algorithm 1 of Peng, Li
            and Wang (2019). A row may then occur several times in an epoch, or not at all.

    Raises:
        InputError: If an argument is invalid, or `independent` is set and `batch_size` exceeds the row count.

    Example:
        loader = DataLoader(dataset, batch_sampler=UniformSampler(index, batch_size=50))
    """

    _needs_shuffling = False  # the order is random, or a subclass keeps related rows adjacent

    def __init__(
        self, index: Index, batch_size: int, seed: int | None = None, *, independent: bool = False
    ) -> None:
        super().__init__(index, batch_size, seed)
        self._independent = check_flag("independent", independent)
        if self._independent:
            check_integer("batch_size", batch_size, 1, len(index))
        self._draws_rows_once = not self._independent
        self._config["independent"] = self._independent
        self._permutation = np.empty(0, np.int64)
        self._permutation_key: tuple[int, int] | None = None  # its seed and epoch

    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Batch:
        batch_size = self.batch_size
        if self._independent:
            rng = self._make_rng(epoch, first_step)
            rows = np.ravel(
                [rng.choice(len(self.index), batch_size, replace=False) for _ in range(step_count)]
            )
        else:
            if self._permutation_key != (self.seed, epoch):
                self._permutation = self._permute_rows(self._make_rng(epoch))
                self._permutation_key = (self.seed, epoch)
            rows = self._permutation[first_step * batch_size : (first_step + step_count) * batch_size].copy()
        return Batch(rows, np.ones(len(rows), np.float32))

    def _permute_rows(self, rng: np.random.Generator) -> Array:
        """Return a permutation in which every row is equally likely at every position."""
        return rng.permutation(len(self.index))
