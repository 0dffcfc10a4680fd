"""Algorithm 2 of Peng, Li and Wang (2019): typicality sampling with a user-defined set H."""

from typing import Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_mask, as_vectors
from typicality.core.types import Array
from typicality.core.validation import check_integer, check_number
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.partition import select_top_fraction
from typicality.samplers.typical import TypicalitySampler

ITERATION_COUNT = 400
MAX_SWAPS_PER_ITERATION = 2048


class TypicalityOptions(TypedDict, total=False):
    """The options that `RepresentativeSampler` passes on to `TypicalitySampler`."""

    share: float
    unbiased: bool
    fade: int | None


class RepresentativeSampler(TypicalitySampler):
    """A `TypicalitySampler` whose set H is given, instead of taken from the index's density.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        high: The rows of H, as row indices or a mask: your own, or `representative_rows(gradients)`.
        **options: `share`, `unbiased` and `fade`, as for `TypicalitySampler`.

    Raises:
        InputError: If `high` is invalid, `gamma` is passed, or `TypicalitySampler` rejects the options.

    Example:
        sampler = RepresentativeSampler(index, batch_size=50, high=representative_rows(gradients))
    """

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        high: ArrayLike,
        **options: Unpack[TypicalityOptions],
    ) -> None:
        if "gamma" in options:
            raise InputError("high determines the size of H, so gamma must not be passed")
        if isinstance(index, Index):  # the base class raises for any other type
            mask = as_mask(high, len(index))
            split = {"high": np.flatnonzero(mask), "low": np.flatnonzero(~mask)}
            index = Index(index.id, index.arrays | split, index.info)
        super().__init__(index, batch_size, seed, **options)


def representative_rows(
    gradients: ArrayLike, gamma: float = 0.5, *, match: Literal["mean", "sum"] = "mean", seed: int = 0
) -> Array:
    """Select a set H that approximately satisfies the paper's Assumption 4 for the given gradients.

    It starts from the rows nearest to the mean, and swaps rows with L while that reduces the residual.

    Args:
        gradients: One vector per row, for example from `typicality.torch.gradient_sketches`.
        gamma: The fraction of rows in H.
        match: "mean" makes H's mean gradient equal the full gradient, so that the batch gradient is unbiased.
            "sum" makes L's gradients cancel, as the paper's proofs require. The expected batch gradient is
            then beta times the full gradient.
        seed: The seed for the choice of candidate swaps.

    Returns:
        The sorted row indices of H.

    Raises:
        InputError: If `gradients` is not finite, `gamma` is outside (0, 1), or `match` is unknown.

    Example:
        high = representative_rows(typicality.torch.gradient_sketches(model, loss_fn, dataset))
    """
    if match not in ("mean", "sum"):
        raise InputError(f"match must be mean or sum, not {match!r}")
    vectors = as_vectors(gradients)
    mean = vectors.mean(axis=0, dtype=np.float64)
    distances = np.linalg.norm(vectors - mean.astype(vectors.dtype), axis=1)
    is_high = select_top_fraction(-distances, check_number("gamma", gamma, 0, 1, inclusive=False))
    high = np.flatnonzero(is_high)
    low = np.flatnonzero(~is_high)
    target_sum = mean * (len(high) if match == "mean" else len(vectors))
    residual = target_sum - vectors[high].sum(0, np.float64)
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    swap_count = min(MAX_SWAPS_PER_ITERATION, len(high), len(low))
    for _ in range(ITERATION_COUNT):
        from_high = rng.choice(len(high), swap_count, replace=False)
        from_low = rng.choice(len(low), swap_count, replace=False)
        changes = vectors[low[from_low]] - vectors[high[from_high]].astype(np.float64)
        gains = 2 * changes @ residual - np.einsum("ij,ij->i", changes, changes)
        improving = np.argsort(-gains)[: np.count_nonzero(gains > 0)]
        if len(improving):  # together they may overshoot, so apply only the best prefix
            residuals = residual - np.cumsum(changes[improving], axis=0)
            last = np.linalg.norm(residuals, axis=1).argmin()
            residual = residuals[last]
            from_high = from_high[improving[: last + 1]]
            from_low = from_low[improving[: last + 1]]
            high[from_high], low[from_low] = low[from_low], high[from_high]
    return np.sort(high)
