"""A build's arrays, checked against independent references."""

import numpy as np
import pytest
from scipy.stats import gaussian_kde, spearmanr
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

import references
import typicality
from processes import run_python
from typicality_service.kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def affinities(digits):
    indices, squared_distances = references.find_nearest_neighbours(digits[0], 90)
    return references.compute_joint_affinities(
        indices, references.compute_conditional_affinities(squared_distances, 30)
    )


def compute_neighbour_preservation(data, index):
    return references.compute_overlap(
        references.find_nearest_neighbours(data, 10)[0],
        references.find_nearest_neighbours(index.embedding, 10)[0],
    )


def test_embedding_quality_matches_opentsne(digits, affinities):
    actual, reference = (typicality.build(digits[0], embedding=name) for name in ("tsne", "opentsne"))
    divergence = references.compute_kl_divergence(affinities, actual.embedding)
    assert divergence < 1.03 * references.compute_kl_divergence(affinities, reference.embedding) < 0.85
    preservation = compute_neighbour_preservation(digits[0], actual)
    assert preservation > compute_neighbour_preservation(digits[0], reference) - 0.01
    assert actual.info["quality"]["kl"] == pytest.approx(divergence, abs=0.05)
    assert actual.info["quality"]["neighbours_kept"] == pytest.approx(preservation, abs=0.03)


@pytest.mark.parametrize("quality", ["standard", "fast"])
@pytest.mark.parametrize("row_count", [30, 120, 400])
def test_small_embedding_quality_matches_exact_sklearn_tsne(digits, row_count, quality):
    data = digits[0][:row_count]
    k = min(90, row_count - 1)
    indices, squared_distances = references.find_nearest_neighbours(data, k)
    joint_affinities = references.compute_joint_affinities(
        indices, references.compute_conditional_affinities(squared_distances, k / 3)
    )
    reference = TSNE(perplexity=k / 3, method="exact", max_iter=500, random_state=0).fit_transform(data)
    actual = typicality.build(data, scale="none", quality=quality).embedding
    assert (
        references.compute_kl_divergence(joint_affinities, actual)
        < references.compute_kl_divergence(joint_affinities, reference) + 0.05
    )


@pytest.mark.timeout(1200)  # umap-learn compiles on first use, which a busy machine slows to many minutes
@pytest.mark.parametrize(
    "params", [{"quality": "fast"}, {"embedding": "umap", "quality": "fast"}, {"metric": "cosine"}]
)
def test_embedding_variants_separate_classes(digits, params):
    data, labels = digits
    neighbours = references.find_nearest_neighbours(typicality.build(data, **params).embedding, 5)[0]
    assert (labels[neighbours] == labels[:, None]).mean() > 0.96


@pytest.mark.parametrize("bandwidth", [None, 0.1])
def test_high_rows_are_densest_by_scipy_kde(digits, bandwidth):
    index = typicality.build(digits[0], gamma=0.3, bandwidth=bandwidth)
    expected = gaussian_kde(index.embedding.T, bandwidth)(index.embedding.T)
    np.testing.assert_allclose(index.density, expected, rtol=2e-3)
    assert len(index.high) == round(0.3 * len(index))
    assert np.isin(index.high, np.argsort(-expected)[: len(index.high)]).mean() >= 0.995
    assert np.array_equal(np.sort(np.concatenate([index.high, index.low])), np.arange(len(index)))
    agreement = spearmanr(index.density, index.arrays["closeness"])[0]
    assert index.info["quality"]["density_agreement"] == pytest.approx(agreement, abs=2e-3)


@pytest.mark.parametrize("params", [{"density": "knn"}, {"embedding": "none"}])
def test_knn_density_counts_duplicates(params):
    data = np.random.default_rng(0).normal(size=(200, 3))
    data = np.concatenate([data, data[:20], data[:5]])
    index = typicality.build(data, scale="none", **params)
    mean_distances = np.sqrt(references.find_nearest_neighbours(data, 15)[1]).mean(axis=1)
    np.testing.assert_allclose(
        index.density, 1 / (1 + mean_distances / np.median(mean_distances[:200])), rtol=1e-4
    )


def test_inverted_lists_reach_their_recall_after_pca(blobs):
    data = blobs[0]
    index = typicality.build(data)
    metadata = index.info["stages"]["neighbours"]
    assert metadata["search"] == "ivf"
    assert metadata["recall"] >= 0.95
    expected = references.find_nearest_neighbours(PCA(50, random_state=0).fit_transform(data), 15)[0]
    assert references.compute_overlap(index.neighbours, expected) > 0.95


