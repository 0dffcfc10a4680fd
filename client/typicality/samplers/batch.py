"""A step's row indices and weights, whole or as one rank's shard."""

from typing import NamedTuple, Self

import numpy as np

from typicality.core.types import Array
from typicality.samplers.cursor import Position
from typicality.samplers.distributed import DistributedContext
from typicality.samplers.draws import Draws


class Batch(NamedTuple):
    """The rows of one step.

    Attributes:
        indices: Row indices, as int64 of shape (row_count,).
        weights: The factor by which to multiply each row's loss, as float32 of the same shape.

    Example:
        indices, weights = next(sampler.batches(epoch=0))
    """

    indices: Array
    weights: Array


class RaggedBlock(NamedTuple):
    """Concatenated batches whose sizes may differ. Batch i runs from `bounds[i]` to `bounds[i + 1]`."""

    indices: Array
    weights: Array
    bounds: Array

    @classmethod
    def from_batch_sizes(cls, indices: Array, batch_weights: Array, sizes: Array) -> Self:
        """Return the block in which batch i has `sizes[i]` rows, each with the weight `batch_weights[i]`."""
        weights = np.repeat(batch_weights.astype(np.float32), sizes)
        return cls(indices, weights, np.cumulative_sum(sizes, dtype=np.int64, include_initial=True))


class ReorderedBlock(NamedTuple):
    """Concatenated batches whose draw i is draw `permutation[i]` of the block that the sampler drew."""

    indices: Array
    weights: Array
    permutation: Array


# Consecutive batches. All but a `RaggedBlock` are split at multiples of the batch size.
type Block = Batch | RaggedBlock | ReorderedBlock


class BatchShard(NamedTuple):
    """One rank's part of a step.

    Attributes:
        scale: The shard's size divided by the mean shard size, or 0 if it is only padding. Under a token
            budget, that mean is also over steps. The weights already include this factor.
        normalized_weights: The weights divided by the shard's size, so that the mean loss is a dot product.
        draw_counts: Each row's number of earlier draws, or None if the sampler does not count them.
    """

    epoch: int
    step: int
    batch: Batch
    scale: float
    normalized_weights: Array
    seed: int
    draw_counts: Array | None

    @property
    def draws(self) -> Draws | None:
        return None if self.draw_counts is None else Draws(self.seed, self.batch.indices, self.draw_counts)


def shard_batches(
    batches: Batch,
    draw_counts: Array | None,
    position: Position,
    seed: int,
    sort_keys: Array,
    ranks: DistributedContext,
    group_size: int,
) -> list[BatchShard]:
    """Return this rank's shard of each of the concatenated `batches`, which begin at `position`.

    Each shard is shuffled by `sort_keys`, which has shape (step_count, batch_size).
    """
    epoch, first_step = position
    step_count, batch_size = sort_keys.shape
    shard_slice = ranks.get_shard_slice(batch_size, group_size)
    positions = sort_keys[:, shard_slice].argsort() + shard_slice.start
    scale = positions.shape[1] * ranks.world_size / batch_size
    if not scale:  # DDP hangs unless every rank steps, so pad an empty shard with rows of weight 0
        positions = np.tile(np.arange(min(group_size, batch_size)), (step_count, 1))
    positions += batch_size * np.arange(step_count)[:, None]
    indices = batches.indices.take(positions)
    weights = batches.weights.take(positions) * scale
    normalized_weights = weights / positions.shape[1]
    counts = [None] * step_count if draw_counts is None else draw_counts.take(positions)
    return [
        BatchShard(
            epoch,
            first_step + i,
            Batch(indices[i], weights[i]),
            scale,
            normalized_weights[i],
            seed,
            counts[i],
        )
        for i in range(step_count)
    ]
