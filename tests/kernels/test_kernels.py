"""One suite for every backend, against float64 references."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde

import references
from typicality.index.partition import select_top_fraction
from typicality_service.kernels.base import InvertedLists, OptimizerState, Scaling, StepSettings
from typicality_service.stages import density, order, row_neighbours, tsne


def generate_points():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(400, 12))
    centers = 3 * rng.normal(size=(5, 12))
    return (noise + centers[rng.integers(5, size=400)]).astype(np.float32)


POINTS = generate_points()
INDICES, SQUARED_DISTANCES = references.find_nearest_neighbours(POINTS, 30)
CONDITIONAL = references.compute_conditional_affinities(SQUARED_DISTANCES, 10)


def compute_affinities(kernels, min_weight=0.0):
    indices = kernels.to_device(INDICES.astype(np.int32))
    weights = kernels.to_device(CONDITIONAL.astype(np.float32))
    return kernels.symmetrize_affinities(indices, weights, min_weight)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("perplexity", [2, 10, 25])
def test_conditional_affinities_match_reference(kernels, perplexity, scale):
    squared_distances = (SQUARED_DISTANCES[:100] * scale).astype(np.float32)
    actual = kernels.to_host(kernels.calibrate_affinities(kernels.to_device(squared_distances), perplexity))
    expected = references.compute_conditional_affinities(squared_distances, perplexity)
    np.testing.assert_allclose(actual, expected, atol=5e-4)


def test_equal_distances_get_equal_affinities(kernels):
    squared_distances = np.array([[0.0] * 9, [3.0] * 9, [1.0] * 6 + [1e18] * 3], np.float32)
    actual = kernels.to_host(kernels.calibrate_affinities(kernels.to_device(squared_distances), 3))
    np.testing.assert_allclose(actual, [[1 / 9] * 9, [1 / 9] * 9, [1 / 6] * 6 + [0] * 3], atol=1e-6)


@pytest.mark.parametrize("min_weight", [0, 0.02])
def test_joint_affinities_match_reference(kernels, min_weight):
    offsets, columns, weights = map(kernels.to_host, compute_affinities(kernels, min_weight))
    pruned = np.where(min_weight <= CONDITIONAL, CONDITIONAL, 0)
    expected = references.compute_joint_affinities(INDICES, pruned / pruned.sum(axis=1, keepdims=True))
    actual = csr_array((weights, columns, offsets)).toarray()
    np.testing.assert_allclose(actual, expected * len(POINTS), atol=1e-6)


@pytest.mark.parametrize(("scale", "exaggeration"), [(0.1, 12), (1, 1), (4, 1)])
def test_tsne_step_follows_exact_gradient(kernels, scale, exaggeration):
    positions = POINTS[:, :2] * np.float32(scale)
    state = OptimizerState(
        positions=kernels.to_device(positions.copy()),
        velocity=kernels.to_device(np.zeros_like(positions)),
        gains=kernels.to_device(np.ones_like(positions)),
    )
    mesh = tsne.fit_mesh(positions.min(axis=0), positions.max(axis=0), 0.25)
    repulsion = tsne.Repulsion(kernels)(state.positions, mesh)
    settings = StepSettings(exaggeration, learning_rate=1, momentum=0.5, max_displacement=100)
    kernels.run_tsne_step(state, compute_affinities(kernels), mesh, lambda: repulsion, settings)

    new_positions, velocity, gains = map(kernels.to_host, state)
    joint = references.compute_joint_affinities(INDICES, CONDITIONAL)
    expected = references.compute_tsne_gradient(joint, positions.astype(float), exaggeration)
    expected *= -len(positions) / 4 / exaggeration
    assert np.linalg.norm(velocity / gains - expected) < 0.01 * np.linalg.norm(expected)
    np.testing.assert_allclose(new_positions, positions + velocity, atol=1e-5)


def test_normalizer_matches_reference(kernels):
    positions = POINTS[:, :2] * np.float32(2)
    expected = references.compute_cauchy_kernel(positions).sum()
    assert tsne.compute_normalizer(kernels, kernels.to_device(positions)) == pytest.approx(expected, rel=0.01)


def test_kde_matches_scipy(kernels):
    positions = POINTS[:, :2] @ np.array([[30, 10], [0, 2]], np.float32)
    row_counts = np.arange(len(positions)) % 3 + 1
    rows = np.repeat(positions, row_counts, axis=0)
    factor = density.compute_scott_factor(len(rows))
    actual = kernels.to_host(
        density.compute_kde(kernels, kernels.to_device(positions), kernels.to_device(row_counts), factor)
    )
    expected = gaussian_kde(rows.T)(positions.T)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
    assert np.array_equal(select_top_fraction(actual, 0.5), select_top_fraction(expected, 0.5))


def test_exact_search_is_accurate_far_from_origin(kernels):
    points = POINTS + np.float32(3000)
    result = kernels.search_exact(kernels.to_device(points), kernels.to_device(points), 11)
    indices, squared_distances = map(kernels.to_host, result)
    expected_indices, expected_squared_distances = references.find_nearest_neighbours(points, 10)
    assert references.compute_overlap(indices[:, 1:], expected_indices) > 0.999
    np.testing.assert_allclose(squared_distances[:, 1:], expected_squared_distances, rtol=1e-5)


@pytest.mark.parametrize(
    ("list_sizes", "query_rows"),
    [([100, 0, 37, 200, 63], slice(None, None, 5)), ([1] * 70 + [330], slice(-3, None))],
)
@pytest.mark.parametrize("k", [2, 16])
def test_list_search_returns_sorted_distinct_neighbours(kernels, list_sizes, query_rows, k):
    lists = InvertedLists(
        points=kernels.to_device(POINTS),
        offsets=kernels.to_device(np.cumsum([0, *list_sizes])),
        centers=kernels.to_device(POINTS[: len(list_sizes)].copy()),
    )
    search = kernels.create_searcher(lists)
    queries = POINTS[query_rows] + np.float32(0.1)
    all_squared_distances = cdist(queries, POINTS, "sqeuclidean")
    for probe_count in (1, len(list_sizes)):
        indices, squared_distances = map(kernels.to_host, search(kernels.to_device(queries), k, probe_count))
        assert all(len(set(row)) == k for row in indices)
        expected = np.take_along_axis(all_squared_distances, indices.astype(int), axis=1)
        np.testing.assert_allclose(squared_distances, expected, rtol=1e-4)
        assert (np.diff(squared_distances, axis=1) >= 0).all()
    # The last search probed every list.
    assert references.compute_overlap(indices, np.argsort(all_squared_distances, axis=1)[:, :k]) > 0.98


def test_kmeans_recovers_separated_clusters(kernels):
    labels = np.arange(300) % 3
    points = (np.eye(3)[labels] * 50 + np.random.default_rng(0).normal(size=(300, 3))).astype(np.float32)
    centers = kernels.fit_kmeans(kernels.to_device(points), center_count=3, iteration_count=2)
    expected_centers = [points[labels == label].mean(axis=0) for label in range(3)]
    np.testing.assert_allclose(kernels.to_host(centers), expected_centers, atol=1e-3)
    assignments = kernels.assign_to_centers(kernels.to_device(points), centers)
    assert np.array_equal(kernels.to_host(assignments), labels)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("normalize", [False, True])
def test_scale_rows_matches_reference(kernels, dtype, normalize):
    raw_rows = np.abs(POINTS[:50]).astype(dtype)
    center, factor, shift = np.random.default_rng(0).normal(size=(3, 12))
    max_norm = 4.0
    expected = (raw_rows.astype(float) - center) * factor
    if normalize:
        expected = expected / np.linalg.norm(expected, axis=1, keepdims=True) - shift
    expected *= np.minimum(1, max_norm / np.linalg.norm(expected, axis=1, keepdims=True))
    scaling = Scaling(
        kernels.to_device(center), kernels.to_device(factor), normalize, kernels.to_device(shift)
    )
    actual = kernels.to_host(kernels.scale_rows(kernels.to_device(raw_rows), scaling, max_norm))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_only_equal_rows_have_equal_hashes(kernels):
    rows = np.array([[0.0, 1], [-0.0, 1], [1, 0], [0, -1], [0, 1 + 2**-23]], np.float32)
    hashes = kernels.to_host(kernels.hash_rows(kernels.to_device(rows)))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 4


def test_order_keeps_near_points_adjacent_despite_duplicates(kernels):
    distinct_points = np.random.default_rng(0).normal(size=(3000, 3)).astype(np.float32)
    points = np.concatenate([distinct_points, np.zeros((500, 3), np.float32)])
    row_to_point = kernels.to_device(np.arange(len(points)))
    kernels.block_size = 1000
    permutation = kernels.to_host(order.order_rows(kernels, kernels.to_device(points), row_to_point, seed=0))
    assert sorted(permutation) == list(range(len(points)))
    steps = np.diff(distinct_points[permutation[permutation < 3000]], axis=0)
    assert np.linalg.norm(steps, axis=1).mean() < 0.6  # a random order gives 2.3


@pytest.mark.parametrize(("values", "expected"), [([9, 9, 12], [0.5, 0.5, 2]), ([1, 1, 1], [0, 0, 0])])
def test_leverage_is_squared_distance_from_centroid_with_mean_one(kernels, values, expected):
    actual = order.compute_leverage(kernels, kernels.to_device(np.float32(values)[:, None]))
    np.testing.assert_allclose(kernels.to_host(actual), expected)


@pytest.mark.parametrize("node_count", [1, 3, 40, 90])
def test_row_neighbours_are_distinct_rows_at_true_distances(kernels, node_count):
    kernels.block_size = 32
    row_to_node = np.random.default_rng(0).permutation(90) % node_count
    node_squared_distances = cdist(POINTS[:node_count], POINTS[:node_count], "sqeuclidean").astype(np.float32)
    result = row_neighbours.find_row_neighbours(
        kernels,
        kernels.to_device(row_to_node),
        indices=kernels.to_device(np.argsort(node_squared_distances)[:, 1:16].astype(np.int32)),
        squared_distances=kernels.to_device(np.sort(node_squared_distances)[:, 1:16]),
        distance_scale=2.0,
    )
    indices, distances = map(kernels.to_host, result)
    assert all(len({row, *neighbours}) == 16 for row, neighbours in enumerate(indices))
    expected = np.sqrt(node_squared_distances[row_to_node[:, None], row_to_node[indices]]) / 2
    np.testing.assert_allclose(distances, expected, rtol=1e-3)
