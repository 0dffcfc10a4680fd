"""Positions in a fitted embedding for points that it was not fitted on."""

from typicality_service.kernels.base import Kernels, Tensor

START_CANDIDATE_COUNT = 4
ITERATION_COUNT = 3
BANDWIDTH_NEIGHBOUR = 4  # the rank, from 0, of the neighbour whose affinity is 1 / e of the nearest one's
DUPLICATE_TOLERANCE = 1e-8  # a squared distance up to this fraction of the farthest neighbour's is rounding


def interpolate_positions(
    kernels: Kernels, positions: Tensor, indices: Tensor, squared_distances: Tensor
) -> Tensor:
    """Position each query at an equilibrium of the t-SNE attraction to its neighbours, `positions[indices]`.

    The neighbours may lie in several clusters, and their mean in none. So the iteration starts at the
    neighbour that is closest to the others, and the Cauchy kernel then suppresses the distant ones.
    """
    xp = kernels.xp
    fitted_x, fitted_y = (xp.asarray(positions[:, axis], copy=True) for axis in range(2))

    def interpolate_block(block: slice) -> Tensor:
        block_indices = xp.asarray(indices[block], dtype=xp.int64)
        block_squared_distances = kernels.to_device(squared_distances[block])
        query_count, k = block_indices.shape
        neighbour_x, neighbour_y = fitted_x[block_indices], fitted_y[block_indices]
        shifted = block_squared_distances - block_squared_distances[:, :1]
        bandwidths = xp.clip(shifted[:, min(BANDWIDTH_NEIGHBOUR, k - 1), None], 1e-30, None)
        affinities = xp.exp(-shifted / bandwidths)

        def compute_weights(x: Tensor, y: Tensor) -> Tensor:
            return affinities / (1 + (neighbour_x - x[:, None]) ** 2 + (neighbour_y - y[:, None]) ** 2)

        start_scores = [
            compute_weights(neighbour_x[:, rank], neighbour_y[:, rank]).sum(1)
            for rank in range(min(START_CANDIDATE_COUNT, k))
        ]
        start = (xp.arange(query_count, device=kernels.device), xp.stack(start_scores).argmax(0))
        x, y = neighbour_x[start], neighbour_y[start]
        for _ in range(ITERATION_COUNT):
            weights = compute_weights(x, y)
            total_weight = weights.sum(1)
            x = (weights * neighbour_x).sum(1) / total_weight
            y = (weights * neighbour_y).sum(1) / total_weight

        # A duplicate of a fitted point gets exactly that point's position.
        is_duplicate = block_squared_distances[:, 0] <= DUPLICATE_TOLERANCE * block_squared_distances[:, -1]
        x = xp.where(is_duplicate, neighbour_x[:, 0], x)
        y = xp.where(is_duplicate, neighbour_y[:, 0], y)
        return xp.stack([x, y], 1)

    blocks = kernels.map(interpolate_block, kernels.split_into_blocks(len(indices)))
    return xp.concatenate([positions[:0], *blocks])  # the empty slice covers the case of no queries
