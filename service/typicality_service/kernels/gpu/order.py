"""The leaf order of a tree of 2-means splits, in torch. All nodes of similar size are split in one batch."""

import torch
from torch import Tensor

from typicality_service.kernels.splits import LEAF_SIZE, MIN_SIDE_FRACTION, SPLIT_ITERATIONS, get_sample_size


def sort_by_splits(points: Tensor, order: Tensor, block_size: int) -> Tensor:
    """Rearrange the random permutation `order` in place, gathering at most `block_size` points at a time."""
    point_count = len(order)
    is_boundary = torch.zeros(point_count + 1, dtype=torch.bool, device=order.device)  # between two nodes
    is_boundary[0] = is_boundary[point_count] = True
    max_size = point_count
    while True:
        max_size = max(max_size // 2, LEAF_SIZE)
        boundaries = is_boundary.nonzero()[:, 0]
        sizes = boundaries.diff()
        nodes = (sizes > max_size).nonzero()[:, 0]
        if len(nodes):
            sample_size = get_sample_size(max_size)
            splits = _split_nodes(points, order, boundaries[nodes], sizes[nodes], sample_size, block_size)
            is_boundary[splits] = True
        elif max_size == LEAF_SIZE:
            return order


def _split_nodes(
    points: Tensor, order: Tensor, starts: Tensor, sizes: Tensor, sample_size: int, block_size: int
) -> Tensor:
    """Sort each node's range of `order` along its plane's normal, and return the index that splits it."""
    nodes_per_block = max(1, block_size // sample_size)
    planes = [
        _fit_split_planes(points, order, block_starts, block_sizes, sample_size)
        for block_starts, block_sizes in zip(
            starts.split(nodes_per_block), sizes.split(nodes_per_block), strict=True
        )
    ]
    midpoints, normals = map(torch.cat, zip(*planes, strict=True))

    # The members of all nodes, concatenated.
    member_to_node = torch.repeat_interleave(sizes)
    member_starts = sizes.cumsum(0) - sizes
    order_indices = torch.arange(len(member_to_node), device=order.device)
    order_indices += (starts - member_starts)[member_to_node]
    members = order[order_indices]
    projections = torch.cat(
        [
            points[indices].sub_(midpoints[nodes]).mul_(normals[nodes]).sum(1)
            for indices, nodes in zip(
                members.split(block_size), member_to_node.split(block_size), strict=True
            )
        ]
    )

    # Sort by (node, projection) as one integer. The bit patterns of negative floats are in reverse order.
    bits = projections.view(torch.int32).long()
    keys, permutation = ((member_to_node << 32) + torch.where(bits < 0, -(2**31) - bits, bits)).sort(
        stable=True
    )
    order[order_indices] = members[permutation]
    zero_projection_keys = torch.arange(len(sizes), device=order.device) << 32
    left_counts = torch.searchsorted(keys, zero_projection_keys, right=True) - member_starts
    is_unbalanced = torch.minimum(left_counts, sizes - left_counts) < MIN_SIDE_FRACTION * sizes.double()
    return starts + torch.where(is_unbalanced, sizes // 2, left_counts)


def _fit_split_planes(
    points: Tensor, order: Tensor, starts: Tensor, sizes: Tensor, sample_size: int
) -> tuple[Tensor, Tensor]:
    """Run 2-means on an evenly spaced sample of each node. Return the midpoints and the normals."""
    odd_integers = torch.arange(1, 2 * sample_size, 2, device=order.device)
    sample_offsets = odd_integers * sizes[:, None] // (2 * sample_size)
    sample = points[order[starts[:, None] + sample_offsets]]
    left_means = sample[:, sample_size // 3]
    right_means = sample[:, 2 * sample_size // 3]
    for _ in range(SPLIT_ITERATIONS):
        midpoints = (left_means + right_means) / 2
        normals = right_means - left_means
        is_right = ((sample - midpoints[:, None]) * normals[:, None]).sum(2, keepdim=True) > 0
        right_counts = is_right.sum(1)
        left_counts = sample_size - right_counts
        is_split = (left_counts > 0) & (right_counts > 0)
        left_means = torch.where(is_split, (sample * ~is_right).sum(1) / left_counts, left_means)
        right_means = torch.where(is_split, (sample * is_right).sum(1) / right_counts, right_means)

    # Orient each normal from the point that precedes the node towards the point that follows it.
    preceding = points[order[(starts - 1).clamp(min=0)]]
    following = points[order[(starts + sizes).clamp(max=len(order) - 1)]]
    normals = right_means - left_means
    is_reversed = (normals * (following - preceding)).sum(1, keepdim=True) < 0
    return (left_means + right_means) / 2, torch.where(is_reversed, -normals, normals)
