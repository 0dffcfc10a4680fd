"""Batches of rows with similar lengths, which `StratifiedSampler` and `AdaptiveSampler` share.

The rows are sorted by length and split into groups, and each batch is drawn from one group. A group's rows
are spread over its batches along the index's order, which stratifies them. The groups take turns in a
low-discrepancy order, so that a few consecutive steps cover all lengths.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.types import Array
from typicality.core.validation import check_integer, format_row_indices
from typicality.errors import InputError
from typicality.samplers.batch import RaggedBlock
from typicality.samplers.sequences import generate_stride_permutation, sample_systematic

# Of a group's longest row to its shortest, unless that leaves less than one batch. A larger ratio gives more
# rows to stratify over, and more padding.
MAX_LENGTH_RATIO = 1.1
MAX_JITTER_ROWS = 8  # how far a row moves within its group's order, so that batches differ between epochs
MAX_LENGTH = 2**31 - 1

# From a group's rows, every row's rate and a number of draws, to the drawn rows and their weights.
type DrawFunction = Callable[[Array, Array, int], tuple[Array, Array]]


class _Group(NamedTuple):
    ranks: slice  # of the rows in descending order of length
    batch_size: int


class LengthGroups:
    """Splits the rows into groups of similar length, and plans batches from them.

    Args:
        order: A permutation of the row indices, along which each group's batches are stratified.
        lengths: Each row's number of tokens.
        batch_size: The number of rows per batch or, with `max_tokens`, its upper bound.
        max_tokens: An upper bound on a batch's number of rows times its greatest length.

    Attributes:
        lengths: A validated copy of `lengths`.
        steps_per_epoch: The number of batches that hold every row once.
        max_batch_size: The number of rows in the largest batch.
    """

    def __init__(self, order: Array, lengths: ArrayLike, batch_size: int, max_tokens: int | None) -> None:
        self.max_tokens = None if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        self.lengths = _validate_lengths(lengths, len(order), self.max_tokens)
        self._order = order
        self._groups = _split_into_groups(self.lengths, batch_size, self.max_tokens)
        self.steps_per_epoch = sum(-(-(ranks.stop - ranks.start) // size) for ranks, size in self._groups)
        self.max_batch_size = max(group.batch_size for group in self._groups)
        self._fixed_group_rows = self._assign_rows(self._sort_by_length(origin=0))

    def partition_rows(self, rng: np.random.Generator) -> RaggedBlock:
        """Plan an epoch that has each row once.

        With `max_tokens`, a row's weight is its batch's size over the mean size. Otherwise the weights are 1,
        and every row is equally likely to be in the incomplete last batch.
        """
        row_count = len(self._order)
        positions = self._sort_by_length(origin=int(rng.integers(row_count)))
        remainder_size = row_count % self.max_batch_size if self.max_tokens is None else 0
        remainder_ranks = (rng.integers(row_count) + np.arange(remainder_size)) % row_count
        remainder = self._order.take(positions[remainder_ranks])
        positions = np.delete(positions, remainder_ranks)
        group_rows = self._assign_rows(positions)
        del positions
        indices, sizes = self._interleave_groups(group_rows, rng)
        if remainder_size:
            indices, sizes = np.append(indices, remainder), np.append(sizes, remainder_size)
        weights = np.ones(len(sizes)) if self.max_tokens is None else sizes * (len(sizes) / row_count)
        return RaggedBlock.from_batch_sizes(indices, weights, sizes)

    def sample_rows(
        self, rates: Array, step_count: int, rng: np.random.Generator, draw_rows: DrawFunction
    ) -> RaggedBlock:
        """Plan `step_count` batches that draw the rows in proportion to `rates`.

        `draw_rows` draws within each group. Its weights are then corrected for the batches' sizes.
        """
        batch_sizes = np.array([group.batch_size for group in self._groups])
        rate_sums = np.array([rates.take(rows).sum(dtype=np.float64) for rows in self._fixed_group_rows])
        step_rates = rate_sums / batch_sizes
        step_groups = sample_systematic(np.arange(len(step_rates)), step_rates, step_count, rng.random())
        draw_counts = np.bincount(step_groups, minlength=len(step_rates)) * batch_sizes
        group_draws = [
            draw_rows(rows, rates, draw_count)
            for rows, draw_count in zip(self._fixed_group_rows, draw_counts.tolist(), strict=True)
        ]
        indices, weights = map(np.concatenate, zip(*group_draws, strict=True))
        group_positions = np.split(np.arange(len(indices)), np.cumsum(draw_counts)[:-1])
        positions, sizes = self._interleave_groups(group_positions, rng)
        expected_batch_size = rate_sums.sum() / step_rates.sum()
        indices = indices.take(positions).astype(np.int64)
        block = RaggedBlock.from_batch_sizes(indices, sizes / expected_batch_size, sizes)
        return block._replace(weights=block.weights * weights.take(positions))

    def _sort_by_length(self, origin: int) -> Array:
        """Return the positions in the order, longest row first. Any run of equal lengths is stratified."""
        positions = generate_stride_permutation(len(self._order), origin, 0, len(self._order))
        return positions.take(np.argsort(-self.lengths.take(self._order.take(positions)), kind="stable"))

    def _assign_rows(self, positions: Array) -> list[Array]:
        """Return each group's rows along the order, from the result of `_sort_by_length`."""
        return [self._order.take(np.sort(positions[group.ranks])) for group in self._groups]

    def _interleave_groups(self, group_rows: list[Array], rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the concatenated batches of all `group_rows`, and their sizes.

        Every batch is equally likely at every step.
        """
        splits = [
            _split_into_batches(rows, group.batch_size, rng)
            for rows, group in zip(group_rows, self._groups, strict=True)
            if len(rows)
        ]
        if not splits:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        step_groups = np.repeat(np.arange(len(splits), dtype=np.uint16), [len(sizes) for _, sizes in splits])
        step_count = len(step_groups)
        origin = int(rng.integers(step_count))
        step_groups = step_groups.take(generate_stride_permutation(step_count, origin, 0, step_count))
        # A group's batches keep their sequence, since consecutive ones are jointly stratified.
        step_sizes = np.empty(step_count, np.int32)
        step_sizes[np.argsort(step_groups, kind="stable")] = np.concatenate([sizes for _, sizes in splits])
        slots = np.argsort(np.repeat(step_groups, step_sizes), kind="stable")
        indices = np.empty(len(slots), np.int64)
        indices[slots] = np.concatenate([rows for rows, _ in splits])
        return indices, step_sizes


def _validate_lengths(lengths: ArrayLike, row_count: int, max_tokens: int | None) -> Array:
    """Return `lengths` as a new int32 array."""
    values = np.array(lengths) if isinstance(lengths, str) else as_array(lengths, "lengths")
    if values.shape != (row_count,):
        actual = f"shape {values.shape}" if values.ndim else type(lengths).__name__
        raise InputError(f"lengths must have one token count for each of {row_count} rows, not {actual}")
    if values.dtype.kind not in "iu":
        raise InputError(f"lengths must be integers, not {values.dtype}")
    invalid_rows = np.flatnonzero((values < 0) | (values > MAX_LENGTH))
    if len(invalid_rows):
        raise InputError(f"lengths is outside 0 to {MAX_LENGTH} in {format_row_indices(invalid_rows)}")
    if max_tokens is not None and values.max() > max_tokens:
        long_rows = np.flatnonzero(values > max_tokens)
        raise InputError(
            f"lengths exceeds max_tokens={max_tokens} in {format_row_indices(long_rows)}: "
            f"truncate the data, or increase max_tokens to at least {values.max()}"
        )
    return values.astype(np.int32)


def _split_into_groups(lengths: Array, batch_size: int, max_tokens: int | None) -> list[_Group]:
    """Return the groups, longest first. All but the last hold a whole number of batches."""
    row_count = len(lengths)
    ascending = np.sort(lengths).astype(np.float64)
    groups = []
    start = 0
    while start < row_count:
        longest = int(ascending[-1 - start])
        size = batch_size
        if max_tokens is not None:
            size = min(batch_size, max_tokens // max(longest, 1), row_count - start)
        similar_count = row_count - start - int(np.searchsorted(ascending, longest / MAX_LENGTH_RATIO))
        stop = start + max(similar_count // size, 1) * size
        if row_count - stop < size:
            stop = row_count
        groups.append(_Group(slice(start, stop), size))
        start = stop
    return groups


def _split_into_batches(rows: Array, batch_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Permute `rows` so that every run covers them evenly, and return them with near-equal batch sizes."""
    row_count = len(rows)
    batch_count = -(-row_count // batch_size)
    sort_keys = rng.random(row_count)
    sort_keys *= min(batch_count, MAX_JITTER_ROWS)  # a batch's rows are about `batch_count` apart
    sort_keys += np.arange(row_count)
    rows = rows.take(np.argsort(sort_keys, kind="stable"))
    rows = rows.take(generate_stride_permutation(row_count, int(rng.integers(row_count)), 0, row_count))
    sizes = np.full(batch_count, row_count // batch_count, np.int32)
    sizes[: row_count % batch_count] += 1
    return rows, rng.permutation(sizes)
