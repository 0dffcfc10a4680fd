"""Stratified sampling along the index's order."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.hashing import digest_arrays
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.allocation import allocate_neyman, compute_stratum_std, resolve_strata
from typicality.samplers.batch import Batch, Block
from typicality.samplers.length_aware import LengthAwareSampler
from typicality.samplers.lengths import LengthGroups
from typicality.samplers.mixture import Mixture, make_mixture
from typicality.samplers.sequences import generate_stride_permutation, sample_weighted_rows

GROUP_BITS = 3  # each epoch, positions are permuted within groups of 8


class _EpochRandomization(NamedTuple):
    key: tuple[int, int]  # the seed and the epoch
    origin: int  # the first slot
    xor_masks: Array  # permutes the positions within each group
    phases: Array  # the offset of each stratum's systematic sample


class StratifiedSampler(LengthAwareSampler):
    """Draws batches that each cover the dataset evenly: its classes, and the clusters within them.

    By default it is a drop-in replacement for `shuffle=True`: each row occurs once per epoch with weight 1,
    and the last batch may be incomplete. A rank's shard of a batch is stratified too, and so is any
    run of consecutive batches.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        strata: "clusters" (the index's own, within classes), "classes", "density" (H, then L), or one
            label per row. Within a stratum, draws are still spaced evenly along the index's order.
        allocation: "proportional" draws from stratum h in proportion to its size N_h. "neyman" draws
            in proportion to N_h * S_h, fills every batch, and weights rows by (N_h / N) / (n_h / m),
            which keeps the gradient unbiased.
        spread: For "neyman", the standard deviations S_h in the strata's sorted order, or one value or
            vector per row (features, gradients) to compute them from. By default, the index's embedding.
        lengths: Each row's number of tokens. Each batch then holds rows of similar length, which reduces
            padding, and consecutive batches have different lengths.
        max_tokens: With `lengths`, the most padded tokens per step, summed over all ranks. `batch_size` is
            then an upper bound, and each weight is multiplied by its batch's size over the mean size.
        sources: The name of each row's source, for `fractions`.
        fractions: Each source's relative share of the draws and of the objective, by name. Rows are
            repeated or skipped to meet them, and an epoch keeps its length.

    Raises:
        InputError: If an argument is invalid, `strata="classes"` is used without class labels, `spread`
            is passed without `allocation="neyman"` or `fractions` with it, or a row is longer than
            `max_tokens`.

    Example:
        loader = DataLoader(dataset, batch_sampler=StratifiedSampler(index, batch_size=50))
    """

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        strata: str | ArrayLike = "clusters",
        allocation: Literal["proportional", "neyman"] = "proportional",
        spread: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        max_tokens: int | None = None,
        sources: ArrayLike | None = None,
        fractions: Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(index, batch_size, seed)
        if allocation not in ("proportional", "neyman"):
            raise InputError(f"allocation must be proportional or neyman, not {allocation!r}")
        self.needs_weights = allocation == "neyman"
        if spread is not None and not self.needs_weights:
            raise InputError('spread is used only with allocation="neyman"')
        mixture = make_mixture(sources, fractions, len(index))
        if mixture is not None and self.needs_weights:
            raise InputError('fractions and allocation="neyman" both set the number of draws: pass only one')
        self._order = index.arrays["order"]
        self._slot_count = len(index)  # draws per epoch
        self._randomization: _EpochRandomization | None = None
        self._config |= {"allocation": allocation, "strata": None}
        if isinstance(strata, str) and strata == "clusters" and not self.needs_weights:
            self._stratum_sizes = np.bincount(index.arrays["strata"])  # already contiguous in the order
        else:
            codes = resolve_strata(index, strata)
            self._order = self._order[np.argsort(codes[self._order], kind="stable")]
            self._stratum_sizes = np.bincount(codes)
            self._draw_counts = self._stratum_sizes
            if self.needs_weights:
                self._slot_count = len(self) * self.batch_size
                deviations = compute_stratum_std(codes, index.embedding if spread is None else spread)
                self._draw_counts = allocate_neyman(self._stratum_sizes, deviations, self._slot_count)
            self._config["strata"] = digest_arrays({"strata": codes, "draws": self._draw_counts})
        if mixture is not None:
            self._stratify_by_source(mixture)
        self._draws_rows_once = allocation == "proportional" and mixture is None
        self._apply_length_options(lengths, max_tokens)

    def _stratify_by_source(self, mixture: Mixture) -> None:
        """Make the sources the strata. Within each, the order still follows the previous strata."""
        self._order = self._order[np.argsort(mixture.codes[self._order], kind="stable")]
        self._stratum_sizes = np.bincount(mixture.codes)
        self._slot_count = len(self) * self.batch_size
        self._draw_counts = mixture.allocate_draws(self._slot_count)
        self._config["mixture"] = mixture.digest

    def _choose_block_length(self) -> None:
        if self._length_groups is not None:
            self._steps_per_block = self._length_groups.steps_per_epoch

    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Block:
        if self._length_groups is not None:
            return self._draw_epoch_by_length(self._length_groups, self._make_rng(epoch))
        if self._randomization is None or self._randomization.key != (self.seed, epoch):
            self._randomization = self._randomize_epoch(epoch)
        _, origin, xor_masks, phases = self._randomization
        start = first_step * self.batch_size
        stop = min(start + step_count * self.batch_size, self._slot_count)
        positions = generate_stride_permutation(self._slot_count, origin, start, stop)
        weights = np.ones(len(positions), np.float32)
        if not self._draws_rows_once:
            # Map each stratum's slots to a systematic sample of its rows.
            slot_ends = np.cumsum(self._draw_counts)
            strata = np.searchsorted(slot_ends, positions, side="right")
            sizes = self._stratum_sizes[strata]
            draw_counts = self._draw_counts[strata]
            offsets = ((positions - slot_ends[strata] + draw_counts) * sizes + phases[strata]) // draw_counts
            positions = np.cumsum(self._stratum_sizes)[strata] - sizes + offsets
            if self._config["allocation"] == "neyman":
                weights *= sizes / draw_counts * (self._slot_count / len(self.index))
        positions ^= xor_masks.take(positions >> GROUP_BITS)
        return Batch(self._order.take(positions).astype(np.int64), weights)

    def _draw_epoch_by_length(self, groups: LengthGroups, rng: np.random.Generator) -> Block:
        if self._draws_rows_once:
            return groups.partition_rows(rng)
        stratum_rates = self._draw_counts / self._stratum_sizes * (len(self.index) / self._slot_count)
        rates = np.empty(len(self.index), np.float32)
        rates[self._order] = np.repeat(stratum_rates, self._stratum_sizes)
        block = groups.sample_rows(rates, len(self), rng, partial(sample_weighted_rows, rng=rng))
        if "mixture" in self._config:  # the weights must not undo these rates
            return block._replace(weights=block.weights * rates.take(block.indices))
        return block

    def _randomize_epoch(self, epoch: int) -> _EpochRandomization:
        rng = self._make_rng(epoch)
        group_count = (len(self.index) >> GROUP_BITS) + 1
        xor_masks = rng.integers(1 << GROUP_BITS, size=group_count, dtype=np.uint8)
        # In a group that contains a stratum boundary, clear the bits that could move a row across it.
        ends = np.cumsum(self._stratum_sizes)
        np.bitwise_and.at(xor_masks, ends >> GROUP_BITS, ((ends & -ends) - 1).astype(np.uint8))
        origin = int(rng.integers(self._slot_count))
        return _EpochRandomization((self.seed, epoch), origin, xor_masks, rng.integers(self._stratum_sizes))
