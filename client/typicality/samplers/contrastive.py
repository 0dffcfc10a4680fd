"""Batches of related rows, for losses with in-batch negatives."""

import numpy as np

from typicality.core.types import Array
from typicality.core.validation import check_integer, check_number
from typicality.index import Index
from typicality.samplers.duplicates import DuplicateSeparator
from typicality.samplers.sequences import invert_permutation
from typicality.samplers.uniform import UniformSampler

MAX_HOPS = 8  # from a row to its cluster's seed; a row that is further away forms its own cluster


class ContrastiveSampler(UniformSampler):
    """Fills each batch with clusters of related rows, so that in-batch negatives are hard.

    Each epoch grows new clusters in the neighbour graph from random seed rows. Every row occurs once per
    epoch, without weights. No batch holds two rows that share a text, or two near-duplicate rows, since
    either would be a false negative for the other.

    Args:
        index: The index of the dataset. Build it from a table with one text column per side of a pair.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        cluster_size: The mean number of rows in a cluster. Up to that many similar clusters are batched
            together. 1 gives shuffling.
        duplicate_distance: Neighbours within this distance are near-duplicates. Its unit is the dataset's
            typical neighbour distance, as in `Index.near_duplicates`.

    Raises:
        InputError: If an argument is invalid, or the duplicates cannot be separated with this `batch_size`.

    Example:
        index = typicality.build(pairs, text=["anchor", "positive"])
        loader = DataLoader(dataset, batch_sampler=ContrastiveSampler(index, batch_size=64))
    """

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        cluster_size: int = 8,
        duplicate_distance: float = 0.1,
    ) -> None:
        super().__init__(index, batch_size, seed)
        self._cluster_size = check_integer("cluster_size", cluster_size, 1)
        duplicate_distance = check_number("duplicate_distance", duplicate_distance, 0, 1000)
        self._config |= {"cluster_size": self._cluster_size, "duplicate_distance": duplicate_distance}
        self._separator = DuplicateSeparator(index, self.batch_size, duplicate_distance)

    def _permute_rows(self, rng: np.random.Generator) -> Array:
        row_count = len(self.index)
        positions = invert_permutation(self.index.arrays["feature_order"])
        clusters = _grow_clusters(self.index.neighbours, positions, self._cluster_size, rng)
        # Copies of a text are each other's neighbours, so the k-th copies are clustered among themselves.
        rows = np.lexsort((positions, clusters, self._separator.draw_copy_numbers(rng)))
        # Cut the sorted rows into equal runs of several adjacent clusters, and shuffle those. A batch of a
        # single run has too few easy negatives, so a run fills at most half of one.
        run_length = max(self._cluster_size, min(self._cluster_size**2, self.batch_size // 2))
        rows = np.roll(rows, rng.integers(row_count))
        run_rows = rows[: row_count - row_count % run_length].reshape(-1, run_length)
        run_rows[:] = rng.permutation(run_rows)
        self._separator.separate_in_place(rows, rng)
        return rows


def _grow_clusters(neighbours: Array, positions: Array, mean_size: int, rng: np.random.Generator) -> Array:
    """Return each row's cluster as its seed's entry in `positions`, so that adjacent clusters are similar."""
    clusters = np.where(rng.random(len(positions)) < 1 / mean_size, positions, -1)
    for _ in range(MAX_HOPS):
        previous = clusters.copy()
        unassigned = np.flatnonzero(clusters < 0)
        for neighbour_column in neighbours.T:  # each row joins its nearest neighbour that has a cluster
            clusters[unassigned] = previous[neighbour_column[unassigned]]
            unassigned = unassigned[clusters[unassigned] < 0]
    return np.where(clusters < 0, positions, clusters)
