"""Converts rows to points: scales them, projects wide rows by PCA, and merges identical rows."""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import NamedTuple

import numpy as np

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import ChunkReader, Kernels, Scaling, Tensor
from typicality_service.stages.indicators import append_indicator_axes, find_indicator_columns
from typicality_service.stages.results import Projection, ReduceArrays, ReduceMetadata
from typicality_service.stages.scale import fit_scaling

VERSION = 2
MAX_WIDTH = 64  # wider rows are projected
COMPONENT_COUNT = 50
SUBSPACE_WIDTH = 80  # the number of directions in the subspace iteration
MAX_NORM = 1e9  # row norms are clipped to this, so that squared distances fit float32


class ProjectedRows(NamedTuple):
    """One hash and one float32 point per row."""

    hashes: Tensor
    points: Tensor


def reduce_rows(
    kernels: Kernels,
    rows: ChunkedArray,
    unscaled_column_mask: Array | None,
    params: BuildParams,
    progress: Callable[[float], None],
) -> tuple[ReduceArrays, ReduceMetadata]:
    """Fit a `Projection` to `rows`, apply it, and merge the duplicates."""
    rng = np.random.default_rng(0)  # not `params.seed`, so that all seeds share this stage's cache entry
    sample_size = min(len(rows), int(np.clip(2**22 // rows.feature_count, 256, 4096)))
    sample = rows.read(np.sort(rng.choice(len(rows), sample_size, replace=False)))
    readers = kernels.make_chunk_readers(rows)
    scaling, scale_method = fit_scaling(kernels, readers, sample, unscaled_column_mask, params)
    progress(0.1)

    axes = kernels.to_device(np.empty((0, 0), np.float32))
    if rows.feature_count > MAX_WIDTH:
        raw_sample = kernels.to_device(sample)
        max_norm = compute_outlier_norm(kernels.to_host(kernels.scale_rows(raw_sample, scaling, MAX_NORM)))
        scaled_sample = kernels.scale_rows(raw_sample, scaling, max_norm)
        sample_readers: list[ChunkReader] = [
            partial(getitem, scaled_sample, block) for block in kernels.split_into_blocks(sample_size, 1024)
        ]
        full_readers: list[ChunkReader] = [
            partial(_read_scaled_chunk, kernels, scaling, max_norm, reader) for reader in readers
        ]
        last_pass = sample_readers if params.quality == "fast" else full_readers
        initial_subspace = rng.standard_normal((rows.feature_count, SUBSPACE_WIDTH))
        axes = _fit_principal_axes(kernels, [sample_readers] * 3 + [last_pass], initial_subspace)

        is_table = unscaled_column_mask is not None and len(rows.shape) == 2
        indicator_columns = find_indicator_columns(sample, is_table=is_table)
        if params.scale == "auto" and len(indicator_columns):
            widened_axes = append_indicator_axes(
                kernels.to_host(axes), kernels.to_host(scaled_sample), indicator_columns, MAX_WIDTH, rng
            )
            axes = kernels.to_device(widened_axes)

    projection = Projection(scaling.center, scaling.factor, scaling.shift, axes)
    projected = project_rows(
        kernels, readers, len(rows), projection, params, lambda fraction: progress(0.5 + fraction / 2)
    )
    arrays = merge_duplicates(kernels, projected, projection)
    point_count, width = arrays.points.shape
    return arrays, {"scale": scale_method, "columns": width, "distinct": point_count}


def project_rows(
    kernels: Kernels,
    readers: list[ChunkReader],
    row_count: int,
    projection: Projection,
    params: BuildParams,
    progress: Callable[[float], None],
) -> ProjectedRows:
    """Apply `projection` to the rows of `readers`. The hashes are of the scaled rows, before PCA."""
    xp = kernels.xp
    scaling = Scaling(projection.center, projection.factor, params.metric == "cosine", projection.shift)
    width = projection.axes.shape[1] or len(projection.center)
    hashes = xp.empty(row_count, dtype=xp.int64, device=kernels.device)
    points = xp.empty((row_count, width), dtype=xp.float32, device=kernels.device)
    start = 0
    for chunk in kernels.map_distributed(partial(_project_chunk, kernels, scaling, projection.axes), readers):
        stop = start + len(chunk.hashes)
        hashes[start:stop] = chunk.hashes
        points[start:stop] = chunk.points
        progress(stop / row_count)
        start = stop
    return ProjectedRows(hashes, points)


def merge_duplicates(kernels: Kernels, projected: ProjectedRows, projection: Projection) -> ReduceArrays:
    """Retain one point per distinct hash. Overwrites `projected.points`."""
    hashes, points = projected
    first_rows, row_to_point = _group_equal_hashes(kernels, hashes)
    point_count = len(first_rows)
    if point_count < len(points):
        # In place, because a copy would double the peak memory.
        for block in kernels.split_into_blocks(point_count):
            points[block] = points[first_rows[block]]
    return ReduceArrays(points[:point_count], hashes[first_rows], row_to_point, *projection)


def compute_outlier_norm(rows: Array) -> float:
    """Return a norm that only extreme outliers exceed. Fits clip to it, or one row could dominate them."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return 30 * float(np.median(norms[norms > 0])) if norms.any() else MAX_NORM


def _read_scaled_chunk(kernels: Kernels, scaling: Scaling, max_norm: float, reader: ChunkReader) -> Tensor:
    return kernels.scale_rows(reader(), scaling, max_norm)


def _project_chunk(kernels: Kernels, scaling: Scaling, axes: Tensor, reader: ChunkReader) -> ProjectedRows:
    scaled = _read_scaled_chunk(kernels, scaling, MAX_NORM, reader)
    return ProjectedRows(kernels.hash_rows(scaled), scaled @ axes if len(axes) else scaled)


def _fit_principal_axes(kernels: Kernels, passes: list[list[ChunkReader]], initial_subspace: Array) -> Tensor:
    """Return the leading axes by subspace iteration, with one iteration per list of readers in `passes`.

    The covariance matrix C is never formed, so the cost is linear in the number of columns.
    """
    xp = kernels.xp
    subspace = kernels.to_device(initial_subspace)
    for readers in passes:
        basis = xp.linalg.qr(subspace)[0]
        subspace = _multiply_by_covariance(kernels, readers, basis)
    # The Nystrom approximation, C ~ CQ (Q'CQ)^-1 Q'C, gains half an iteration from the last pass.
    eigenvalues, eigenvectors = np.linalg.eigh(kernels.to_host(basis.T @ subspace))
    eigenvalues = np.maximum(eigenvalues, eigenvalues[-1] * 1e-6 + 1e-300)
    covariance_root = subspace @ kernels.to_device(eigenvectors / np.sqrt(eigenvalues))
    singular_vectors = xp.linalg.svd(covariance_root, full_matrices=False)[0]
    return xp.asarray(singular_vectors[:, :COMPONENT_COUNT], dtype=xp.float32)


def _multiply_by_covariance(kernels: Kernels, readers: list[ChunkReader], basis: Tensor) -> Tensor:
    xp = kernels.xp
    float32_basis = xp.asarray(basis, dtype=xp.float32)

    def compute_chunk_sums(reader: ChunkReader) -> tuple[int, Tensor, Tensor]:
        chunk = reader()
        return len(chunk), chunk.sum(0), chunk.T @ (chunk @ float32_basis)

    row_count = 0
    column_sums = xp.zeros_like(basis[:, 0])
    product = xp.zeros_like(basis)
    for chunk_row_count, chunk_column_sums, chunk_product in kernels.map(compute_chunk_sums, readers):
        row_count += chunk_row_count
        column_sums += chunk_column_sums
        product += chunk_product
    mean = column_sums / row_count
    return product / row_count - xp.outer(mean, mean @ basis)


def _group_equal_hashes(kernels: Kernels, hashes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first row of each group of equal hashes, in ascending order, and each row's group."""
    xp = kernels.xp
    order = xp.argsort(hashes, stable=True)
    sorted_hashes = hashes[order]
    is_group_start = xp.ones_like(hashes, dtype=xp.bool)
    is_group_start[1:] = sorted_hashes[1:] != sorted_hashes[:-1]
    is_first_row = xp.empty_like(is_group_start)
    is_first_row[order] = is_group_start
    row_to_first_row = xp.empty_like(order)
    row_to_first_row[order] = order[is_group_start][is_group_start.cumsum(0) - 1]
    return xp.where(is_first_row)[0], (is_first_row.cumsum(0) - 1)[row_to_first_row]
