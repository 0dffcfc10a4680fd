"""The CPU backend: numba kernels, FAISS and SciPy's FFT, mapped over blocks of rows by an executor."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from typicality.core.arrays import ChunkedArray
from typicality.core.resources import get_cpu_count
from typicality.core.types import Array
from typicality_service.kernels.base import (
    CPU_LANDMARKS,
    Affinities,
    ChunkReader,
    DistributedMap,
    InvertedLists,
    Kernels,
    OptimizerState,
    RepulsionFunction,
    Scaling,
    SearchFunction,
    StepSettings,
)
from typicality_service.kernels.cpu import affinities, flat, forces, order
from typicality_service.kernels.cpu import rows as row_kernels
from typicality_service.kernels.cpu.lists import ListScanner
from typicality_service.kernels.mesh import Mesh

# numba's own default ignores a container's CPU quota.
THREAD_COUNT = int(os.environ.get("NUMBA_NUM_THREADS") or get_cpu_count())
MAX_PENDING_TASKS = max(16, 2 * THREAD_COUNT)  # bounds the items and results that `map` holds in memory


class CpuKernels(Kernels):
    """Results do not depend on the executor: the blocks are fixed, and their sums are added in order."""

    name = device = "cpu"
    xp = np
    fft = scipy.fft
    block_size = 8192
    search_block_size = 2048
    max_exact_points = 4096
    landmark_count = CPU_LANDMARKS

    def __init__(
        self, executor: Executor | None = None, distributed_map: DistributedMap | None = None
    ) -> None:
        self.executor = executor
        self._distributed_map = distributed_map

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuKernels, ()  # a task that is sent to another worker runs serially, on one of its threads

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if not self.executor or (isinstance(items, list) and len(items) < 2):
            return map(function, items)
        return self.executor.map(function, items, buffersize=MAX_PENDING_TASKS)

    def map_distributed[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._distributed_map:
            return self._distributed_map(self.map, function, items)
        return self.map(function, items)

    def to_device(self, array: Array) -> Array:
        # numba would compile another specialization for a read-only or strided array.
        return np.require(array, requirements=["C", "W"])

    def to_host(self, tensor: Array) -> Array:
        return tensor

    def make_chunk_readers(self, rows: ChunkedArray) -> list[ChunkReader]:
        return [_PicklableChunkReader(rows, chunk) for chunk in rows.get_chunk_slices()]

    def scale_rows(self, raw_rows: Array, scaling: Scaling, max_norm: float) -> Array:
        if raw_rows.dtype not in (np.uint8, np.float32):
            raw_rows = raw_rows.astype(np.float64, copy=False)
        # With a read-only view, arrays and memory-mapped files share one specialization.
        read_only = raw_rows.view()
        read_only.flags.writeable = False
        out = np.empty(read_only.shape, np.float32)
        row_kernels.scale_rows(read_only, *scaling, max_norm, out)
        return out

    def hash_rows(self, rows: Array) -> Array:
        out = np.empty(len(rows), np.uint64)
        row_kernels.hash_rows(rows.view(np.uint32), out)
        return out.view(np.int64)

    def search_exact(self, points: Array, queries: Array, k: int) -> tuple[Array, Array]:
        return flat.search_exact(queries, points, k)

    def fit_kmeans(self, sample: Array, center_count: int, iteration_count: int) -> Array:
        return flat.fit_kmeans(sample, center_count, iteration_count)

    def assign_to_centers(self, points: Array, centers: Array) -> Array:
        def assign_block(block: slice) -> Array:
            indices, _ = flat.search_flat(points[block], centers, 1)
            return indices[:, 0]

        return np.concatenate(list(self.map(assign_block, self.split_into_blocks(len(points)))))

    def create_searcher(self, lists: InvertedLists) -> SearchFunction:
        return ListScanner(lists)

    def sort_by_splits(self, points: Array, permutation: Array) -> Array:
        order.sort_by_splits(points, permutation)
        return permutation

    def calibrate_affinities(self, squared_distances: Array, perplexity: float) -> Array:
        out = np.empty_like(squared_distances)

        def calibrate_block(block: slice) -> None:
            affinities.calibrate_affinities(squared_distances[block], perplexity, out[block])

        self._run_on_blocks(calibrate_block, len(out))
        return out

    def symmetrize_affinities(self, indices: Array, weights: Array, min_weight: float) -> Affinities:
        return affinities.symmetrize_affinities(indices, weights, min_weight)

    def scatter_to_mesh(self, points: Array, masses: Array | None, mesh: Mesh) -> Array:
        if masses is None:
            masses = np.empty(0, np.float32)
            out = np.zeros(mesh.shape, np.float32)
        else:
            # In float32, a node that has accumulated many points would lose the next one to rounding.
            out = np.zeros(mesh.shape, np.float64)
        forces.scatter_to_mesh(points, masses, forces.get_mesh_frame(mesh), out)
        return out.astype(np.float32, copy=False)

    def interpolate_field(self, points: Array, field: Array, mesh: Mesh) -> Array:
        values: Array = _interpolate_with_gradient(points, field, forces.get_mesh_frame(mesh))[0]
        return values

    def run_tsne_step(
        self,
        state: OptimizerState,
        affinities: Affinities,
        mesh: Mesh,
        compute_repulsion: RepulsionFunction,
        settings: StepSettings,
    ) -> None:
        positions, velocity, gains = state
        attraction = np.empty_like(positions)
        tasks: list[Callable[[], Any]] = [compute_repulsion]
        tasks += [
            partial(forces.compute_attraction, positions, block.start, *affinities, attraction[block])
            for block in self.split_into_blocks(len(positions))
        ]
        task_results = list(self.map(lambda task: task(), tasks))
        potential, repulsion_scale = task_results[0]
        frame = forces.get_mesh_frame(mesh)
        float32_settings = tuple(map(np.float32, settings))

        def update_block(block: slice) -> None:
            forces.apply_gradient_step(
                positions[block],
                velocity[block],
                gains[block],
                attraction[block],
                _interpolate_with_gradient(positions[block], potential, frame),
                np.float32(repulsion_scale),
                float32_settings,
            )

        self._run_on_blocks(update_block, len(positions))

    def _run_on_blocks(self, task: Callable[[slice], None], row_count: int) -> None:
        list(self.map(task, self.split_into_blocks(row_count)))


class _PicklableChunkReader:
    """A `ChunkReader` whose pickle contains its own chunk, and no other rows."""

    def __init__(self, rows: ChunkedArray, chunk: slice) -> None:
        self.rows = rows
        self.chunk = chunk

    def __call__(self) -> Array:
        return self.rows.read(self.chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (np.asarray, self())


def _interpolate_with_gradient(points: Array, field: Array, frame: forces.MeshFrame) -> Array:
    out = np.empty((3, len(points)), np.float32)
    forces.interpolate_field(points, field, frame, out)
    return out
