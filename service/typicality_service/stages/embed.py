"""The 2-D embedding of the neighbour graph."""

import importlib.util
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from typicality.errors import InputError
from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import Affinities, Kernels, Tensor
from typicality_service.stages import external, tsne
from typicality_service.stages.affinities import compute_conditional_affinities, compute_joint_affinities
from typicality_service.stages.quality import measure_embedding_quality
from typicality_service.stages.reduce import compute_outlier_norm
from typicality_service.stages.results import EmbedMetadata

VERSION = 1
LIBRARY_MODULES = {"opentsne": "openTSNE", "umap": "umap"}
MAX_PCA_SAMPLE_SIZE = 8192


def check_installed(embedding: str) -> None:
    """Raise `InputError` if `embedding` needs a library that is not installed."""
    if embedding in LIBRARY_MODULES and importlib.util.find_spec(LIBRARY_MODULES[embedding]) is None:
        raise InputError(
            f'embedding="{embedding}" needs typicality to be installed with its [{embedding}] extra'
        )


def embed_graph(
    kernels: Kernels,
    initial_positions: Tensor,
    indices: Tensor,
    squared_distances: Tensor,
    params: BuildParams,
    progress: Callable[[float], None],
) -> tuple[Tensor, EmbedMetadata]:
    """Return a float32 position for each landmark, and estimates of the embedding's quality."""
    if len(initial_positions) <= 3:  # three points are coplanar, so PCA embeds them exactly
        return initial_positions, {}
    conditional = compute_conditional_affinities(kernels, squared_distances, params.perplexity)
    if params.embedding == "tsne":
        schedule = tsne.SCHEDULES[params.quality]
        affinities = compute_joint_affinities(kernels, indices, conditional, schedule.prune_threshold)
        positions = tsne.optimize_embedding(kernels, affinities, initial_positions, schedule, progress)
    else:
        host_positions = kernels.to_host(initial_positions)
        if params.embedding == "opentsne":
            affinities = compute_joint_affinities(kernels, indices, conditional)
            host_affinities = Affinities(*map(kernels.to_host, affinities))
            run_library = partial(external.run_opentsne, host_affinities, host_positions, params, progress)
        else:
            run_library = partial(
                external.run_umap,
                kernels.to_host(indices),
                kernels.to_host(squared_distances),
                host_positions,
                params,
            )
        # An OpenMP pool belongs to the thread that starts it. The main thread's would deadlock after a fork.
        with ThreadPoolExecutor(1) as executor:
            positions = kernels.to_device(executor.submit(run_library).result().astype(np.float32))
    return positions, measure_embedding_quality(kernels, indices, conditional, positions)


def compute_initial_embedding(kernels: Kernels, points: Tensor, seed: int) -> Tensor:
    """Return the first two principal components with a standard deviation near 1, clipped and jittered."""
    stride = math.ceil(len(points) / MAX_PCA_SAMPLE_SIZE)
    sample = kernels.to_host(points[::stride]).astype(np.float64)
    center = np.median(sample, axis=0)
    sample -= center
    max_norm = compute_outlier_norm(sample)
    sample *= max_norm / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), max_norm)

    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(sample.T, bias=True)))
    leading_vectors = eigenvectors[:, ::-1][:, :2]
    axes = np.zeros((len(eigenvectors), 2))  # the second axis stays zero for 1-D points
    axes[:, : leading_vectors.shape[1]] = leading_vectors / np.sqrt(max(eigenvalues[-1], 1e-40))
    centered = points - kernels.to_device(center.astype(np.float32))
    positions = centered @ kernels.to_device(axes.astype(np.float32))
    noise = 0.01 * np.random.default_rng(seed).standard_normal((len(points), 2), np.float32)
    return kernels.xp.clip(positions, -10, 10) + kernels.to_device(noise)
