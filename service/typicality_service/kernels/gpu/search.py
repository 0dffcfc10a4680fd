"""Neighbour search in torch. Tiled matrix products select candidates, and exact differences rank them."""

import torch
from torch import Tensor

from typicality_service.kernels.base import InvertedLists

EXTRA_CANDIDATES = 12  # beyond k, to cover those that the products' rounding errors put in the wrong order


def search_exact(points: Tensor, queries: Tensor, k: int, workspace_bytes: int) -> tuple[Tensor, Tensor]:
    """Uses float64, whose products distinguish close points that lie far from the origin."""
    tile_size = max(k + EXTRA_CANDIDATES, workspace_bytes // (16 * (len(queries) + points.shape[1])))
    scores = []
    indices = []
    for start in range(0, len(points), tile_size):
        tile_scores = _compute_scores(queries.double(), points[start : start + tile_size].double())
        best = tile_scores.topk(min(k + EXTRA_CANDIDATES, tile_scores.shape[1]), largest=False, sorted=False)
        scores.append(best.values)
        indices.append(best.indices + start)
    return rerank_candidates(points, queries, torch.cat(scores, 1), torch.cat(indices, 1), k)


def assign_to_centers(points: Tensor, centers: Tensor, workspace_bytes: int) -> Tensor:
    block_size = max(1, workspace_bytes // (8 * len(centers)))
    return torch.cat([_compute_scores(block, centers).argmin(1) for block in points.split(block_size)])


def rerank_candidates(
    points: Tensor, queries: Tensor, scores: Tensor, indices: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Return the indices and squared distances of the `k` nearest among the lowest-scoring candidates.

    An infinite score marks a missing candidate.
    """
    scores, selected = scores.topk(min(k + EXTRA_CANDIDATES, scores.shape[1]), largest=False, sorted=False)
    indices, index_order = indices.gather(1, selected).sort(dim=1)  # to break ties deterministically
    is_missing = scores.gather(1, index_order).isinf()
    differences = points[indices].sub_(queries[:, None])
    squared_distances = differences.mul_(differences).sum(2).masked_fill_(is_missing, torch.inf)
    squared_distances, distance_order = squared_distances.sort(dim=1, stable=True)
    return indices.gather(1, distance_order[:, :k]).int(), squared_distances[:, :k]


def _compute_scores(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distances, minus each query's squared norm."""
    return torch.addmm((points * points).sum(1), queries, points.T, alpha=-2)


class ListSearch:
    """A `SearchFunction` in which the queries assigned to one list probe the same lists, in one product.

    Coordinates are relative to that list's center. Nearby points then have small norms, so a low-precision
    product still ranks them.
    """

    def __init__(self, lists: InvertedLists, workspace_bytes: int) -> None:
        self.lists = lists
        self.workspace_bytes = workspace_bytes
        center_scores = _compute_scores(lists.centers.double(), lists.centers.double())
        self.nearest_lists = center_scores.argsort(dim=1, stable=True)
        # Entry (i, j) is the number of points in the j + 1 lists nearest to list i.
        self.cumulative_sizes = lists.offsets.diff()[self.nearest_lists].cumsum(1)

    def __call__(self, queries: Tensor, k: int, probe_count: int) -> tuple[Tensor, Tensor]:
        assignments = assign_to_centers(queries, self.lists.centers, self.workspace_bytes)
        # Probe at least enough lists to hold k points.
        probe_counts = ((self.cumulative_sizes < k).sum(1) + 1).clamp(min=probe_count)
        query_counts = torch.bincount(assignments, minlength=len(probe_counts))
        query_order = assignments.argsort(stable=True)
        scores, indices = self.find_candidates(queries, query_order, query_counts, probe_counts, k)
        return rerank_candidates(self.lists.points, queries, scores, indices, k)

    def find_candidates(
        self, queries: Tensor, query_order: Tensor, query_counts: Tensor, probe_counts: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """Return the approximate scores and the indices of each query's candidates.

        `query_order` sorts the queries by list. `query_counts` and `probe_counts` have one entry per list.
        """
        points, offsets, centers = self.lists
        scores = queries.new_full((len(queries), k + EXTRA_CANDIDATES), torch.inf)
        indices = torch.zeros_like(scores, dtype=torch.int64)
        groups = zip(query_order.split(query_counts.tolist()), probe_counts.tolist(), strict=True)
        for list_index, (query_indices, probe_count) in enumerate(groups):
            if not len(query_indices):
                continue
            # Concatenate the index ranges of the probed lists.
            probed = self.nearest_lists[list_index, :probe_count]
            shifts = offsets[probed + 1] - self.cumulative_sizes[list_index, :probe_count]
            shifts = shifts.repeat_interleave(offsets[probed + 1] - offsets[probed])
            point_indices = torch.arange(len(shifts), device=queries.device) + shifts

            center = centers[list_index]
            centered_points = points[point_indices] - center
            candidate_count = min(k + EXTRA_CANDIDATES, len(point_indices))
            block_size = max(1, self.workspace_bytes // (8 * len(point_indices)))
            for block in query_indices.split(block_size):
                best = _compute_scores(queries[block] - center, centered_points).topk(
                    candidate_count, largest=False, sorted=False
                )
                scores[block, :candidate_count] = best.values
                indices[block, :candidate_count] = point_indices[best.indices]
        return scores, indices
