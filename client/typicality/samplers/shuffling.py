"""Shuffle the rows within each batch.

Stratified draws follow a fixed pattern of classes. Code that pairs rows by position, as Mixup and CutMix do,
would otherwise always pair the same classes.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from typicality.core.types import Array
from typicality.samplers.batch import Block
from typicality.samplers.cursor import Cursor

SHUFFLE_KEY = 0x5A4E5F17  # separates the random streams that shuffle batches from those that draw them
# The steps of an epoch take turns among this many permutations per batch size, which hold at most this many
# rows. A new permutation per step would take longer than drawing the batch.
MAX_PERMUTATION_COUNT = 64
MAX_PERMUTED_ROWS = 1 << 15


def shuffle_batch_slices(
    batch_slices: Iterable[tuple[Block, slice]], cursor: Cursor, make_rng: Callable[..., np.random.Generator]
) -> Iterator[tuple[Block, Array]]:
    """Replace each slice of one pass with its positions, in an order that depends on the step of `cursor`."""
    permutations_by_size: dict[int, list[Array]] = {}
    for block, batch_slice in batch_slices:
        size = min(batch_slice.stop, len(block.indices)) - batch_slice.start
        if (permutations := permutations_by_size.get(size)) is None:
            rng = make_rng(SHUFFLE_KEY, SHUFFLE_KEY, cursor.epoch, int(size))
            count = min(MAX_PERMUTATION_COUNT, -(-MAX_PERMUTED_ROWS // size))
            permutations = list(rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1))
            permutations_by_size[size] = permutations
        yield block, permutations[cursor.step % len(permutations)] + batch_slice.start
