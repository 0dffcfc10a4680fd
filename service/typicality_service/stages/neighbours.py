"""The neighbour graph of the points, and each row's neighbours and closeness."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import Kernels, Tensor, count_fitted_points
from typicality_service.stages import density, duplicates
from typicality_service.stages.results import NeighbourArrays, NeighbourMetadata
from typicality_service.stages.row_neighbours import ROW_NEIGHBOUR_COUNT, find_first_rows, find_row_neighbours
from typicality_service.stages.search import NeighbourSearch

VERSION = 4
MIN_ADJUSTED_PERPLEXITY = 10


def get_neighbour_count(params: BuildParams) -> int:
    """Return k: three times the perplexity, as is usual for t-SNE, and at least `ROW_NEIGHBOUR_COUNT`."""
    if params.embedding == "none":
        return ROW_NEIGHBOUR_COUNT
    multiple = 2 if params.quality == "fast" else 3  # the fast schedule would prune the last third
    return max(math.ceil(multiple * params.perplexity), ROW_NEIGHBOUR_COUNT)


def adjust_params_for_landmarks(kernels: Kernels, params: BuildParams, point_count: int) -> BuildParams:
    """Lower the perplexity if the points are subsampled, as a neighbourhood then holds fewer landmarks.

    The factor is the cube root of the landmarks' fraction, which is a compromise. Agreement with a full fit
    was better with the square root on covtype, and with no adjustment on clustered rows.
    """
    fraction = count_fitted_points(point_count, params, kernels.landmark_count) / point_count
    min_perplexity = min(params.perplexity, MIN_ADJUSTED_PERPLEXITY)
    return replace(params, perplexity=max(params.perplexity * math.cbrt(fraction), min_perplexity))


def find_neighbours(
    kernels: Kernels,
    points: Tensor,
    row_to_point: Tensor,
    k: int,
    params: BuildParams,
    progress: Callable[[float], None],
) -> tuple[NeighbourArrays, NeighbourMetadata]:
    """Build the k-nearest-neighbour graph of the landmarks, and link all other points to landmarks."""
    xp = kernels.xp
    rng = np.random.default_rng(params.seed)
    point_count = len(points)
    landmark_count = count_fitted_points(point_count, params, kernels.landmark_count)
    is_subsampled = landmark_count < point_count
    shuffled = kernels.to_device(rng.permutation(point_count) if is_subsampled else np.arange(point_count))
    # The approximate fraction of the time that the search among the landmarks takes.
    graph_fraction = 1 / (1 + (point_count - landmark_count) / landmark_count / 3)

    search = NeighbourSearch(
        kernels, points[shuffled[:landmark_count]] if is_subsampled else points, rng, point_count
    )
    k = min(k, landmark_count - 1)
    indices, squared_distances = search.query_self(k, lambda fraction: progress(fraction * graph_fraction))
    graph_metadata = search.metadata
    node_to_point = shuffled[search.order]
    if is_subsampled:
        other_points = search.sort_queries(points, shuffled[landmark_count:])
        node_to_point = xp.concatenate([node_to_point, other_points])
        # Searching for the landmarks again is cheaper than concatenating arrays of this size.
        node_indices, node_squared_distances = search.query(
            points,
            node_to_point,
            ROW_NEIGHBOUR_COUNT,
            lambda fraction: progress(graph_fraction + fraction * (1 - graph_fraction)),
        )
        node_indices[:landmark_count] = indices[:, :ROW_NEIGHBOUR_COUNT]
        node_squared_distances[:landmark_count] = squared_distances[:, :ROW_NEIGHBOUR_COUNT]
    else:
        node_indices = indices[:, :ROW_NEIGHBOUR_COUNT]
        node_squared_distances = squared_distances[:, :ROW_NEIGHBOUR_COUNT]
    point_to_node = xp.empty_like(node_to_point)
    point_to_node[node_to_point] = xp.arange(point_count, device=kernels.device)
    row_to_node = point_to_node[row_to_point]

    row_counts = xp.bincount(row_to_node)
    mean_distances = density.compute_mean_knn_distance(
        kernels, node_indices, node_squared_distances, row_counts, row_counts - 1
    )
    distance_scale = density.compute_distance_scale(kernels.to_host(mean_distances))
    distance_scale = duplicates.correct_distance_scale(kernels, points, distance_scale)
    closeness = density.compute_closeness(mean_distances, distance_scale)[row_to_node]
    row_neighbour_indices, row_neighbour_distances = find_row_neighbours(
        kernels, row_to_node, node_indices, node_squared_distances, distance_scale
    )
    if is_subsampled:
        duplicates.link_near_duplicates(
            kernels,
            points,
            node_to_point[landmark_count:],
            find_first_rows(kernels, row_to_node)[landmark_count:],
            (node_indices[landmark_count:], node_squared_distances[landmark_count:]),
            (row_neighbour_indices, row_neighbour_distances),
            distance_scale,
        )

    arrays = NeighbourArrays(
        indices=indices,
        squared_distances=squared_distances,
        landmark_indices=node_indices[landmark_count:],
        landmark_squared_distances=node_squared_distances[landmark_count:],
        row_to_node=row_to_node,
        closeness=closeness,
        row_neighbour_indices=row_neighbour_indices,
        row_neighbour_distances=row_neighbour_distances,
    )
    metadata: NeighbourMetadata = {
        "k": k,
        "landmarks": landmark_count,
        **graph_metadata,  # type: ignore[typeddict-item]  # the optional "outer" is set below
        "usual_reach": distance_scale,
    }
    if is_subsampled:
        metadata["outer"] = search.metadata
    return arrays, metadata
