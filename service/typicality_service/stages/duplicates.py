"""Near-duplicates in the neighbour graph: a distance unit that they do not shrink, and links among them."""

from functools import partial

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.base import Kernels, Tensor
from typicality_service.stages.row_neighbours import MAX_DISTANCE

SCALE_QUERY_COUNT = 32
# The distances from a query are counted in bins of half an octave, with the uncorrected unit in the middle.
BIN_COUNT = 96
# A group is followed by a gap in the distances, of a factor of at least 8 or 4. Each entry is the gap in bins
# and the group's maximum fraction of the points; a larger cluster is structure in the data.
GROUP_RULES = ((7, 0.1), (5, 0.01))
MEDIAN_NEIGHBOUR_RANK = 8

PASS_COUNT = 4
WINDOW = 8  # the number of following points in a pass's order that each point is compared with
KEY_LANDMARK_COUNT = 4
MAX_LINK_RATIO = 0.5  # of a link's length to the distance to the nearest landmark


def correct_distance_scale(kernels: Kernels, points: Tensor, distance_scale: float) -> float:
    """Return the typical distance between groups if most points have near-copies, or else `distance_scale`.

    In a large group, all of a point's nearest neighbours are copies, so they measure only the copies' noise.
    """
    xp = kernels.xp
    chosen = np.random.default_rng(0).integers(len(points), size=SCALE_QUERY_COUNT)
    queries = xp.asarray(points[kernels.to_device(chosen)], dtype=xp.float64) / distance_scale
    offsets = xp.arange(SCALE_QUERY_COUNT, device=kernels.device) * BIN_COUNT

    def count_distances(block: slice) -> Array:
        others = xp.asarray(points[block], dtype=xp.float64) / distance_scale
        squared = (others * others).sum(1)[:, None] + (queries * queries).sum(1) - 2 * others @ queries.T
        bins = xp.clip(xp.log2(xp.clip(squared, 1e-30, None)) + BIN_COUNT / 2, 0, BIN_COUNT - 1)
        positions = (xp.asarray(bins, dtype=xp.int64) + offsets).ravel()
        return kernels.to_host(xp.bincount(positions, minlength=SCALE_QUERY_COUNT * BIN_COUNT))

    histograms = np.reshape(
        sum(kernels.map(count_distances, kernels.split_into_blocks(len(points)))), (-1, BIN_COUNT)
    )
    factor = 2 ** ((np.median([_find_outside_bin(counts) for counts in histograms]) - BIN_COUNT / 2) / 2)
    return distance_scale * float(factor) if factor > 2 else distance_scale


def _find_outside_bin(counts: Array) -> int:
    """Return the bin of the nearest point outside the query's group, or else that of a typical neighbour."""
    bins = np.flatnonzero(counts)
    cumulative = counts[bins].cumsum()
    sizes, gaps = cumulative[:-1], np.diff(bins)
    rules = [(gaps >= min_gap) & (sizes <= fraction * cumulative[-1]) for min_gap, fraction in GROUP_RULES]
    is_group_end = np.any(rules, axis=0) & (sizes > 1)
    if is_group_end.any():
        return int(bins[1:][is_group_end][-1])
    return int(bins[min(int(np.searchsorted(cumulative, MEDIAN_NEIGHBOUR_RANK + 1)), len(bins) - 1)])


def link_near_duplicates(
    kernels: Kernels,
    points: Tensor,
    selected_points: Tensor,
    selected_rows: Tensor,
    landmarks: tuple[Tensor, Tensor],
    row_neighbours: tuple[Tensor, Tensor],
    distance_scale: float,
) -> None:
    """Insert the near-duplicates among points that are not landmarks into the rows' neighbour lists.

    Near-duplicates share their nearest landmarks. Each pass sorts the points by one of those, and then along
    a random direction, and compares the points that are close in that order.

    Args:
        selected_points: The indices in `points` of those that are not landmarks.
        selected_rows: One row of each of them.
        landmarks: The indices of their nearest landmarks, and the squared distances to them.
        row_neighbours: Each row's neighbours, and the distances in units of `distance_scale`. Updated.
    """
    xp = kernels.xp
    rng = np.random.default_rng(0)
    landmark_indices, landmark_squared_distances = landmarks
    landmark_count = int(landmark_indices.max()) + 1

    def link_block(order: Tensor, block: slice) -> None:
        padded = xp.arange(block.start - WINDOW, block.stop + WINDOW, device=kernels.device)
        members = order[padded % len(order)]
        vectors = points[selected_points[members]]
        size = block.stop - block.start
        differences = (vectors[shift:] - vectors[:-shift] for shift in range(1, WINDOW + 1))
        squared = [xp.einsum("ij,ij->i", difference, difference) for difference in differences]
        positions = xp.arange(WINDOW, WINDOW + size, device=kernels.device)
        limits = MAX_LINK_RATIO**2 * landmark_squared_distances[members[positions], 0]
        # A link in each direction chains a group of any size together.
        for direction in (1, -1):
            starts = [WINDOW if direction == 1 else WINDOW - shift for shift in range(1, WINDOW + 1)]
            window = xp.stack(
                [values[start : start + size] for values, start in zip(squared, starts, strict=True)]
            )
            nearest = xp.amin(window, 0)
            is_linked = nearest < limits
            targets = positions + direction * (window.argmin(0) + 1)
            _insert_neighbours(
                kernels,
                row_neighbours,
                selected_rows[members[positions[is_linked]]],
                selected_rows[members[targets[is_linked]]],
                xp.sqrt(nearest[is_linked]) / distance_scale,
            )

    for pass_index in range(PASS_COUNT):
        # The minimum under a random permutation is equal for two points if their landmarks mostly overlap.
        priorities = kernels.to_device(rng.permutation(landmark_count).astype(np.int32))
        keys = xp.amin(priorities[landmark_indices[:, : KEY_LANDMARK_COUNT if pass_index else 1]], 1)
        direction = kernels.to_device(rng.standard_normal(points.shape[1], np.float32))
        order = xp.argsort((points @ direction)[selected_points], stable=True)
        order = order[xp.argsort(keys[order], stable=True)]
        list(kernels.map(partial(link_block, order), kernels.split_into_blocks(len(order))))


def _insert_neighbours(
    kernels: Kernels, row_neighbours: tuple[Tensor, Tensor], rows: Tensor, targets: Tensor, distances: Tensor
) -> None:
    """Insert each of `targets` into the sorted list of the distinct `rows`, unless it is there already."""
    xp = kernels.xp
    all_indices, all_distances = row_neighbours
    is_new = (all_indices[rows] != targets[:, None]).all(1) & (rows != targets)
    rows = rows[is_new]
    indices = xp.hstack([all_indices[rows], xp.asarray(targets[is_new, None], dtype=all_indices.dtype)])
    distances = xp.clip(distances[is_new, None], None, MAX_DISTANCE)
    distances = xp.hstack([all_distances[rows], xp.asarray(distances, dtype=all_distances.dtype)])
    kept = xp.arange(len(rows), device=kernels.device)[:, None], xp.argsort(distances, stable=True)[:, :-1]
    all_indices[rows], all_distances[rows] = indices[kept], distances[kept]
