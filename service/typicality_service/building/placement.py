"""New rows in the space of an existing index: their projection, neighbours, embedding and density."""

from functools import cached_property

import numpy as np

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.placement import Placement
from typicality.request.build_params import BuildParams
from typicality_service.building.pipeline import adjust_params_for_size
from typicality_service.kernels.base import Tensor
from typicality_service.stage_cache import StageContext
from typicality_service.stages import density, reduce
from typicality_service.stages.interpolate import interpolate_positions
from typicality_service.stages.results import ReduceArrays, from_stored_arrays
from typicality_service.stages.row_neighbours import ROW_NEIGHBOUR_COUNT, find_first_rows
from typicality_service.stages.search import NeighbourSearch

SEARCH_BLOCK_POINTS = 2**20  # a search holds two more copies of its points


class RowPlacer:
    """Relates `rows` to the index `base`, with the base's scaling, PCA axes and embedding.

    `reduce_arrays` is the base's stored reduce stage. Each result is computed on its first use, so an
    extension whose stages are cached computes none of them.
    """

    def __init__(
        self,
        context: StageContext,
        rows: ChunkedArray,
        params: BuildParams,
        base: Index,
        reduce_arrays: dict[str, Array],
    ) -> None:
        if rows.feature_count != base.info["features"]:
            raise InputError(
                f"the new rows have {rows.feature_count} features, and the index has {base.info['features']}"
            )
        self.context = context
        self.kernels = context.kernels
        self.rows = rows
        self.params = adjust_params_for_size(params, len(rows))
        self.base = base
        self.base_arrays = from_stored_arrays(
            ReduceArrays, {name: self.kernels.to_device(array) for name, array in reduce_arrays.items()}
        )

    def compute_placement(self) -> Placement:
        kernels = self.kernels
        xp = kernels.xp
        base_stages = self.base.info["stages"]
        distance_scale = base_stages["neighbours"]["usual_reach"]
        indices, squared_distances = self._nearest_base_points
        rows_per_point = xp.bincount(self.base_arrays.row_to_point)
        embedding = None if self.params.embedding == "none" else self.compute_embedding()

        if self.params.density == "kde":
            bandwidth = base_stages["density"]["bandwidth"]
            scores = density.compute_kde(kernels, self._base_positions, rows_per_point, bandwidth, embedding)
        else:
            duplicate_counts = xp.zeros_like(indices[:, 0])
            mean_distances = density.compute_mean_knn_distance(
                kernels, indices, squared_distances, rows_per_point, duplicate_counts
            )
            scores = density.compute_closeness(mean_distances, distance_scale)
        densities = kernels.to_host(scores)
        return Placement(
            density=densities,
            is_high=densities >= self.base.density[self.base.high].min(),
            neighbours=kernels.to_host(self._base_first_rows[indices]),
            nearest=kernels.to_host(xp.sqrt(squared_distances[:, 0]) / distance_scale),
            embedding=None if embedding is None else kernels.to_host(embedding),
        )

    def compute_embedding(self) -> Tensor:
        """Interpolate each new row's coordinates from those of its nearest base points."""
        return interpolate_positions(self.kernels, self._base_positions, *self._nearest_base_points)

    @cached_property
    def projected_rows(self) -> reduce.ProjectedRows:
        """The new rows after the base's scaling and projection."""
        return reduce.project_rows(
            self.kernels,
            self.kernels.make_chunk_readers(self.rows),
            len(self.rows),
            self.base_arrays.projection,
            self.params,
            self._report_progress,
        )

    @cached_property
    def _nearest_base_points(self) -> tuple[Tensor, Tensor]:
        """The indices of the base points nearest to each new row, and their squared distances."""
        xp = self.kernels.xp
        first_block, *other_blocks = self.kernels.split_into_blocks(
            len(self.base_arrays.points), SEARCH_BLOCK_POINTS
        )
        indices, squared_distances = self._search_base_block(first_block)
        rows = xp.arange(len(indices), device=self.kernels.device)[:, None]
        for block in other_blocks:
            block_indices, block_squared_distances = self._search_base_block(block)
            squared_distances = xp.hstack([squared_distances, block_squared_distances])
            nearest = rows, xp.argsort(squared_distances, stable=True)[:, :ROW_NEIGHBOUR_COUNT]
            indices, squared_distances = (
                xp.hstack([indices, block_indices])[nearest],
                squared_distances[nearest],
            )
        return indices, squared_distances

    def _search_base_block(self, block: slice) -> tuple[Tensor, Tensor]:
        xp = self.kernels.xp
        queries = self.projected_rows.points
        rng = np.random.default_rng(self.params.seed)
        search = NeighbourSearch(self.kernels, self.base_arrays.points[block], rng, len(queries))
        query_order = search.sort_queries(queries, xp.arange(len(queries), device=self.kernels.device))
        neighbour_count = min(ROW_NEIGHBOUR_COUNT, len(search.points))
        indices, squared_distances = search.query(
            queries, query_order, neighbour_count, self._report_progress
        )
        inverse_order = xp.argsort(query_order)
        return block.start + search.order[indices[inverse_order]], squared_distances[inverse_order]

    @cached_property
    def _base_first_rows(self) -> Tensor:
        return find_first_rows(self.kernels, self.base_arrays.row_to_point)

    @cached_property
    def _base_positions(self) -> Tensor:
        """The embedding coordinates of each base point."""
        return self.kernels.to_device(self.base.embedding)[self._base_first_rows]

    def _report_progress(self, fraction: float) -> None:
        self.context.progress("place", fraction)
