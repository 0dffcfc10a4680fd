"""The plain torch backend. It runs on any torch device, and is the reference for the Triton kernels."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality_service.kernels.base import (
    GPU_LANDMARKS,
    Affinities,
    ChunkReader,
    InvertedLists,
    Kernels,
    OptimizerState,
    RepulsionFunction,
    Scaling,
    SearchFunction,
    StepSettings,
)
from typicality_service.kernels.gpu import affinities, forces, order, search
from typicality_service.kernels.mesh import Mesh

CPU_WORKSPACE_BYTES = 2**28
MAX_WORKSPACE_BYTES = 2**32


def get_free_memory(device: str | torch.device) -> int:
    """Return the allocatable bytes on `device`, including those that torch has reserved but not allocated."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def _choose_workspace_bytes(device: str) -> int:
    if device == "cpu":
        return CPU_WORKSPACE_BYTES
    # A power of two near an eighth of the free memory.
    return min(MAX_WORKSPACE_BYTES, int(2 ** (get_free_memory(device).bit_length() - 4)))


class TorchKernels(Kernels):
    """Results are deterministic on one device, because no sum depends on the order of atomic additions."""

    xp = torch
    fft = torch.fft
    max_exact_points = 16_384
    landmark_count = GPU_LANDMARKS

    def __init__(self, device: str, workspace_bytes: int | None = None) -> None:
        """Tiles and blocks are sized to fit `workspace_bytes`, which by default follows the free memory."""
        self.device = torch.device(device)
        self.name = f"torch-{self.device.type}"
        if workspace_bytes is None:
            workspace_bytes = _choose_workspace_bytes(device)
        self.workspace_bytes = workspace_bytes
        self.block_size = max(1, workspace_bytes // 2**12)
        self.search_block_size = max(16, workspace_bytes // 2**16)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return map(function, items)

    def to_device(self, array: Array | Tensor) -> Tensor:
        if isinstance(array, np.ndarray):
            # torch cannot subtract booleans, or unsigned integers wider than a byte.
            if array.dtype.kind == "b":
                array = array.astype(np.uint8)
            elif array.dtype.kind == "u" and array.itemsize > 1:
                array = array.astype(np.float64)
            array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        return array.to(self.device).contiguous()

    def to_host(self, tensor: Array | Tensor) -> Array:
        return tensor.cpu().numpy() if isinstance(tensor, Tensor) else tensor

    def make_chunk_readers(self, rows: ChunkedArray) -> list[ChunkReader]:
        """The rows are copied to the device once if they fit, and otherwise on every pass."""

        def read_chunk(chunk: slice) -> Tensor:
            return self.to_device(rows.read(chunk))

        fits_on_device = self.device.type == "cuda" and rows.array.nbytes < get_free_memory(self.device) / 4
        readers = (partial(read_chunk, chunk) for chunk in rows.get_chunk_slices())
        return [cache(reader) if fits_on_device else reader for reader in readers]

    def scale_rows(self, raw_rows: Tensor, scaling: Scaling, max_norm: float) -> Tensor:
        values = ((raw_rows.double() - scaling.center) * scaling.factor).clamp(-1e100, 1e100)
        if scaling.normalize:
            values = torch.nn.functional.normalize(values, eps=1e-300) - scaling.shift
        clip_factors: Tensor = (max_norm / values.norm(dim=1, keepdim=True)).clamp(max=1)
        return torch.mul(values, clip_factors).float()

    def hash_rows(self, rows: Tensor) -> Tensor:
        bits = (rows + 0.0).view(torch.int32).long() & 0xFFFFFFFF  # adding zero turns -0.0 into 0.0
        values = bits + (torch.arange(1, rows.shape[1] + 1, device=self.device) << 32)
        for multiplier in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
            values = values * multiplier
            values ^= (values >> 32) & 0xFFFFFFFF
        return values.sum(1)

    def search_exact(self, points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return search.search_exact(points, queries, k, self.workspace_bytes)

    def fit_kmeans(self, sample: Tensor, center_count: int, iteration_count: int) -> Tensor:
        centers = sample[:center_count]
        for _ in range(iteration_count):
            assignments = self.assign_to_centers(sample, centers)
            sizes = torch.bincount(assignments, minlength=center_count)
            grouped = sample[assignments.argsort(stable=True)]
            sums = torch.segment_reduce(grouped, "sum", lengths=sizes, unsafe=True)
            centers = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centers)
        return centers

    def assign_to_centers(self, points: Tensor, centers: Tensor) -> Tensor:
        return search.assign_to_centers(points, centers, self.workspace_bytes)

    def create_searcher(self, lists: InvertedLists) -> SearchFunction:
        return search.ListSearch(lists, self.workspace_bytes)

    def sort_by_splits(self, points: Tensor, permutation: Tensor) -> Tensor:
        return order.sort_by_splits(points, permutation, self.block_size)

    def calibrate_affinities(self, squared_distances: Tensor, perplexity: float) -> Tensor:
        blocks = squared_distances.split(self.block_size)
        return torch.cat([affinities.calibrate_affinities(block, perplexity) for block in blocks])

    def symmetrize_affinities(self, indices: Tensor, weights: Tensor, min_weight: float) -> Affinities:
        return affinities.symmetrize_affinities(indices, weights, min_weight)

    def scatter_to_mesh(self, points: Tensor, masses: Tensor | None, mesh: Mesh) -> Tensor:
        fixed_point_sums = torch.zeros(mesh.shape, dtype=torch.int64, device=self.device)
        self._scatter_to_mesh(points, masses, mesh, fixed_point_sums)
        return fixed_point_sums.float().mul_(1 / forces.FIXED_POINT_SCALE)

    def _scatter_to_mesh(self, points: Tensor, masses: Tensor | None, mesh: Mesh, out: Tensor) -> None:
        for block in self.split_into_blocks(len(points)):
            forces.scatter_to_mesh(points[block], None if masses is None else masses[block], mesh, out)

    def interpolate_field(self, points: Tensor, field: Tensor, mesh: Mesh) -> Tensor:
        blocks = points.split(self.block_size)
        return torch.cat([forces.interpolate_field(block, field, mesh)[0] for block in blocks])

    def run_tsne_step(
        self,
        state: OptimizerState,
        affinities: Affinities,
        mesh: Mesh,
        compute_repulsion: RepulsionFunction,
        settings: StepSettings,
    ) -> None:
        potential, repulsion_scale = compute_repulsion()
        self._apply_gradient_step(state, affinities, mesh, potential, repulsion_scale, settings)
        # A separate pass, because each point's attraction reads the other points' old positions.
        state.positions.add_(state.velocity)

    def _apply_gradient_step(
        self,
        state: OptimizerState,
        affinities: Affinities,
        mesh: Mesh,
        potential: Tensor,
        repulsion_scale: Tensor,
        settings: StepSettings,
    ) -> None:
        forces.apply_gradient_step(state, affinities, mesh, potential, repulsion_scale, settings)
