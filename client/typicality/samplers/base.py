"""The base class of all samplers: iteration over epochs, sharding across ranks, and saved state."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, Self

import numpy as np

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.batch import Batch as Batch
from typicality.samplers.batch import BatchShard, Block, RaggedBlock, ReorderedBlock, shard_batches
from typicality.samplers.cursor import Cursor
from typicality.samplers.distributed import DistributedContext, GatherFunction, is_accelerate_sharding
from typicality.samplers.metrics import DrawStatistics
from typicality.samplers.serialization import SamplerConfig, SamplerState, check_state, encode_state
from typicality.samplers.shuffling import SHUFFLE_KEY, shuffle_batch_slices
from typicality.samplers.stream_order import STREAM_KEY, StreamOrder

BLOCK_ROWS = 1 << 15  # large enough to amortize numpy's per-call overhead, small enough for the CPU cache


class Sampler(ABC):
    """Base class of batch samplers whose batches are addressed by epoch and step.

    A subclass implements `_draw_block`, which draws a block of consecutive batches at once. Its random
    generator is keyed by the block's position, so no batch depends on which batches were drawn earlier.

    A pass is one iteration over the sampler. Under `torch.distributed` it yields this rank's shard of each
    batch. `iter(sampler)` yields lists of row indices, for `DataLoader(batch_sampler=sampler)`. The rows
    of a batch are in random order, unless the subclass keeps related rows adjacent.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. If None, it is 0 unless a trainer or a loaded state supplies one.

    Attributes:
        needs_weights: Whether training must apply `batch.weights`. If so, `iter(sampler)` raises InputError.
        group_size: A batch is split between ranks only at multiples of this many rows.
        max_tokens: The budget of padded tokens per step, if any. With one, batches differ in size.
        cursor: The position of the next batch to draw. Change it with `seek` or `set_epoch`.
        stream_order: If set, as by a `Loader` of a stream, it reorders the draws for sequential reading.

    Raises:
        InputError: If `index` is not an `Index`, `batch_size` is below 1 or `seed` is negative.

    Example:
        sampler = typicality.StratifiedSampler(index, batch_size=50)
        for indices, weights in sampler.batches(epoch=0):
            ...
    """

    needs_weights = False
    group_size = 1
    max_tokens: int | None = None
    stream_order: StreamOrder | None = None
    _draws_rows_once = False  # per epoch
    _lengths: Array | None = None
    _needs_shuffling = True  # whether the rows within a drawn batch follow a pattern

    def __init__(self, index: Index, batch_size: int, seed: int | None) -> None:
        if not isinstance(index, Index):
            raise InputError(f"index must be an Index from typicality.build, not {type(index).__name__}")
        self.index = index
        self.batch_size = check_integer("batch_size", batch_size, 1)
        # The settings that the user left open, which a loaded state supplies.
        self._adopted_settings = {"seed", "shuffle_rows"} if seed is None else {"shuffle_rows"}
        self.seed = 0 if seed is None else check_integer("seed", seed, 0)
        self.cursor = Cursor()
        self._steps_per_epoch = -(-len(index) // self.batch_size)
        self._steps_per_block = max(1, BLOCK_ROWS // self.batch_size)
        self._config: SamplerConfig = {"batch_size": self.batch_size, "drop_last": False}
        self._config["shuffle_rows"] = self._needs_shuffling
        self._ranks: DistributedContext | None = None
        self._statistics = DrawStatistics(len(index))

    @abstractmethod
    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Block:
        """Return `step_count` consecutive batches from `first_step`, concatenated."""

    def _count_earlier_draws(self, epoch: int, first_step: int, block: Block) -> Array | None:
        """Return how often the row of each draw in `block` was drawn before, or None if that is unknown."""
        return np.full(len(block.indices), epoch) if self._draws_rows_once else None

    @property
    def _steps_per_block(self) -> int:
        """A stream overrides the length that the subclass has set."""
        stream_order = self.stream_order
        return self._block_length if stream_order is None else stream_order.get_block_length(len(self))

    @_steps_per_block.setter
    def _steps_per_block(self, step_count: int) -> None:
        self._block_length = step_count

    def __len__(self) -> int:
        return self._steps_per_epoch

    def __copy__(self) -> Self:
        """Return a shallow copy with its own cursor, so that iterating it does not move this sampler."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), cursor=copy.copy(self.cursor))
        duplicate._statistics = DrawStatistics(len(self.index))
        return duplicate

    def __iter__(self) -> Iterator[list[int]]:
        if self.needs_weights:
            raise InputError(
                f"this {type(self).__name__} weights its rows, and plain iteration would drop the weights: "
                "use typicality.torch.Loader, or loop over sampler.batches(epoch) and multiply each row's "
                "loss by batch.weights"
            )
        return self._iter_index_lists()

    def batches(self, epoch: int | None = None) -> Iterator[Batch]:
        """Iterate over one epoch of batches with their weights.

        Args:
            epoch: The epoch to draw. By default, the next one.

        Returns:
            An iterator of this rank's batches. The mean of `losses * batch.weights`, averaged over the
            ranks, equals that of the whole batch.

        Raises:
            InputError: If `epoch` is negative, or `batch_size` is too small for the number of ranks.

        Example:
            for batch in sampler.batches(epoch):
                loss = (compute_losses(batch.indices) * batch.weights).mean()
        """
        return self._iter_batches(None if epoch is None else check_integer("epoch", epoch, 0))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, at which a resumed loop starts."""
        return self.cursor.epoch + self.cursor.step // len(self)

    @property
    def sampler(self) -> Self:
        """This sampler. Lightning and Accelerate look for `set_epoch` on `batch_sampler.sampler`."""
        return self

    @property
    def ranks(self) -> DistributedContext:
        """The processes that split each batch: those given to `shard`, or else torch's default group."""
        return self._ranks or DistributedContext.from_torch()

    def shard(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        group: Any = None,
        gather: GatherFunction | None = None,
    ) -> Self:
        """Set the processes that split each batch, in place of torch's default process group.

        Args:
            rank: This process's rank. `shard(0, 1)` gives it whole batches.
            world_size: The number of ranks.
            group: The data-parallel torch process group, in place of `rank` and `world_size`.
            gather: For feedback without torch, a function that takes this rank's array and returns the
                arrays of all ranks, stacked in rank order.

        Returns:
            This sampler.

        Raises:
            InputError: If `rank` or `world_size` is out of range, or `group` is not the only argument.

        Example:
            sampler.shard(group=mesh.get_group("data"))
        """
        if group is None:
            world_size = check_integer("world_size", world_size, 1)
            rank = check_integer("rank", rank, 0, world_size - 1)
            self._ranks = DistributedContext(rank, world_size, gather=gather)
        elif (rank, world_size, gather) == (None, None, None):
            self._ranks = DistributedContext.from_torch(group)
        else:
            raise InputError("shard takes either a group, or a rank and a world_size")
        return self

    def full_batches(self) -> Self:
        """Drop each epoch's last batch if it is incomplete, as `drop_last=True` does.

        Returns:
            This sampler. One with weights is unchanged: its batches are full, or limited by `max_tokens`.

        Raises:
            InputError: If the index has fewer than `batch_size` rows.

        Example:
            sampler = typicality.StratifiedSampler(index, batch_size=50).full_batches()
        """
        if not self.needs_weights:
            if len(self.index) < self.batch_size:
                raise InputError(f"{len(self.index)} rows cannot fill a batch_size of {self.batch_size}")
            self._steps_per_epoch = len(self.index) // self.batch_size
            self._config["drop_last"] = True
        return self

    def seek(self, epoch: int, step: int = 0) -> None:
        """Make the next pass begin at a given batch.

        Args:
            epoch: The batch's epoch.
            step: Its step within that epoch. With `len(self)`, the pass is empty.

        Raises:
            InputError: If `epoch` or `step` is out of range.

        Example:
            sampler.seek(epoch=2, step=10)
        """
        self.cursor.seek(check_integer("epoch", epoch, 0), check_integer("step", step, 0, len(self)))

    def reset(self, default_seed: int | None = None) -> None:
        """Return to epoch 0 and discard all feedback, as for a new training run.

        Args:
            default_seed: The seed to use from now on, if the constructor was given none.

        Raises:
            InputError: If `default_seed` applies and is negative.

        Example:
            sampler.reset(default_seed=42)
        """
        if default_seed is not None and "seed" in self._adopted_settings:
            self.seed = check_integer("seed", default_seed, 0)
        self.seek(0)
        self.cursor.is_initial = True
        self._config["shuffle_rows"] = self._needs_shuffling
        self._statistics = DrawStatistics(len(self.index))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. A restored step within that epoch is kept.

        It warns if `epoch` precedes a restored mid-epoch position, since data would be replayed.

        Args:
            epoch: The epoch to draw next.

        Raises:
            InputError: If `epoch` is negative.

        Example:
            for epoch in range(sampler.epoch, epochs):
                sampler.set_epoch(epoch)
        """
        cursor = self.cursor
        if check_integer("epoch", epoch, 0) < cursor.epoch and cursor.step and not cursor.started:
            warnings.warn(
                f"the sampler was set to resume in epoch {cursor.epoch}, but epoch {epoch} was requested, so "
                "data will be replayed: start the loop at sampler.epoch, or call seek to rewind explicitly",
                stacklevel=2,
            )
        if cursor.started or epoch != cursor.epoch:
            self.seek(epoch)

    def state_dict(self) -> SamplerState:
        """Return the sampler's settings and the position of the next batch to draw.

        Returns:
            A JSON-serializable dict, which is identical on all ranks.

        Example:
            torch.save({"sampler": sampler.state_dict()}, "checkpoint.pt")
        """
        return encode_state(self.get_config(), self.epoch, self.cursor.step % len(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved state.

        Args:
            state: The result of `state_dict()`, saved with any number of ranks. A sampler that was given
                no seed adopts the state's.

        Raises:
            InputError: If `state` is malformed, has a later version, or was saved with another index,
                sampler class, seed, batch size or option.

        Example:
            sampler.load_state_dict(torch.load("checkpoint.pt")["sampler"])
        """
        check_state(state, self.get_config(), self._adopted_settings)
        self.seed = check_integer("seed", state.get("seed"), 0)
        self._config["shuffle_rows"] = check_flag("shuffle_rows", state.get("shuffle_rows", False))
        self.seek(state["epoch"], state["step"])
        self.cursor.is_initial = False

    def get_metrics(self) -> dict[str, float]:
        """Return figures to log. They are equal on all ranks, and the call does not synchronize a device.

        Returns:
            `coverage`, the fraction of rows drawn since the sampler was created or reset;
            `effective_sample_size`, that of a recent batch's weights, in rows; `padding`, with `lengths`, the
            fraction of recent tokens that are padding; `variance_reduction`, the estimated factor by which
            the sampling rates divide the gradient's variance, which is 1 for a sampler without feedback; and
            `discounted_fraction`, the fraction of rows whose weight `noisy_labels=True` at least halves.

        Example:
            wandb.log(sampler.get_metrics())
        """
        metrics = self._statistics.compute_metrics(self.batch_size, self._lengths)
        return metrics | {"variance_reduction": 1.0, "discounted_fraction": 0.0}

    def get_config(self) -> SamplerConfig:
        """Return the settings that determine the batches, which `Loader` compares between ranks."""
        config = self._config.copy()
        if self.stream_order is not None:
            config["stream"] = self.stream_order.describe_settings(self.ranks.world_size)
        return {"sampler": type(self).__name__, "index": self.index.digest, "seed": self.seed, **config}

    def iter_shards(self, epoch: int | None = None) -> Iterator[BatchShard]:
        """Yield this rank's shuffled shard of each batch of `epoch`, by default the next, for `Loader`."""
        ranks = self.ranks
        batch_size = self.batch_size
        if ranks.world_size > -(-batch_size // self.group_size):
            raise InputError(
                f"batch_size counts all ranks, and {batch_size} rows are too few for {ranks.world_size} ranks"
            )
        shards: deque[BatchShard] = deque()
        counted_block = block_counts = None
        for block, batch_slice in self._iter_batch_slices(epoch):
            if block is not counted_block:
                step = self.cursor.step - 1
                block_counts = self._count_earlier_draws(
                    self.cursor.epoch, step - step % self._steps_per_block, block
                )
                if block_counts is not None and isinstance(block, ReorderedBlock):
                    block_counts = block_counts.take(block.permutation)
                counted_block = block
            if not shards:
                if not isinstance(block, RaggedBlock):  # sharding many batches in one call is cheaper
                    batch_slice = slice(batch_slice.start, batch_slice.stop + BLOCK_ROWS)
                batches = Batch(block.indices[batch_slice], block.weights[batch_slice])
                draw_counts = None if block_counts is None else block_counts[batch_slice]
                shards += self._shard_from_cursor(batches, draw_counts, ranks)
            yield shards.popleft()

    def _shard_from_cursor(
        self, batches: Batch, draw_counts: Array | None, ranks: DistributedContext
    ) -> list[BatchShard]:
        """Shard concatenated `batches`, the first of which the cursor has just passed."""
        epoch = self.cursor.epoch
        first_step = self.cursor.step - 1
        width = min(self.batch_size, len(batches.indices))  # an incomplete last batch gets its own call
        rng = self._make_rng(SHUFFLE_KEY, SHUFFLE_KEY, epoch)
        rng.bit_generator.advance(first_step * self.batch_size)  # type: ignore[attr-defined]
        sort_keys = rng.random((len(batches.indices) // width, width))
        shards = shard_batches(
            batches, draw_counts, (epoch, first_step), self.seed, sort_keys, ranks, self.group_size
        )
        if self.max_tokens is None:
            return shards
        relative_size = width * len(self) / len(self.index)
        return [shard._replace(scale=shard.scale * relative_size) for shard in shards]

    def _make_rng(self, *key: int) -> np.random.Generator:
        """Return a generator whose stream is independent for each seed and `key`."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _iter_index_lists(self) -> Iterator[list[int]]:
        if self.ranks.world_size == 1:
            for block, positions in self._iter_batch_positions(None):
                yield block.indices[positions].tolist()
        elif is_accelerate_sharding():
            raise InputError(
                "this sampler splits each batch between the ranks, and Accelerate would split them again: "
                "use typicality.torch.Loader with typicality.torch.accelerate.prepare"
            )
        else:
            for shard in self.iter_shards():
                yield shard.batch.indices.tolist()

    def _iter_batches(self, epoch: int | None) -> Iterator[Batch]:
        if self.ranks.world_size == 1:
            for block, positions in self._iter_batch_positions(epoch):
                yield Batch(block.indices[positions], block.weights[positions])
        else:
            for shard in self.iter_shards(epoch):
                yield shard.batch

    def _iter_batch_positions(self, epoch: int | None) -> Iterator[tuple[Block, slice | Array]]:
        """Yield each batch of a single process as a block, and its rows' positions in the order of output."""
        batch_slices = self._iter_batch_slices(epoch)
        if self._config["shuffle_rows"]:
            return shuffle_batch_slices(batch_slices, self.cursor, self._make_rng)
        return batch_slices

    def _iter_batch_slices(self, epoch: int | None) -> Iterator[tuple[Block, slice]]:
        """Yield each unsharded batch of a pass as a block and a slice. The first `next` moves the cursor."""
        cursor = self.cursor
        batch_size = self.batch_size
        if epoch is None:
            epoch, _ = cursor.next_pass_position
        self.set_epoch(epoch)
        epoch, next_step = cursor.start_pass()
        while next_step < len(self):
            block_start = next_step - next_step % self._steps_per_block
            block_stop = min(block_start + self._steps_per_block, len(self))
            step_count = block_stop - block_start
            block = self._draw_block(epoch, block_start, step_count)
            if self.stream_order is not None:
                rng = self._make_rng(STREAM_KEY, STREAM_KEY, epoch, block_start)
                world_size = self.ranks.world_size
                block = self.stream_order.reorder_block(block, step_count, batch_size, world_size, rng)
            regular_bounds = range(0, (step_count + 1) * batch_size, batch_size)
            bounds = block.bounds if isinstance(block, RaggedBlock) else regular_bounds
            remaining_bounds = bounds[next_step - block_start : step_count + 1]
            statistics = self._statistics
            statistics.start_block(block, remaining_bounds)
            for step, (start, stop) in enumerate(pairwise(remaining_bounds), next_step + 1):
                # Assigned inline, since a method call per step is measurable. All three fields are set,
                # because the caller may have moved the cursor since the last step.
                cursor.epoch = epoch
                cursor.step = step
                cursor.started = True
                statistics.stop = stop
                yield block, slice(start, stop)
            next_step = block_stop
