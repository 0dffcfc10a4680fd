"""Derives each row's neighbours from the neighbours of its node, which identical rows share."""

import numpy as np

from typicality_service.kernels.base import Kernels, Tensor

ROW_NEIGHBOUR_COUNT = 15
MAX_DISTANCE = 60_000  # just below the largest float16
MAX_DUPLICATE_NEIGHBOURS = 3  # more of a row's own duplicates would displace the informative neighbours


def find_row_neighbours(
    kernels: Kernels, row_to_node: Tensor, indices: Tensor, squared_distances: Tensor, distance_scale: float
) -> tuple[Tensor, Tensor]:
    """Return each row's neighbouring rows, and their float16 distances divided by `distance_scale`.

    `indices` holds each node's nearest nodes, at `squared_distances`. A row's neighbours are a few of its
    duplicates, then one row per nearby node, then further rows of these nodes if the nodes are too few.
    """
    xp = kernels.xp
    row_count = len(row_to_node)
    k = min(ROW_NEIGHBOUR_COUNT, row_count - 1)
    rows_by_node = xp.asarray(xp.argsort(row_to_node, stable=True), dtype=xp.int32)
    node_sizes = xp.bincount(row_to_node)
    node_starts = node_sizes.cumsum(0) - node_sizes  # in `rows_by_node`
    has_duplicates = len(node_sizes) < row_count
    neighbour_indices = xp.empty((row_count, k), dtype=xp.int32, device=kernels.device)
    neighbour_distances = xp.empty_like(neighbour_indices, dtype=xp.float16)

    def fill_block(block: slice) -> None:
        rows = rows_by_node[block]
        nodes = row_to_node[rows]
        nearest_nodes = indices[nodes, :k]
        distances = xp.clip(xp.sqrt(squared_distances[nodes, :k]) / distance_scale, None, MAX_DISTANCE)
        if has_duplicates:
            # Prepend each row's own node, at distance 0.
            block_rows = xp.arange(len(rows), device=kernels.device)[:, None]
            candidate_nodes = xp.hstack([nodes[:, None], nearest_nodes])
            distances = xp.hstack([xp.zeros_like(block_rows, dtype=distances.dtype), distances])
            columns, member_offsets = _select_members(kernels, node_sizes[candidate_nodes], k)
            selected_nodes = candidate_nodes[block_rows, columns]
            distances = distances[block_rows, columns]
            # Rotate by the row's rank in its node, so that duplicates do not all list the same few rows.
            ranks = block.start + block_rows - node_starts[nodes][:, None]
            members = (ranks + member_offsets) % node_sizes[selected_nodes]
            neighbour_indices[rows] = rows_by_node[node_starts[selected_nodes] + members]
        else:
            neighbour_indices[rows] = rows_by_node[nearest_nodes]
        neighbour_distances[rows] = xp.asarray(distances, dtype=xp.float16)

    list(kernels.map(fill_block, kernels.split_into_blocks(row_count)))
    return neighbour_indices, neighbour_distances


def find_first_rows(kernels: Kernels, row_to_point: Tensor) -> Tensor:
    """Return the index of the first row of each point."""
    _, first_rows = np.unique(kernels.to_host(row_to_point), return_index=True)
    return kernels.to_device(first_rows)


def _select_members(kernels: Kernels, node_sizes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Select `k` pairs of a column of `node_sizes` and a member offset in that column's node, per row.

    Column 0 is the row's own node. All rows share one priority list of pairs, and each takes the first `k`
    whose offset is below the node's size.
    """
    width = node_sizes.shape[1]
    columns = np.concatenate([np.zeros(MAX_DUPLICATE_NEIGHBOURS, int), np.arange(1, width)])
    offsets = np.concatenate([np.arange(1, MAX_DUPLICATE_NEIGHBOURS + 1), np.zeros(width - 1, int)])
    if width <= k:  # too few nodes, so cycle through them for further members
        last_offsets = np.where(np.arange(width) == 0, MAX_DUPLICATE_NEIGHBOURS, 0)
        further_offsets = last_offsets + np.arange(1, k + 1)[:, None]
        columns = np.concatenate([columns, np.tile(np.arange(width), k)])
        offsets = np.concatenate([offsets, further_offsets.ravel()])
    columns, offsets = kernels.to_device(columns), kernels.to_device(offsets)
    selected = kernels.xp.argsort(offsets >= node_sizes[:, columns], stable=True)[:, :k]
    return columns[selected], offsets[selected]
