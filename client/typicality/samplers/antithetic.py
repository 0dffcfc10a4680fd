"""Antithetic sampling: rows are drawn in pairs whose gradient noise cancels."""

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.hashing import digest_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.uniform import UniformSampler


class AntitheticSampler(UniformSampler):
    """Shuffles pairs of rows. Each row occurs once per epoch, with weight 1.

    Every row is equally likely at every position, so the gradient is unbiased for any pairing. If partners'
    gradients have correlation r, its variance is 1 + r times that of shuffling.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks. An even value keeps every pair in one batch.
        seed: The random seed. See `Sampler`.
        partners: Each row's partner, as `opposite_pairs` returns them. With an odd number of rows, one row
            is its own partner.

    Raises:
        InputError: If an argument is invalid, `partners` is not mutual, or several rows are unpaired.

    Example:
        partners = typicality.opposite_pairs(signs[:, None] * X)  # a linear classifier's first gradients
        loader = DataLoader(dataset, batch_sampler=AntitheticSampler(index, 50, partners=partners))
    """

    group_size = 2

    def __init__(
        self, index: Index, batch_size: int, seed: int | None = None, *, partners: ArrayLike
    ) -> None:
        super().__init__(index, batch_size, seed)
        partners = as_array(partners, "partners")
        rows = np.arange(len(index))
        if partners.shape != rows.shape or partners.dtype.kind not in "iu":
            raise InputError(f"partners must be one row index for each of {len(index)} rows")
        partners = partners.astype(np.int64)
        if partners.min() < 0 or partners.max() >= len(index) or (partners[partners] != rows).any():
            raise InputError("partners must be mutual: partners[partners[i]] == i for every row i")
        self._unpaired_rows = rows[partners == rows]
        if len(self._unpaired_rows) > 1:
            raise InputError(
                f"{len(self._unpaired_rows)} rows are their own partners, and at most one may be"
            )
        self._pairs = np.column_stack([rows, partners])[rows < partners]
        self._config["partners"] = digest_array(partners)

    def _permute_rows(self, rng: np.random.Generator) -> Array:
        pairs = rng.permuted(self._pairs[rng.permutation(len(self._pairs))], axis=1)
        permutation = np.concatenate([pairs.ravel(), self._unpaired_rows])
        if len(self._unpaired_rows):  # swap it with a random row, or it would always be last
            position = int(rng.integers(len(permutation)))
            permutation[[position, -1]] = permutation[[-1, position]]
        return permutation
