"""`opposite_pairs`, `AntitheticSampler` and its base class `UniformSampler`."""

import numpy as np
import pytest
from scipy import optimize, stats

from samplers.factories import collect_batches, make_index
from typicality import InputError
from typicality.samplers import AntitheticSampler, UniformSampler
from typicality.theory import simple_error
from typicality.variance.pairing import opposite_pairs


def make_mirrored_sampler(index, batch_size):
    return AntitheticSampler(index, batch_size, partners=np.arange(len(index))[::-1])


def compute_correlation(vectors, partners):
    centered = vectors - vectors.mean(axis=0)
    return np.sum(centered * centered[partners]) / np.sum(centered**2)


@pytest.mark.parametrize("make_sampler", [make_mirrored_sampler, UniformSampler])
@pytest.mark.parametrize("row_count", [6, 7])
def test_each_row_occurs_once_and_is_uniform_over_positions(make_sampler, row_count):
    sampler = make_sampler(make_index(row_count), 4)
    streams = np.array([np.concatenate(list(sampler)) for _ in range(1500)])
    assert (np.sort(streams) == np.arange(row_count)).all()
    assert (
        min(stats.chisquare(np.bincount(column, minlength=row_count)).pvalue for column in streams.T) > 1e-3
    )


def test_independent_batches_are_simple_random_samples():
    indices, _ = collect_batches(UniformSampler(make_index(6), 2, independent=True), range(1000))
    _, counts = np.unique(np.sort(indices), axis=0, return_counts=True)
    assert len(counts) == 15
    assert stats.chisquare(counts).pvalue > 1e-3
    assert np.mean(indices[0::3, 0] == indices[1::3, 0]) == pytest.approx(1 / 6, abs=0.04)


def test_pairs_stay_on_one_rank():
    for rank in range(2):
        for batch in make_mirrored_sampler(make_index(60), 10).shard(rank, 2).batches(0):
            assert set(batch.indices) == set(59 - batch.indices)


def test_opposite_pairs_finds_mirrored_vectors():
    rng = np.random.default_rng(0)
    half = rng.normal(size=(150, 8))
    vectors = 5 + np.concatenate([half, -half]) + 0.01 * rng.normal(size=(300, 8))
    np.testing.assert_array_equal(opposite_pairs(vectors), (np.arange(300) + 150) % 300)


def test_pairing_scales_variance_by_one_plus_correlation():
    vectors = np.random.default_rng(0).exponential(size=(400, 3))
    partners = opposite_pairs(vectors)
    centered = vectors - vectors.mean(axis=0)
    _, assigned = optimize.linear_sum_assignment(centered @ centered.T)  # a lower bound for any pairing
    assert compute_correlation(vectors, partners) < 0.95 * compute_correlation(vectors, assigned)
    indices, _ = collect_batches(AntitheticSampler(make_index(400), 10, partners=partners), range(100))
    error = np.mean(np.sum((vectors[indices].mean(axis=1) - vectors.mean(axis=0)) ** 2, axis=1))
    assert error / simple_error(vectors, 10) == pytest.approx(
        1 + compute_correlation(vectors, partners), rel=0.08
    )


@pytest.mark.parametrize("vectors", [np.ones((5, 2)), np.eye(2), np.eye(3), np.eye(2)[np.arange(41) // 30]])
def test_tiny_and_duplicate_data_get_a_valid_pairing(vectors):
    AntitheticSampler(make_index(len(vectors)), 2, partners=opposite_pairs(vectors))


@pytest.mark.parametrize(
    ("partners", "message"),
    [([1, 0], "each of 4"), ([1, 2, 3, 0], "mutual"), ([1, 0, 3, 9], "mutual"), ([1, 0, 2, 3], "their own")],
)
def test_invalid_partners_raise(partners, message):
    with pytest.raises(InputError, match=message):
        AntitheticSampler(make_index(4), 2, partners=partners)
