"""Reorder a sampler's draws so that each reading process needs only sequential access to a few shards.

The shards are shuffled and concatenated, and the draws are split into one contiguous range per reader, which
is one worker of one rank. A reader interleaves its shards in chunks of consecutive rows. The chunks that it
holds at one time are a window, within which the draws are stratified. Every draw keeps its weight.
"""

from itertools import pairwise

import numpy as np

from typicality.core.hashing import digest_arrays
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.samplers.batch import Block, RaggedBlock, ReorderedBlock
from typicality.samplers.distributed import DistributedContext
from typicality.samplers.sequences import INVERSE_GOLDEN_RATIO, invert_permutation

STREAM_KEY = 0x57AEA3  # separates the random stream of the reordering from those that draw the rows
MAX_INTERLEAVED_SHARDS = 8
JITTER_BITS = 3  # each pass, a window's draws are permuted within groups of 8, so that batches differ


class StreamLayout:
    """Where a stream holds each row of an index.

    Args:
        rows: The row indices, in the order of the concatenated shards.
        shard_sizes: The number of those rows in each shard.
    """

    def __init__(self, rows: Array, shard_sizes: Array) -> None:
        self.rows = rows
        self.shard_sizes = shard_sizes
        self.shard_starts = np.cumsum(shard_sizes) - shard_sizes
        self._positions = invert_permutation(rows)

    def locate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the shard of each of `rows`, and its offset within that shard."""
        positions = self._positions.take(rows)
        shards = np.searchsorted(self.shard_starts, positions, side="right") - 1
        return shards, positions - self.shard_starts.take(shards)


class StreamOrder:
    """Plans the order in which readers consume the draws of one pass over a stream.

    Args:
        layout: The stream's layout.
        order: The permutation of the row indices along which to stratify a window, or None to shuffle it.
        buffer_size: The number of rows per window.
        worker_count: The number of readers per rank. They take turns by step, as a DataLoader's workers do.
        passes_per_epoch: The number of passes over the stream that an epoch's draws are split into.
    """

    def __init__(
        self,
        layout: StreamLayout,
        order: Array | None,
        *,
        buffer_size: int,
        worker_count: int,
        passes_per_epoch: int,
    ) -> None:
        self._passes_per_epoch = passes_per_epoch
        self._layout = layout
        self._order_positions = None if order is None else invert_permutation(order)
        self._buffer_size = buffer_size
        self._worker_count = worker_count
        self._digest = digest_arrays({"rows": layout.rows, "shard_sizes": layout.shard_sizes})

    def describe_settings(self, world_size: int) -> str:
        """Return the settings that determine the order, for a sampler's config."""
        return (
            f"{world_size} ranks of {self._worker_count} readers, buffer_size={self._buffer_size}, "
            f"passes_per_epoch={self._passes_per_epoch}, shards {self._digest}"
        )

    def get_chunk_size(self, world_size: int) -> int:
        """Return the number of consecutive rows that a window takes from one shard."""
        return -(-self._buffer_size // self.get_interleave_count(world_size))

    def get_block_length(self, steps_per_epoch: int) -> int:
        """Return the number of steps per block. The stream is read once per block."""
        return -(-steps_per_epoch // self._passes_per_epoch)

    def reorder_block(
        self, block: Block, step_count: int, batch_size: int, world_size: int, rng: np.random.Generator
    ) -> ReorderedBlock:
        """Return the draws of the first `step_count` batches of `block`, in the order of the readers."""
        if isinstance(block, RaggedBlock):
            raise InputError("a stream regroups the draws into other batches, so it does not support lengths")
        rows = block.indices[: step_count * batch_size]
        permutation = self.compute_permutation(rows, batch_size, world_size, rng)
        return ReorderedBlock(rows.take(permutation), block.weights.take(permutation), permutation)

    def compute_permutation(
        self, rows: Array, batch_size: int, world_size: int, rng: np.random.Generator
    ) -> Array:
        """Return the permutation of `rows`, the draws of consecutive batches, that the readers follow."""
        shards, offsets = self._layout.locate_rows(rows)
        shards = rng.permutation(len(self._layout.shard_sizes)).take(shards)
        chunks = offsets // self.get_chunk_size(world_size)
        draws = np.argsort(shards * int(self._layout.shard_sizes.max()) + offsets, kind="stable")
        readers = self._assign_readers(len(rows), batch_size, world_size)
        interleave_count = self.get_interleave_count(world_size)
        for start, stop in pairwise(np.cumulative_sum(np.bincount(readers), include_initial=True)):
            if stop > start:
                part = draws[start:stop]
                windows = _assign_windows(shards.take(part), chunks.take(part), interleave_count)
                part[:] = part.take(self._sort_by_window(windows, rows.take(part), rng))
        permutation = np.empty_like(draws)
        permutation[np.argsort(readers, kind="stable")] = draws
        return permutation

    def get_interleave_count(self, world_size: int) -> int:
        """Return the most shards that a window takes a chunk from."""
        shards_per_reader = -(-len(self._layout.shard_sizes) // (world_size * self._worker_count))
        return min(shards_per_reader, MAX_INTERLEAVED_SHARDS)

    def _assign_readers(self, draw_count: int, batch_size: int, world_size: int) -> Array:
        """Return the reader of each slot of consecutive batches, the last of which may be incomplete."""

        def assign_ranks(width: int) -> Array:
            contexts = (DistributedContext(rank, world_size) for rank in range(world_size))
            stops = [context.get_shard_slice(width, 1).stop for context in contexts]
            return np.searchsorted(stops, np.arange(width), side="right")

        full_count, remainder = divmod(draw_count, batch_size)
        ranks = np.append(np.tile(assign_ranks(batch_size), full_count), assign_ranks(remainder))
        readers: Array = ranks * self._worker_count + np.arange(draw_count) // batch_size % self._worker_count
        return readers

    def _sort_by_window(self, windows: Array, rows: Array, rng: np.random.Generator) -> Array:
        """Return a permutation that sorts the draws by window, in which any run covers its window evenly."""
        if self._order_positions is None:
            return np.argsort(windows + rng.random(len(rows)))
        draws = np.argsort(
            windows * len(self._order_positions) + self._order_positions.take(rows), stable=True
        )
        windows = windows.take(draws)
        positions = np.arange(len(rows))
        masks = rng.integers(1 << JITTER_BITS, size=(len(rows) >> JITTER_BITS) + 1)
        positions ^= masks.take(positions >> JITTER_BITS)
        phases = (positions * INVERSE_GOLDEN_RATIO + rng.random(windows[-1] + 1).take(windows)) % 1
        return draws.take(np.argsort(windows + phases))


def _assign_windows(shards: Array, chunks: Array, interleave_count: int) -> Array:
    """Return the window of each of a reader's draws, which are sorted by shard and chunk.

    The shards are split into `interleave_count` sequences of similar length. A window has at most one chunk
    of each sequence, and all the sequences span all the windows.
    """
    is_new_shard = np.diff(shards, prepend=-1) != 0
    is_new_chunk = is_new_shard | (np.diff(chunks, prepend=-1) != 0)
    chunk_count = np.count_nonzero(is_new_chunk)
    first_chunks = np.flatnonzero(is_new_shard[is_new_chunk])
    chunk_counts = np.diff(first_chunks, append=chunk_count)
    shard_sequences = (2 * first_chunks + chunk_counts) * interleave_count // (2 * chunk_count)
    sequences = np.repeat(shard_sequences, chunk_counts)
    lengths = np.bincount(sequences)
    positions = np.arange(chunk_count) - np.searchsorted(sequences, sequences)
    chunk_windows = (2 * positions + 1) * lengths.max() // (2 * lengths.take(sequences))
    windows: Array = chunk_windows.take(np.cumsum(is_new_chunk) - 1)
    return windows
