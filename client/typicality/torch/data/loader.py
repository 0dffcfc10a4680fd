"""A data loader that yields each batch with its row weights, and tracks the position of training."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from typicality.core.types import Array
from typicality.core.validation import check_flag
from typicality.errors import InputError
from typicality.samplers import AdaptiveSampler, Sampler
from typicality.samplers.batch import BatchShard
from typicality.samplers.cursor import Position
from typicality.samplers.serialization import SamplerState
from typicality.torch.data.batch_rows import Rows
from typicality.torch.data.current_draws import set_current_draws
from typicality.torch.data.mixup import CollatedBatch, ObservingCollate, track_batch
from typicality.torch.data.seeding import SeededIndices
from typicality.torch.data.tensor_dataset import BatchedTensorDataset, fetch_items
from typicality.torch.data.validation import check_dataset, check_ranks_agree
from typicality.torch.streams.reader import StreamReader
from typicality.torch.streams.stream import Stream

RESERVED_OPTIONS = ("batch_sampler", "batch_size", "shuffle")


class Loader:
    """Yields `(batch, rows)`: the batch that a DataLoader would yield, and the `Rows` that weight its loss.

    It is not a subclass of DataLoader, so no framework rebuilds it or shards it a second time.

    Args:
        dataset: A map-style dataset whose item i is row i of the sampler's index. Or a `Stream`, or a
            streaming dataset that `Stream` accepts, whose rows are matched with the index by id.
        sampler: The sampler that selects the batches.
        check: Compare a sample of the dataset's keys, labels or content with the index. The lengths are
            always compared.
        **options: For the underlying DataLoader, such as `num_workers`, `collate_fn` and `drop_last`.

    Raises:
        InputError: If the dataset does not match the index, if `options` has `batch_sampler`, `batch_size`,
            `shuffle` or `in_order=False`, or if prefetching would reach an explicit `delay`.

    Example:
        loader = Loader(dataset, AdaptiveSampler(index, batch_size=64, epochs=3), num_workers=2)
        for (x, y), rows in loader:
            logits = model(x)
            rows.loss(F.cross_entropy(logits, y, reduction="none"), logits=logits).backward()
    """

    def __init__(self, dataset: Any, sampler: Sampler, *, check: bool = True, **options: Any) -> None:
        if not isinstance(sampler, Sampler):
            raise InputError(f"sampler must be a typicality.Sampler, not {type(sampler).__name__}")
        if reserved := [name for name in RESERVED_OPTIONS if name in options]:
            raise InputError(f"the sampler selects the batches, so Loader takes no {' or '.join(reserved)}")
        if not options.get("in_order", True):
            raise InputError("Loader needs in_order=True, to match each batch with its rows")
        check_sample = check_flag("check", check)
        if isinstance(dataset, Stream | IterableDataset):
            stream = dataset if isinstance(dataset, Stream) else Stream(dataset)
            dataset = stream.attach_sampler(sampler, options.get("num_workers", 0))
        else:
            check_dataset(dataset, sampler.index, check_sample=check_sample)
        if check_flag("drop_last", options.pop("drop_last", False)):
            sampler.full_batches()
        self.dataset = dataset
        self.sampler = sampler
        self._adaptive_sampler = sampler if isinstance(sampler, AdaptiveSampler) else None
        self._batch_sampler = _QueuedBatchSampler(sampler, seed_workers=bool(options.get("num_workers")))
        # Without its own generator, each pass would advance the global one and change dropout after a resume.
        options["generator"] = options.get("generator") or torch.Generator().manual_seed(sampler.seed)
        has_callbacks = any(options.get(name) is not None for name in ("collate_fn", "worker_init_fn"))
        if not has_callbacks and BatchedTensorDataset.supports_dataset(dataset):
            dataset = BatchedTensorDataset(dataset)
            options["collate_fn"] = list
        elif options.get("collate_fn") is not None and sampler.needs_weights:
            options["collate_fn"] = ObservingCollate(options["collate_fn"])
        self._data_loader = DataLoader(dataset, batch_sampler=self._batch_sampler, **options)
        # With prefetching, the sampler's cursor runs ahead of both positions.
        self._delivered_position = sampler.cursor.position  # after the last batch yielded
        self._trained_position: Position | None = None  # after the last Rows.loss call, if there has been one
        self._is_pass_unfinished = False
        self.check_prefetch_depth(0)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Any, Rows]]:
        cursor = self.sampler.cursor
        pending_shards = self._start_pass()
        for batch in self._load_batches():
            set_current_draws(None)
            shard = pending_shards.popleft()
            self._delivered_position = shard.epoch, shard.step + 1
            batch, mixings = batch if isinstance(batch, CollatedBatch) else (batch, [])
            # Mixing rows changes nothing if their weights are equal and their losses are not used.
            record = (
                track_batch(batch, mixings, len(shard.batch.indices)) if self.sampler.needs_weights else None
            )
            yield batch, Rows(shard, self._record_losses, record)
            if pending_shards is not self._batch_sampler.pending_shards or not cursor.started:
                raise InputError(
                    "iterator invalidated: iter(loader), set_epoch(), seek(), reset() or load_state_dict() "
                    "was called during iteration"
                )
        self._is_pass_unfinished = False

    @property
    def epoch(self) -> int:
        """The epoch of the next pass after `load_state_dict`, at which a resumed loop starts."""
        return self._get_resume_position()[0]

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. Without this call, each pass takes the next epoch.

        Args:
            epoch: The epoch to load next. A restored step within that epoch is kept.

        Raises:
            InputError: If `epoch` is negative.

        Example:
            for epoch in range(loader.epoch, epochs):
                loader.set_epoch(epoch)
        """
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> SamplerState:
        """Return the sampler's state at the first batch that has not been trained on.

        That is the batch after the last call of `Rows.loss` or, in a loop that never calls it, the batch
        after the last one yielded.

        Returns:
            A JSON-serializable dict. Any one rank can save it.

        Example:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        state = self.sampler.state_dict()
        state["epoch"], state["step"] = self._get_resume_position()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved state.

        Args:
            state: The result of `state_dict()`, saved with any number of ranks and workers.

        Raises:
            InputError: If `state` does not match the sampler. See `Sampler.load_state_dict`.

        Example:
            loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
        """
        self.sampler.load_state_dict(state)

    def check_prefetch_depth(self, buffered_batches: int) -> None:
        """Ensure that no batch is drawn before the feedback that it depends on can exist.

        Args:
            buffered_batches: How many batches a framework holds in addition to those that workers prefetch.

        Raises:
            InputError: If an adaptive sampler was given a `delay` that is too short.
        """
        depth = buffered_batches + self._data_loader.num_workers * (self._data_loader.prefetch_factor or 0)
        if self._adaptive_sampler is not None:
            self._adaptive_sampler.allow_prefetching(depth)

    def _start_pass(self) -> deque[BatchShard]:
        """Move the sampler to the start of the next pass, and return that pass's queue of shards."""
        sampler = self.sampler
        start = sampler.cursor.next_pass_position
        if self._adaptive_sampler is not None and sampler.cursor.is_initial and start != (0, 0):
            warnings.warn(
                f"AdaptiveSampler starts in epoch {start[0]} without its loss history: restore it with "
                "loader.load_state_dict, or under Lightning use typicality.torch.lightning.DataModule",
                stacklevel=3,
            )
        sampler.seek(*start)
        self._delivered_position = start
        if self._trained_position is not None:
            self._trained_position = start
        self._is_pass_unfinished = True
        self._batch_sampler.pending_shards = deque()
        check_ranks_agree(sampler, start)
        if isinstance(self.dataset, StreamReader) and sampler.stream_order is not None:
            self.dataset.resize_buffers(sampler.stream_order, sampler.ranks.world_size)
        return self._batch_sampler.pending_shards

    def _load_batches(self) -> Iterable[Any]:
        loader = self._data_loader
        if loader.num_workers or loader.pin_memory:
            return loader
        # A DataLoader iterator would add only overhead here, which is measurable in a small model's step.
        return (loader.collate_fn(fetch_items(loader.dataset, rows)) for rows in self._batch_sampler)

    def _get_resume_position(self) -> Position:
        cursor = self.sampler.cursor
        if not cursor.started:
            return cursor.position
        epoch, step = self._trained_position or self._delivered_position
        # After the last batch but still inside the loop, resume the same pass, which is now empty.
        if step == len(self) and not self._is_pass_unfinished:
            return epoch + 1, 0
        return epoch, step

    def _record_losses(
        self, shard: BatchShard, losses: torch.Tensor | Array, logits: torch.Tensor | None
    ) -> None:
        self._trained_position = shard.epoch, shard.step + 1
        if self._adaptive_sampler is not None:
            # Copy a tensor, since the caller may modify it. On the CPU, numpy copies and concatenates faster.
            if not isinstance(losses, np.ndarray):
                losses = losses.numpy(force=True).copy() if losses.is_cpu else losses.detach().clone()
            self._adaptive_sampler.record_feedback(shard.batch.indices, losses, logits)


class _QueuedBatchSampler:
    """The DataLoader's batch sampler. It queues each shard until its batch arrives, in the same order."""

    def __init__(self, sampler: Sampler, *, seed_workers: bool) -> None:
        self.sampler = sampler
        self.seed_workers = seed_workers
        self.pending_shards: deque[BatchShard] = deque()

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        pending_shards = self.pending_shards
        rank = self.sampler.ranks.rank
        for shard in self.sampler.iter_shards():
            pending_shards.append(shard)
            if self.seed_workers:
                yield SeededIndices(shard, rank)
            else:
                set_current_draws(shard.draws)
                yield shard.batch.indices.tolist()
