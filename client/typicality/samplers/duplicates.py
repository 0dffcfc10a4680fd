"""Keep rows that share a text, and near-duplicate rows, in different batches."""

import numpy as np

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.queries import label_connected_components
from typicality.samplers.draws import count_earlier_occurrences
from typicality.samplers.sequences import invert_permutation

NO_KEY = -1
MAX_STRICT_ATTEMPTS = 32  # per row, after which a swap may pass the conflict on to the other row
# Per conflict, before the duplicates are reported as inseparable. The only free batch may be a short one.
MIN_ATTEMPTS = 10_000
ATTEMPTS_PER_ROW = 10


class DuplicateSeparator:
    """Swaps rows between the batches of a permutation until no batch holds a conflict.

    Two rows conflict if they share a key, or if one lists the other as a neighbour within `max_distance`.
    A key identifies a text, in whichever column it occurs, or a set of rows with identical features.
    """

    def __init__(self, index: Index, batch_size: int, max_distance: float) -> None:
        self._batch_size = batch_size
        self._max_distance = max_distance
        self._neighbours = index.neighbours
        self._distances = index.arrays["distances"]
        self._rows_with_near_duplicates = np.flatnonzero((self._distances <= max_distance).any(axis=1))
        self._keys, copy_counts = _find_shared_keys(index)
        self._most_shared_keys = self._keys[np.arange(len(index)), copy_counts.argmax(axis=1)]
        batch_count = -(-len(index) // batch_size)
        if copy_counts.max() > batch_count:
            raise InputError(
                f"row {copy_counts.max(axis=1).argmax()} has a text or features that occur in "
                f"{copy_counts.max()} rows, which cannot be separated into {batch_count} batches: lower "
                "batch_size, or remove duplicates with index.subset"
            )

    def draw_copy_numbers(self, rng: np.random.Generator) -> Array:
        """Number the rows that share a key from 0, in random order. A row without a key gets 0."""
        rows = rng.permutation(np.flatnonzero(self._most_shared_keys != NO_KEY))
        copy_numbers = np.zeros(len(self._keys), np.int64)
        copy_numbers[rows] = count_earlier_occurrences(self._most_shared_keys[rows])
        return copy_numbers

    def separate_in_place(self, rows: Array, rng: np.random.Generator) -> None:
        """Reorder the permutation `rows` so that none of its consecutive batches holds a conflict."""
        for position in self._find_conflicts(rows).tolist():
            if not self._is_conflict_free(rows, rows[position], position):
                self._resolve_conflict(rows, position, rng)

    def _resolve_conflict(self, rows: Array, position: int, rng: np.random.Generator) -> None:
        """Swap `rows[position]` with random rows of other batches until it has no conflict."""
        failure_count = 0
        for _ in range(MIN_ATTEMPTS + ATTEMPTS_PER_ROW * len(rows)):
            other = int(rng.integers(len(rows)))
            failure_count += 1
            is_same_batch = other // self._batch_size == position // self._batch_size
            if is_same_batch or not self._is_conflict_free(rows, rows[position], other):
                continue
            is_resolved = self._is_conflict_free(rows, rows[other], position)
            if is_resolved or failure_count > MAX_STRICT_ATTEMPTS:
                rows[[position, other]] = rows[[other, position]]
                failure_count = 0
            if is_resolved:
                return
        raise InputError(
            f"too many rows are duplicates to separate them with batch_size={self._batch_size} and "
            f"duplicate_distance={self._max_distance}: lower either, or remove duplicates with index.subset"
        )

    def _find_conflicts(self, rows: Array) -> Array:
        """Return positions in `rows` that include at least one row of every conflicting pair."""
        positions = invert_permutation(rows)
        batches = positions.astype(np.int64) // self._batch_size
        has_conflict = np.zeros(len(rows), bool)
        candidates = self._rows_with_near_duplicates
        for neighbours, distances in zip(self._neighbours.T, self._distances.T, strict=True):
            is_same_batch = batches[neighbours[candidates]] == batches[candidates]
            has_conflict[candidates] |= is_same_batch & (distances[candidates] <= self._max_distance)
        keyed_rows, key_columns = np.nonzero(self._keys != NO_KEY)
        pairs = batches[keyed_rows] * self._keys.size + self._keys[keyed_rows, key_columns]
        is_repeat = np.ones(len(pairs), bool)
        is_repeat[np.unique(pairs, return_index=True)[1]] = False
        has_conflict[keyed_rows[is_repeat]] = True
        return positions[has_conflict]

    def _is_conflict_free(self, rows: Array, row: int, position: int) -> bool:
        """Whether `row` could replace `rows[position]` without a conflict in that batch."""
        start = position - position % self._batch_size
        others = np.concatenate([rows[start:position], rows[position + 1 : start + self._batch_size]])
        keys = self._keys[row]
        near_duplicates = self._neighbours[row][self._distances[row] <= self._max_distance]
        return not (
            (self._keys[others][..., None] == keys[keys != NO_KEY]).any()
            or (others[:, None] == near_duplicates).any()
            or (self._distances[others][self._neighbours[others] == row] <= self._max_distance).any()
        )


def _find_shared_keys(index: Index) -> tuple[Array, Array]:
    """Return each row's keys and the number of rows that have each, both of shape (row_count, key_count).

    A key that no other row has is replaced by `NO_KEY`.
    """
    row_count = len(index)
    sources, ranks = np.nonzero(index.arrays["distances"] == 0)
    feature_keys = label_connected_components(row_count, sources, index.neighbours[sources, ranks])
    hashes = np.sort(index.arrays.get("text_hashes", np.empty((row_count, 0), np.int64)), axis=1)
    is_ignored = hashes == 0  # an empty text
    is_ignored[:, 1:] |= hashes[:, 1:] == hashes[:, :-1]  # a text that its own row repeats
    text_keys = row_count + np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
    keys = np.column_stack([feature_keys, np.where(is_ignored, NO_KEY, text_keys)])
    is_key = keys != NO_KEY
    copy_counts = np.where(is_key, np.bincount(keys[is_key])[keys], 0)
    return np.where(copy_counts > 1, keys, NO_KEY), copy_counts
