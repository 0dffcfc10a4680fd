"""The torch backend with its hot loops replaced by Triton kernels."""

import torch
import triton
from torch import Tensor

from typicality_service.kernels.base import (
    Affinities,
    InvertedLists,
    OptimizerState,
    SearchFunction,
    StepSettings,
)
from typicality_service.kernels.gpu import triton_forces, triton_search
from typicality_service.kernels.gpu.backend import TorchKernels
from typicality_service.kernels.gpu.forces import FIXED_POINT_SCALE
from typicality_service.kernels.gpu.search import ListSearch
from typicality_service.kernels.mesh import STENCIL_SIZE, Mesh

BLOCK_POINTS = 128  # points per program, in `scatter_to_mesh` and `interpolate_field`
BLOCK_ROWS = 16  # affinity rows per program
BLOCK_EDGES = 32  # edges per affinity row and loop iteration
# The shape of a tile of the neighbour search.
BLOCK_QUERIES = 64
BLOCK_CANDIDATES = 64
# Collisions lose at most about 2% of the neighbours, for which `NeighbourSearch` probes more lists.
BUCKETS_PER_NEIGHBOUR = 24
# Explicit, because Triton 3.9 warns that its default for fused multiply-add changes in 3.10.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


class TritonKernels(TorchKernels):
    def __init__(self, device: str, workspace_bytes: int | None = None) -> None:
        super().__init__(device, workspace_bytes)
        self.name = f"triton-{self.device.type}"

    def create_searcher(self, lists: InvertedLists) -> SearchFunction:
        return BucketSearch(lists, self.workspace_bytes)

    def _scatter_to_mesh(self, points: Tensor, masses: Tensor | None, mesh: Mesh, out: Tensor) -> None:
        grid = (triton.cdiv(len(points), BLOCK_POINTS),)
        triton_forces.scatter_to_mesh[grid](
            self.to_device(points),
            masses,
            out,
            len(points),
            *_get_mesh_frame(mesh),
            mesh.shape[1],
            FIXED_POINT_SCALE=FIXED_POINT_SCALE,
            BLOCK_POINTS=BLOCK_POINTS,
            **LAUNCH_OPTIONS,
        )

    def interpolate_field(self, points: Tensor, field: Tensor, mesh: Mesh) -> Tensor:
        values = points.new_empty(len(points))
        grid = (triton.cdiv(len(points), BLOCK_POINTS),)
        triton_forces.interpolate_field[grid](
            self.to_device(points),
            self.to_device(field),
            values,
            len(points),
            *_get_mesh_frame(mesh),
            field.shape[1],
            BLOCK_POINTS=BLOCK_POINTS,
            **LAUNCH_OPTIONS,
        )
        return values

    def _apply_gradient_step(
        self,
        state: OptimizerState,
        affinities: Affinities,
        mesh: Mesh,
        potential: Tensor,
        repulsion_scale: Tensor,
        settings: StepSettings,
    ) -> None:
        point_count = len(state.positions)
        grid = (triton.cdiv(point_count, BLOCK_ROWS),)
        triton_forces.apply_gradient_step[grid](
            *state,
            *affinities,
            self.to_device(potential),
            repulsion_scale,
            *map(float, settings),
            point_count,
            *_get_mesh_frame(mesh),
            potential.shape[1],
            BLOCK_ROWS=BLOCK_ROWS,
            BLOCK_EDGES=BLOCK_EDGES,
            **LAUNCH_OPTIONS,
        )


class BucketSearch(ListSearch):
    """Retains the best candidate in each of a few thousand buckets, so the full scores are never stored.

    Candidates are assigned to buckets round-robin. Of two neighbours in one bucket, the farther is lost.
    """

    def __call__(self, queries: Tensor, k: int, probe_count: int) -> tuple[Tensor, Tensor]:
        block_size = max(BLOCK_QUERIES, self.workspace_bytes // (16 * _get_bucket_count(k)))
        search_block = super().__call__
        results = [search_block(block, k, probe_count) for block in queries.split(block_size)]
        indices, squared_distances = zip(*results, strict=True)
        return torch.cat(indices), torch.cat(squared_distances)

    def find_candidates(
        self, queries: Tensor, query_order: Tensor, query_counts: Tensor, probe_counts: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        bucket_count = _get_bucket_count(k)
        scores = queries.new_empty((len(queries), bucket_count))
        indices = torch.empty_like(scores, dtype=torch.int32)
        # Split each list's range of `query_order` into tiles.
        tile_counts = (query_counts + BLOCK_QUERIES - 1) // BLOCK_QUERIES
        tile_to_list = torch.repeat_interleave(tile_counts)
        first_tiles = tile_counts.cumsum(0) - tile_counts
        tile_ranks = torch.arange(len(tile_to_list), device=queries.device) - first_tiles[tile_to_list]
        query_ends = query_counts.cumsum(0)
        tile_starts = (query_ends - query_counts)[tile_to_list] + tile_ranks * BLOCK_QUERIES
        points, offsets, centers = (tensor.contiguous() for tensor in self.lists)
        grid = (len(tile_to_list), bucket_count // BLOCK_CANDIDATES)
        triton_search.scan_lists[grid](
            *(queries.contiguous(), query_order, tile_to_list, tile_starts, query_ends),
            *(points, offsets, centers, self.nearest_lists.contiguous(), probe_counts),
            *(scores, indices, len(centers), points.shape[1]),
            BLOCK_QUERIES=BLOCK_QUERIES,
            BLOCK_CANDIDATES=BLOCK_CANDIDATES,
            BLOCK_COLUMNS=max(16, triton.next_power_of_2(points.shape[1])),
            **LAUNCH_OPTIONS,
        )
        return scores, indices


def _get_bucket_count(k: int) -> int:
    return max(BLOCK_CANDIDATES, int(triton.next_power_of_2(BUCKETS_PER_NEIGHBOUR * k)))


def _get_mesh_frame(mesh: Mesh) -> tuple[float, ...]:
    """Return (origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y)."""
    last_cells = (float(size - STENCIL_SIZE) for size in mesh.shape)
    return (*mesh.origin, 1 / mesh.spacing, *last_cells)
