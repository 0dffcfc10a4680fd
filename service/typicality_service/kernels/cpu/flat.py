"""The FAISS calls: exact search and the k-means quantizer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np

from typicality.core.types import Array

# Up to this many queries per call, FAISS subtracts coordinates. With many it expands the square to use BLAS,
# and float32 then cannot distinguish close points that lie far from the origin.
MAX_EXACT_QUERIES = 128


@cache
def import_faiss() -> ModuleType:
    """Import FAISS, after the OpenMP runtime of torch's macOS wheel if that is installed.

    On macOS each wheel bundles a libomp.dylib, and the loader binds their weak symbols to the first copy that
    was loaded. A later copy then crashes when one of its worker threads sleeps. FAISS runs serially here and
    has no such threads, so its copy must be the later one, even if torch is imported only after a build.
    """
    torch_spec = find_spec("torch")
    for directory in (torch_spec and torch_spec.submodule_search_locations) or []:
        for path in Path(directory).glob("lib/libomp.dylib"):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return import_module("faiss")


@contextmanager
def _use_serial_faiss() -> Iterator[ModuleType]:
    """Yield `faiss`, limited to the calling thread. OpenMP threads would deadlock a forked child."""
    faiss = import_faiss()
    original_thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(original_thread_count)


def search_flat(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """Return the indices and squared distances of each query's `k` nearest points."""
    with _use_serial_faiss() as faiss:
        squared_distances, indices = faiss.knn(queries, points, k)
    return indices, squared_distances


def search_exact(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """Like `search_flat`, but accurate at any distance from the origin."""
    results = [
        search_flat(queries[start : start + MAX_EXACT_QUERIES], points, k)
        for start in range(0, len(queries), MAX_EXACT_QUERIES)
    ]
    indices, squared_distances = map(np.concatenate, zip(*results, strict=True))
    return indices.astype(np.int32), squared_distances


def fit_kmeans(sample: Array, center_count: int, iteration_count: int) -> Array:
    """Return k-means centers, initialized with the first `center_count` rows of `sample`."""
    with _use_serial_faiss() as faiss:
        kmeans = faiss.Kmeans(sample.shape[1], center_count, niter=iteration_count, min_points_per_centroid=1)
        kmeans.train(sample, init_centroids=sample[:center_count])
    return np.asarray(kmeans.centroids)
