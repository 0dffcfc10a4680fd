"""openTSNE and umap-learn, run on the precomputed neighbour graph. All arrays are on the host."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix

from typicality.core.types import Array
from typicality.request.build_params import BuildParams
from typicality_service.kernels.base import Affinities
from typicality_service.kernels.cpu.backend import THREAD_COUNT

UMAP_NEIGHBOUR_COUNT = 15
ITERATIONS_PER_CALLBACK = 25


def run_opentsne(
    affinities: Affinities, initial_positions: Array, params: BuildParams, progress: Callable[[float], None]
) -> Array:
    from openTSNE import TSNE
    from openTSNE.affinity import PrecomputedAffinities

    point_count = len(initial_positions)
    probabilities = affinities.weights.astype(np.float64) / point_count
    joint = csr_matrix((probabilities, affinities.columns, affinities.offsets), (point_count, point_count))
    early_iterations, late_iterations = (100, 250) if params.quality == "fast" else (250, 500)
    iteration_count = early_iterations + late_iterations
    fractions = iter(np.arange(1, iteration_count + 1) * ITERATIONS_PER_CALLBACK / iteration_count)
    model = TSNE(
        early_exaggeration_iter=early_iterations,
        n_iter=late_iterations,
        n_jobs=THREAD_COUNT,
        random_state=params.seed % 2**32,
        callbacks=lambda *_: progress(next(fractions)),
        callbacks_every_iters=ITERATIONS_PER_CALLBACK,
    )
    positions = model.fit(
        affinities=PrecomputedAffinities(joint), initialization=initial_positions.astype(np.float64) * 1e-4
    )
    return np.asarray(positions)


def run_umap(
    indices: Array, squared_distances: Array, initial_positions: Array, params: BuildParams
) -> Array:
    point_count = len(initial_positions)
    k = min(UMAP_NEIGHBOUR_COUNT, point_count - 1)
    # umap-learn counts a point as its own first neighbour.
    knn_indices = np.column_stack([np.arange(point_count, dtype=np.int32), indices[:, : k - 1]])
    knn_distances = np.sqrt(np.pad(squared_distances[:, : k - 1], ((0, 0), (1, 0))))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="umap")  # these concern features that are not used here
        from umap import UMAP

        model = UMAP(
            n_neighbors=k,
            n_epochs=100 if params.quality == "fast" else None,
            init=initial_positions,
            precomputed_knn=(knn_indices, knn_distances),
            random_state=params.seed % 2**32,
            n_jobs=1,
        )
        return np.asarray(model.fit_transform(initial_positions))
