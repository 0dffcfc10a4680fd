"""Synthetic datasets of any size."""

import numpy as np

CLUSTER_COUNT = 200
SUBSPACE_DIMENSION = 12
CHUNK_ROWS = 200_000


def generate_clustered_rows(row_count, column_count, seed=0, out=None):
    """Return float32 rows that resemble a model's embeddings, written into `out` if it is given.

    They form 200 clusters of unequal size and scale, each near its own 12-dimensional affine subspace.
    """
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(CLUSTER_COUNT, 2.0))
    scales = rng.uniform(0.1, 0.3, CLUSTER_COUNT)
    centers = rng.normal(size=(CLUSTER_COUNT, column_count))
    bases = rng.normal(size=(CLUSTER_COUNT, SUBSPACE_DIMENSION, column_count)).astype(np.float32)
    if out is None:
        out = np.empty((row_count, column_count), np.float32)
    for start in range(0, row_count, CHUNK_ROWS):
        chunk = out[start : start + CHUNK_ROWS]
        assignments = rng.choice(CLUSTER_COUNT, len(chunk), p=probabilities)
        chunk[:] = 0.05 * rng.standard_normal(chunk.shape, np.float32)
        for cluster in np.unique(assignments):
            rows = np.flatnonzero(assignments == cluster)
            coordinates = scales[cluster] * rng.standard_normal((len(rows), SUBSPACE_DIMENSION), np.float32)
            chunk[rows] += centers[cluster] + coordinates @ bases[cluster]
    return out