def test_non_landmark_rows_are_embedded_near_their_class(blobs, monkeypatch, tmp_path):
    data, labels = blobs
    monkeypatch.setattr(CpuKernels, "landmark_count", 1500)
    monkeypatch.setattr(CpuKernels, "max_exact_points", 500)
    index = typicality.build(data, store=tmp_path)
    assert index.info["stages"]["neighbours"]["landmarks"] == 1500
    # A row's nearest neighbour may be a near-duplicate that is not a landmark.
    assert len(np.unique(index.neighbours[:, 1:])) <= 1500
    assert (index.neighbours != np.arange(len(data))[:, None]).all()
    assert (labels[index.neighbours] == labels[:, None]).mean() > 0.99
    embedded_neighbours = references.find_nearest_neighbours(index.embedding, 5)[0]
    assert (labels[embedded_neighbours] == labels[:, None]).mean() > 0.99
    assert len(np.unique(index.embedding, axis=0)) == len(data)


def test_rescaling_table_columns_preserves_neighbours():
    table = np.random.default_rng(1).normal(size=(300, 6)) * [1, 10, 100, 1, 1, 1e4]
    first = typicality.build(table)
    second = typicality.build(table * [1000, 1, 1, 0.001, 1, 1] + 1e6)
    assert first.info["scale"] == "standard"
    assert np.array_equal(first.neighbours, second.neighbours)
    standardized = (table - table.mean(axis=0)) / table.std(axis=0)
    expected = references.find_nearest_neighbours(standardized, 15)[0]
    assert references.compute_overlap(first.neighbours, expected) == 1


def test_pixels_and_embeddings_are_not_standardized(digits, blobs):
    for data in (digits[0], digits[0].reshape(-1, 8, 8, 1)[:300], blobs[0][:300]):
        assert typicality.build(data).info["scale"] == "none"


def test_cosine_metric_ignores_norm():
    rng = np.random.default_rng(2)
    data = rng.normal(size=(200, 8))
    index = typicality.build(data * rng.uniform(0.01, 100, (200, 1)), metric="cosine")
    normalized = data / np.linalg.norm(data, axis=1, keepdims=True)
    expected = references.find_nearest_neighbours(normalized, 15)[0]
    assert references.compute_overlap(index.neighbours, expected) == 1


def test_duplicate_rows_share_coordinates_and_add_to_density(digits):
    data = np.concatenate([digits[0][:300], np.repeat(digits[0][:1], 2700, axis=0)])
    index = typicality.build(data)
    assert len(np.unique(index.embedding, axis=0)) == 300
    assert (index.density[300:] == index.density[0]).all()
    assert index.density[0] >= 0.99 * index.density.max()
    np.testing.assert_allclose(index.density, gaussian_kde(index.embedding.T)(index.embedding.T), rtol=5e-3)


BUILD_SCRIPT = """
import numpy as np, tempfile, typicality
data = np.random.default_rng(0).normal(size=(17000, 5)) @ np.random.default_rng(1).integers(9, size=(5, 70))
with tempfile.TemporaryDirectory() as store:
    print(typicality.build(data.round(), store=store, quality="fast", device="cpu").digest)
"""


def test_thread_count_does_not_change_arrays():
    variables = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    digests = {run_python(BUILD_SCRIPT, **dict.fromkeys(variables, count)) for count in ("1", "3")}
    assert len(digests) == 1


def test_seed_changes_embedding(digits):
    first, second = (typicality.build(digits[0][:200], seed=seed) for seed in (0, 1))
    assert not np.array_equal(first.embedding, second.embedding)


FORK_SCRIPT = """
import os, numpy as np, threadpoolctl, typicality, faiss, torch
def get_thread_settings():
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return pools, torch.get_num_threads(), faiss.omp_get_max_threads(), dict(os.environ)
class MatmulDataset(torch.utils.data.Dataset):
    def __getitem__(self, row):
        return (torch.ones(200, 200) @ torch.ones(200, 200))[0, 0] * 0 + row
before = get_thread_settings()
index = typicality.build(np.random.default_rng(5).normal(size=(5000, 3)), quality="fast")
after = get_thread_settings()
assert before[0].items() <= after[0].items() and before[1:] == after[1:]
sampler = typicality.TypicalitySampler(index, 1000)
options = {"batch_sampler": sampler, "num_workers": 2, "multiprocessing_context": "fork"}
print(sum(len(batch) for batch in torch.utils.data.DataLoader(MatmulDataset(), **options)))
child = os.fork()
if not child:
    os._exit(len(typicality.build(np.eye(7) * 3)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_build_preserves_thread_settings_and_fork_safety():
    assert run_python(FORK_SCRIPT).split() == ["5000", "7"]


@pytest.mark.parametrize(
    ("quality", "row_count", "landmark_count"),
    [("standard", 1200, 1200), ("standard", 1201, 600), ("fast", 1200, 300)],
)
def test_landmarks_are_used_above_twice_landmark_count(
    blobs, monkeypatch, tmp_path, quality, row_count, landmark_count
):
    monkeypatch.setattr(CpuKernels, "landmark_count", 600)
    index = typicality.build(blobs[0][:row_count], store=tmp_path, quality=quality, embedding="none")
    assert index.info["stages"]["neighbours"]["landmarks"] == landmark_count
