"""`TypicalitySampler`: the composition and the distribution of its batches."""

import numpy as np
import pytest
from scipy import stats

from samplers.factories import collect_batches, make_index
from typicality import InputError
from typicality.samplers import TypicalitySampler


@pytest.mark.parametrize(
    ("batch_size", "share", "high_count"), [(50, 0.8, 40), (32, 0.8, 26), (3, 0.8, 2), (20, 0.6, 12)]
)
def test_each_batch_has_the_expected_count_of_distinct_high_rows(batch_size, share, high_count):
    index = make_index()
    indices, weights = collect_batches(TypicalitySampler(index, batch_size, share=share), range(3))
    assert indices.shape == (3 * -(-200 // batch_size), batch_size)
    assert (np.isin(indices, index.high).sum(axis=1) == high_count).all()
    assert all(len(set(batch)) == batch_size for batch in indices)
    assert (weights == 1).all()


def test_gamma_overrides_the_high_set():
    index = make_index()
    indices, _ = collect_batches(TypicalitySampler(index, 10, gamma=0.1), [0])
    assert (np.isin(indices, np.argsort(-index.density)[:20]).sum(axis=1) == 8).all()


def test_subsets_of_a_stratum_are_uniform_and_batches_are_independent():
    index = make_index(14)
    indices, _ = collect_batches(TypicalitySampler(index, 5), range(2000))
    subsets = np.where(np.isin(indices, index.high), 1 << indices, 0).sum(axis=1)
    counts = np.unique(subsets, return_counts=True)[1]
    assert len(counts) == 35  # 4 of 7
    assert stats.chisquare(counts).pvalue > 1e-3
    assert stats.binomtest(int((subsets[1:] == subsets[:-1]).sum()), len(subsets) - 1, 1 / 35).pvalue > 1e-3


@pytest.mark.parametrize("rank", range(4))
def test_shards_keep_the_high_fraction(rank):
    index = make_index()
    indices, _ = collect_batches(TypicalitySampler(index, 40).shard(rank, 4), range(5))
    assert (np.isin(indices, index.high).sum(axis=1) == 8).all()


def test_fade_ends_at_the_high_fraction_of_the_data():
    index = make_index(gamma=0.33)
    indices, _ = collect_batches(TypicalitySampler(index, 10, fade=100), range(100))
    counts = np.isin(indices, index.high).sum(axis=1)
    assert counts[0] == 8
    assert counts[40:61].mean() == pytest.approx((8 + 3.3) / 2, abs=0.3)
    assert counts[100:].mean() == pytest.approx(3.3, abs=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 130}, "H has 100 rows"),
        ({"batch_size": 50, "gamma": 0.97}, "L has 6"),
        ({"batch_size": 50, "gamma": 0.9}, r"condition \(9\)"),
        ({"batch_size": 50, "share": 0.3}, r"condition \(9\)"),
        ({"batch_size": 2}, "one of each"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 50, "share": 1}, "share"),
        ({"batch_size": 50, "fade": 0}, "fade"),
        ({"batch_size": 50, "unbiased": "no"}, "unbiased"),
        ({"batch_size": 50, "seed": -1}, "seed"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        TypicalitySampler(make_index(), **options)
