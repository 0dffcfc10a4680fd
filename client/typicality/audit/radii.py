"""The distance below which two rows are too close to be neighbours by chance.

In d dimensions, a ball of `ratio` times a neighbourhood's radius holds `ratio ** d` of its rows. So 0.4 of
the radius is suspicious among image embeddings, whereas in a table of two columns even 0.01 is not.
"""

from collections.abc import Mapping

import numpy as np

from typicality.core.types import Array
from typicality.index import Index
from typicality.index.queries import merge_components

# A ratio is acceptable if chance explains at most this fraction of all rows, or of those within it.
MAX_FALSE_POSITIVE_RATE = 3e-4
MAX_FALSE_DISCOVERY_RATE = 0.03
MAX_RATIO = 0.5
DEFAULT_DIMENSION = 8  # if too few rows lie outside large groups to estimate it from
SAMPLE_SIZE = 20_000

# These are in the index's unit of distance.
MIN_RADIUS = 1e-3  # covers rounding errors
MAX_REACH = 1.5  # keeps the radius of an outlier in proportion
MAX_GROUP_EXTENT = 0.35
MIN_CLOSED_FRACTION = 0.98  # of a group's links


class DuplicateRadii:
    """Derives radii from each row's reach: the distance to its farthest neighbour."""

    def __init__(self, index: Index) -> None:
        arrays = index.arrays
        # If the neighbours are landmarks, a neighbourhood also holds rows that are not listed.
        self.rows_per_neighbour = index.info["distinct"] / index.info["stages"]["neighbours"]["landmarks"]
        neighbours, distances = arrays["neighbours"], arrays["distances"]
        self.neighbour_count = neighbours.shape[1]
        # The mean distance stands in for the neighbours that a subset has removed.
        reaches = compute_mean_distances(arrays)
        for column in distances.T:
            np.maximum(reaches, column, out=reaches, where=np.isfinite(column))
        self.inverse_dimension = _estimate_inverse_dimension(distances, reaches)
        self.reaches = np.clip(reaches, 1e-9, MAX_REACH)
        self.in_large_group = self._find_large_groups(neighbours)

    def compute_radii(self, rows: Array, nearest_distances: Array) -> Array:
        """Return each row's radius, given some rows at `nearest_distances` from `rows` that may be copies."""
        is_candidate = ~self.in_large_group[rows] & (nearest_distances > MIN_RADIUS)
        ratios = np.sort(nearest_distances[is_candidate] / self.reaches[rows[is_candidate]])
        discovery_rates = np.arange(1, len(ratios) + 1) / max(len(ratios), 1)
        is_significant = ratios <= self._get_ratio(MAX_FALSE_DISCOVERY_RATE * discovery_rates)
        rate = MAX_FALSE_DISCOVERY_RATE * discovery_rates[is_significant].max(initial=0)
        radii = np.maximum(self.reaches * self._get_ratio(max(rate, MAX_FALSE_POSITIVE_RATE)), MIN_RADIUS)
        group_radii = np.minimum(2 * self.reaches[self.in_large_group], MAX_GROUP_EXTENT)
        radii[self.in_large_group] = np.maximum(radii[self.in_large_group], group_radii)
        return np.asarray(radii)

    def _get_ratio(self, chance_rate: Array | float) -> Array:
        neighbourhood_size = self.neighbour_count * self.rows_per_neighbour
        return np.asarray(np.minimum((chance_rate / neighbourhood_size) ** self.inverse_dimension, MAX_RATIO))

    def _find_large_groups(self, neighbours: Array) -> Array:
        """Return the mask of the rows in groups of copies that fill their members' neighbour lists."""
        is_dense = self.reaches <= MAX_GROUP_EXTENT
        rows = np.flatnonzero(is_dense)
        links = ((rows[is_dense[targets]], targets[is_dense[targets]]) for targets in neighbours[rows].T)
        roots = merge_components(np.arange(len(is_dense)), links)[rows]
        _, components, sizes = np.unique(roots, return_inverse=True, return_counts=True)
        # A dense region of the data fades into its surroundings or is wide. A group of copies is neither.
        is_closed = (
            np.bincount(components, is_dense[neighbours[rows]].mean(axis=1)) >= MIN_CLOSED_FRACTION * sizes
        )
        mean_reaches = np.bincount(components, self.reaches[rows]) / sizes
        extents = mean_reaches * np.maximum(sizes / self.neighbour_count, 1) ** self.inverse_dimension
        in_group = np.zeros(len(is_dense), bool)
        in_group[rows] = (is_closed & (extents <= MAX_GROUP_EXTENT))[components]
        return in_group


def compute_mean_distances(arrays: Mapping[str, Array]) -> Array:
    """Return each row's mean distance to its nearest rows, where 1 is typical."""
    return np.asarray(1 / np.maximum(arrays["closeness"], 1e-30) - 1, np.float32)


def _estimate_inverse_dimension(distances: Array, reaches: Array) -> float:
    """In d dimensions, k times the log ratio of the distances of ranks k + 1 and k has the mean 1 / d."""
    rows = np.flatnonzero(reaches > MAX_GROUP_EXTENT)
    if len(rows) < 0.01 * len(reaches):
        return 1 / DEFAULT_DIMENSION
    sample = distances[rows[:: len(rows) // SAMPLE_SIZE + 1]].astype(np.float64)
    neighbour_count = sample.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        gaps = (np.diff(np.log(sample)) * np.arange(1, neighbour_count))[:, neighbour_count // 4 :]
    gaps = gaps[np.isfinite(gaps)]
    if not gaps.any():
        return 1.0
    # The gaps are exponentially distributed. The largest tenth includes the steps out of groups of copies.
    return float(np.minimum(gaps, np.quantile(gaps[gaps > 0], 0.9)).mean() / 0.9)
