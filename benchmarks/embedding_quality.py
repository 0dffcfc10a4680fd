"""Quality metrics for a 2-D embedding from any tool. They share no code with the product."""

import numba
import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from sklearn.decomposition import PCA
from sklearn.manifold._utils import _binary_search_perplexity
from sklearn.neighbors import NearestNeighbors

PERPLEXITY = 30
AFFINITY_NEIGHBOUR_COUNT = 90
PRESERVATION_NEIGHBOUR_COUNT = 10
MAX_UNSAMPLED_ROWS = 100_000
SAMPLE_SIZE = 5000


def compute_reference_points(data):
    """Return the points that the peers embed, and that every embedding is scored against.

    Data with over 64 features per row is reduced to 50 by exact PCA. Other data is standardized.
    """
    features = data.reshape(len(data), -1).astype(np.float32)
    if features.shape[1] > 64:
        return PCA(50, svd_solver="covariance_eigh").fit_transform(features).astype(np.float32)
    centered = (features - features.mean(axis=0, dtype=float)).astype(np.float32)
    return centered / np.float32(features.std(axis=0, dtype=float) + 1e-12)


class EmbeddingScorer:
    """Scores embeddings of `points` by t-SNE's KL divergence and by neighbour preservation.

    The affinities come from each row's exact 90 nearest neighbours. Preservation is the fraction of each
    row's 10 nearest neighbours that are also among its 10 nearest in the embedding. Above 100,000 rows, both
    metrics use a sample of 5,000 rows, and the affinities are not symmetrized.
    """

    def __init__(self, points):
        row_count = len(points)
        is_sampled = row_count > MAX_UNSAMPLED_ROWS
        if is_sampled:
            self.scored_rows = np.random.default_rng(0).permutation(row_count)[:SAMPLE_SIZE]
        else:
            self.scored_rows = np.arange(row_count)

        search = NearestNeighbors(
            n_neighbors=AFFINITY_NEIGHBOUR_COUNT + 1, algorithm="brute", metric="sqeuclidean"
        )
        squared_distances, indices = search.fit(points).kneighbors(points[self.scored_rows])
        # Remove each row from its own neighbours. If it has duplicates, it may not be in column 0.
        indices = np.where(indices == self.scored_rows[:, None], indices[:, :1], indices)[:, 1:]
        squared_distances = np.ascontiguousarray(squared_distances[:, 1:], np.float32)
        self.nearest_indices = indices[:, :PRESERVATION_NEIGHBOUR_COUNT]

        probabilities = _binary_search_perplexity(squared_distances, PERPLEXITY, 0)
        indptr = np.arange(len(self.scored_rows) + 1) * AFFINITY_NEIGHBOUR_COUNT
        shape = (len(self.scored_rows), row_count)
        affinities = csr_array((probabilities.ravel(), indices.ravel(), indptr), shape)
        if not is_sampled:
            affinities = (affinities + affinities.T) / 2
        self.affinities = affinities.tocoo()

    def score(self, embedding):
        """Return `{"kl": ..., "neighbours_kept": ...}` for an embedding of shape (row_count, 2)."""
        embedding = np.asarray(embedding, np.float64)
        return {
            "kl": self._compute_kl_divergence(embedding),
            "neighbours_kept": self._compute_neighbour_preservation(embedding),
        }

    def _compute_kl_divergence(self, embedding):
        rows = self.scored_rows[self.affinities.row]
        squared_distances = ((embedding[rows] - embedding[self.affinities.col]) ** 2).sum(axis=1)
        p = np.maximum(self.affinities.data, 1e-300)
        p_over_q = p * (1 + squared_distances) * compute_mean_kernel_sum(embedding, self.scored_rows)
        return float((p * np.log(p_over_q)).sum() / len(self.scored_rows))

    def _compute_neighbour_preservation(self, embedding):
        _, indices = KDTree(embedding).query(embedding[self.scored_rows], PRESERVATION_NEIGHBOUR_COUNT + 1)
        is_preserved = (self.nearest_indices[:, :, None] == indices[:, None]).any(axis=2)
        return float(is_preserved.mean())


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def compute_mean_kernel_sum(embedding, rows):
    """Return the mean over `rows` of the exact Student-t kernel sum: t-SNE's normalizer Z, per row."""
    xs = embedding[:, 0].copy()
    ys = embedding[:, 1].copy()
    total = 0.0
    for i in numba.prange(len(rows)):
        x = xs[rows[i]]
        y = ys[rows[i]]
        row_sum = -1.0  # cancels the self-interaction term
        for j in range(len(xs)):
            row_sum += 1 / (1 + (x - xs[j]) ** 2 + (y - ys[j]) ** 2)
        total += row_sum
    return total / len(rows)
