"""Nearest-neighbour search: exact for few points, and otherwise approximate, with inverted lists."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.base import InvertedLists, Kernels, Tensor
from typicality_service.stages.results import SearchMetadata

MIN_RECALL = 0.95
RECALL_SAMPLE_SIZE = 384
KMEANS_POINTS_PER_LIST = 32

# (indices, squared_distances), each of shape (query_count, k), nearest first.
type SearchResult = tuple[Tensor, Tensor]


class NeighbourSearch:
    """Searches a set of points, which it reorders so that neighbours are close in memory.

    Attributes:
        points: The reordered points. The results' indices refer to these.
        order: The original index of each of `points`.
        lists: The inverted lists, or None if every search is exact.
        metadata: The method of the last search, and its recall on a sample.
    """

    def __init__(self, kernels: Kernels, points: Tensor, rng: np.random.Generator, query_count: int) -> None:
        xp = kernels.xp
        self.kernels = kernels
        self.rng = rng
        self.points = points
        self.order = xp.arange(len(points), device=kernels.device)
        self.lists: InvertedLists | None = None
        self.metadata: SearchMetadata = {"search": "exact", "recall": 1.0}
        # Lists save time only with many points, and with more queries than measuring their recall takes.
        if len(points) > kernels.max_exact_points and query_count > 2 * RECALL_SAMPLE_SIZE:
            list_count = round(1.5 * math.sqrt(len(points)))
            sample_size = min(len(points), KMEANS_POINTS_PER_LIST * list_count)
            sample = kernels.to_device(rng.choice(len(points), sample_size, replace=False))
            centers = kernels.fit_kmeans(points[sample], list_count, iteration_count=4)
            assignments = kernels.assign_to_centers(points, centers)
            self.order = xp.argsort(assignments, stable=True)
            self.points = points[self.order]
            list_sizes = kernels.to_host(xp.bincount(assignments, minlength=list_count))
            offsets = np.concatenate([[0], np.cumsum(list_sizes)])
            self.lists = InvertedLists(self.points, kernels.to_device(offsets), centers)
            self._search_lists = kernels.create_searcher(self.lists)

    def query_self(self, k: int, progress: Callable[[float], None]) -> SearchResult:
        """Find each point's `k` nearest other points."""
        xp = self.kernels.xp
        all_indices = xp.arange(len(self.points), device=self.kernels.device)
        indices, squared_distances = self._allocate_result(len(all_indices), k)
        results = self._iter_block_results(self.points, all_indices, k + 1, progress, includes_self=True)
        for block, (block_indices, block_squared_distances) in results:
            indices[block] = block_indices[:, 1:]
            squared_distances[block] = block_squared_distances[:, 1:]
            # A point is its own first result, unless another has the same coordinates. In that case the
            # dropped first result replaces the point itself.
            tied = all_indices[block][block_indices[:, 0] != all_indices[block]]
            first_results = block_indices[tied - block.start, :1]
            indices[tied] = xp.where(indices[tied] == tied[:, None], first_results, indices[tied])
        return indices, squared_distances

    def sort_queries(self, vectors: Tensor, rows: Tensor) -> Tensor:
        """Sort `rows`, which index `vectors`, by their nearest list. `query` is fastest in that order."""
        if self.lists is None:
            return rows
        assignments = self.kernels.assign_to_centers(vectors, self.lists.centers)
        return rows[self.kernels.xp.argsort(assignments[rows], stable=True)]

    def query(self, vectors: Tensor, rows: Tensor, k: int, progress: Callable[[float], None]) -> SearchResult:
        """Find the `k` nearest points to each of `vectors[rows]`."""
        indices, squared_distances = self._allocate_result(len(rows), k)
        for block, result in self._iter_block_results(vectors, rows, k, progress, includes_self=False):
            indices[block], squared_distances[block] = result
        return indices, squared_distances

    def _allocate_result(self, query_count: int, k: int) -> SearchResult:
        xp = self.kernels.xp
        indices = xp.empty((query_count, k), dtype=xp.int32, device=self.kernels.device)
        return indices, xp.empty_like(indices, dtype=xp.float32)

    def _iter_block_results(
        self, vectors: Tensor, rows: Tensor, k: int, progress: Callable[[float], None], *, includes_self: bool
    ) -> Iterator[tuple[slice, SearchResult]]:
        kernels = self.kernels
        progress(0)
        self.metadata = {"search": "exact", "recall": 1.0}
        search_block = partial(kernels.search_exact, self.points, k=k)
        block_size = kernels.search_block_size // 8
        if self.lists:
            list_count = len(self.lists.centers)
            sample = np.sort(self.rng.choice(len(rows), min(len(rows), RECALL_SAMPLE_SIZE), replace=False))
            probe_count, recall = self._tune_probe_count(
                vectors[rows[kernels.to_device(sample)]], k, list_count, progress, includes_self=includes_self
            )
            # Recall stays below the target if the device's low-precision products cannot rank these points.
            if recall >= MIN_RECALL:
                self.metadata = {
                    "search": "ivf",
                    "lists": list_count,
                    "probes": probe_count,
                    "recall": recall,
                }
                search_block = partial(self._search_lists, k=k, probe_count=probe_count)
                block_size = kernels.search_block_size
        blocks = kernels.split_into_blocks(len(rows), block_size)
        results = kernels.map_distributed(search_block, (vectors[rows[block]] for block in blocks))
        for block, result in zip(blocks, results, strict=True):
            yield block, result
            progress(block.stop / len(rows))

    def _tune_probe_count(
        self,
        queries: Tensor,
        k: int,
        list_count: int,
        progress: Callable[[float], None],
        *,
        includes_self: bool,
    ) -> tuple[int, float]:
        """Probe more lists until the recall on `queries` exceeds `MIN_RECALL` by two standard errors.

        Returns the probe count and its recall. With `includes_self`, each query's first result is ignored.
        """
        kernels = self.kernels
        first_column = 1 if includes_self else 0
        blocks = kernels.split_into_blocks(len(queries), kernels.search_block_size // 32)
        query_blocks = [queries[block] for block in blocks]

        def compute_squared_distances(search_block: Callable[[Tensor], SearchResult]) -> Array:
            results = []
            for _, squared_distances in kernels.map(search_block, query_blocks):
                results.append(kernels.to_host(squared_distances[:, first_column:]))
                progress(0)  # raises if the build was cancelled
            return np.concatenate(results)

        # Recall is measured by distance, so that any of several equidistant points counts as correct.
        exact = compute_squared_distances(partial(kernels.search_exact, self.points, k=k))
        thresholds = exact[:, -1:] * (1 + 1e-5)
        probe_count = 1
        while True:
            probe_count = min(probe_count + max(1, probe_count // 5), list_count)
            approximate = compute_squared_distances(partial(self._search_lists, k=k, probe_count=probe_count))
            recalls = np.mean(approximate <= thresholds, axis=1)
            lower_bound = recalls.mean() - 2 * recalls.std() / math.sqrt(len(recalls))
            if lower_bound >= MIN_RECALL or probe_count == list_count:
                return probe_count, float(recalls.mean())
