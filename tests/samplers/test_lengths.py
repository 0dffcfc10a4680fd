"""Batches grouped by length, with and without a token budget."""

import json
import tracemalloc
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from scipy import stats

from samplers.factories import make_index
from typicality import AdaptiveSampler, InputError, StratifiedSampler

SAMPLERS = {
    "stratified": StratifiedSampler,
    "neyman": partial(StratifiedSampler, strata="classes", allocation="neyman", spread=[1, 2, 6]),
    "adaptive": partial(AdaptiveSampler, epochs=3, delay=2),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)
with_and_without_budget = pytest.mark.parametrize("max_tokens", [None, 100])


def draw_lengths(row_count, seed=0):
    """Return skewed lengths from 4 to 100, like those of short texts."""
    return np.random.default_rng(seed).lognormal(2.6, 0.5, row_count).clip(4, 100).astype(int)


def make_labelled_index(row_count, class_count=3):
    return make_index(row_count, labels=np.arange(row_count) % class_count)


INDEX = make_labelled_index(203)
LENGTHS = draw_lengths(203)


def make_sampler(name, max_tokens=None, seed=0):
    return SAMPLERS[name](INDEX, 10, seed, lengths=LENGTHS, max_tokens=max_tokens)


def iter_batches(sampler, epochs=1):
    """Yield the batches up to the end of `epochs`, after reporting losses that depend on the row."""
    for epoch in range(sampler.epoch, epochs):
        for batch in sampler.batches(epoch):
            if isinstance(sampler, AdaptiveSampler):
                sampler.update(batch.indices, (batch.indices % 7) ** 4)
            yield batch


def to_lists(batches):
    return [(indices.tolist(), weights.tolist()) for indices, weights in batches]


def draw_random_case(seed):
    """Return an index, lengths, a batch size and a budget, including degenerate ones."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(17, 300))
    lengths = [
        draw_lengths(row_count, seed),
        np.full(row_count, 7),
        rng.integers(0, 3, row_count),
        rng.choice([2, 500], row_count, p=[0.95, 0.05]),
        rng.integers(1, 10**6, row_count),
    ][seed % 5]
    max_tokens = [None, int(lengths.max()), int(lengths.max() * rng.uniform(1, 20))][seed % 3]
    return make_labelled_index(row_count), lengths, int(rng.choice([1, 2, 7, 32, 400])), max_tokens


@each_sampler
@pytest.mark.parametrize("seed", range(30))
def test_batches_respect_len_batch_size_and_budget(name, seed):
    index, lengths, batch_size, max_tokens = draw_random_case(seed)
    sampler = SAMPLERS[name](index, batch_size, seed, lengths=lengths, max_tokens=max_tokens)
    for epoch in range(2):
        batches = list(iter_batches(sampler, epoch + 1))
        assert len(batches) == len(sampler)
        for indices, weights in batches:
            assert (indices.dtype, weights.dtype, weights.shape) == (np.int64, np.float32, indices.shape)
            assert 1 <= len(indices) <= batch_size
            assert max_tokens is None or len(indices) * lengths[indices].max() <= max_tokens
        if max_tokens is None:
            assert len(batches) == -(-len(index) // batch_size)
            assert all(len(indices) == batch_size for indices, _ in batches[:-1])


@pytest.mark.parametrize("seed", range(30))
def test_stratified_epoch_has_each_row_once_with_equal_weight(seed):
    index, lengths, batch_size, max_tokens = draw_random_case(seed)
    sampler = StratifiedSampler(index, batch_size, seed, lengths=lengths, max_tokens=max_tokens)
    batches = list(sampler.batches(0))
    assert sorted(chain.from_iterable(indices for indices, _ in batches)) == list(range(len(index)))
    for indices, weights in batches:
        expected = 1 if max_tokens is None else len(indices) * len(batches) / len(index)
        np.testing.assert_allclose(weights, expected, rtol=1e-6)


def compute_min_p_value(batches, lengths):
    """Test that each row, and each quartile of `lengths`, has weight 1 in the batches' mean losses."""
    row_count = len(lengths)
    quartiles = np.argsort(np.argsort(lengths)) * 4 // row_count
    row_sets = np.column_stack([np.eye(row_count), np.eye(4)[quartiles]])
    samples = np.array([np.bincount(rows, weights, row_count) / len(rows) for rows, weights in batches])
    return stats.ttest_1samp((samples * row_count - 1) @ row_sets, 0).pvalue.min() * row_sets.shape[1]


@each_sampler
@pytest.mark.parametrize("max_tokens", [None, 70])
def test_first_and_last_step_of_an_epoch_are_unbiased(name, max_tokens):
    index, lengths = make_labelled_index(29), draw_lengths(29)
    options = {"unbiased": True} if name == "adaptive" else {}  # the default has a bias of order 1 / 29
    epochs = []
    for seed in range(600):
        sampler = SAMPLERS[name](index, 8, seed, lengths=lengths, max_tokens=max_tokens, **options)
        epochs.append(list(iter_batches(sampler)))
    for step in (0, -1):
        assert compute_min_p_value([batches[step] for batches in epochs], lengths) > 1e-4
    if sampler.needs_weights:
        unweighted = [(batches[-1].indices, None) for batches in epochs]
        assert compute_min_p_value(unweighted, lengths) < 1e-6


@with_and_without_budget
def test_adaptive_draw_counts_match_rates(max_tokens):
    counts, rates = np.zeros(7), np.zeros(7)  # by row index modulo 7, which determines the loss
    for seed in range(20):
        sampler = make_sampler("adaptive", max_tokens, seed)
        for indices, _ in islice(iter_batches(sampler, 3), len(sampler), None):
            counts += np.bincount(indices % 7, minlength=7)
            rates += np.bincount(np.arange(203) % 7, sampler.rates)
    assert counts[6] > 1.5 * counts[0]
    np.testing.assert_allclose(counts / counts.sum(), rates / rates.sum(), atol=0.015)


@pytest.fixture(scope="module")
def large_index():
    return make_labelled_index(10_000, class_count=8)


@pytest.mark.parametrize("name", ["stratified", "adaptive"])
@pytest.mark.parametrize(("batch_size", "max_tokens"), [(32, None), (128, 512)])
def test_batches_have_little_padding_and_cover_classes_and_lengths(large_index, name, batch_size, max_tokens):
    lengths = draw_lengths(10_000)
    sampler = SAMPLERS[name](large_index, batch_size, lengths=lengths, max_tokens=max_tokens)
    batches = []
    for indices, _ in sampler.batches(0):
        batches.append(indices)
        if name == "adaptive":
            sampler.update(indices, np.ones(len(indices)))
    padded_tokens = np.array([len(rows) * lengths[rows].max() for rows in batches])
    assert padded_tokens.sum() < 1.07 * sum(lengths[rows].sum() for rows in batches)
    assert max_tokens is None or padded_tokens.mean() > 0.95 * max_tokens

    class_deviations = [np.bincount(rows % 8, minlength=8) - len(rows) / 8 for rows in batches]
    assert np.std(class_deviations) < 1.35  # 1.87 for a shuffle
    ranks = stats.rankdata([lengths[rows].mean() for rows in batches])
    window_means = np.convolve(ranks, np.ones(8) / 8, "valid")
    assert window_means.std() < 0.6 * ranks.std() / np.sqrt(8)  # the factor is 1 for a random order


@pytest.mark.parametrize("lengths", [LENGTHS, np.full(203, 5)])
def test_rows_have_different_batch_partners_each_epoch(lengths):
    sampler = StratifiedSampler(INDEX, 7, lengths=lengths // 10)
    first, second = ({frozenset(rows) for rows in sampler} for _ in range(2))
    assert len(first & second) < 0.2 * len(first)


def test_full_batches_drops_different_rows_each_epoch():
    sampler = make_sampler("stratified").full_batches()
    epochs = [np.array(list(sampler)) for _ in range(3)]
    assert {batches.shape for batches in epochs} == {(len(sampler), 10)} == {(20, 10)}
    assert len(np.unique(epochs)) == 203


@each_sampler
@with_and_without_budget
def test_state_resumes_exactly_at_every_step(name, max_tokens):
    expected = to_lists(iter_batches(make_sampler(name, max_tokens), 2))
    original = make_sampler(name, max_tokens)
    for step, _ in enumerate(iter_batches(original, 2), 1):
        restored = make_sampler(name, max_tokens, seed=None)
        restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
        assert to_lists(islice(iter_batches(restored, 2), 12)) == expected[step : step + 12]


@each_sampler
def test_state_with_other_lengths_or_budget_raises(name):
    samplers = [
        SAMPLERS[name](INDEX, 10),
        SAMPLERS[name](INDEX, 10, lengths=LENGTHS[::-1]),
        make_sampler(name),
        make_sampler(name, 10_000),
        make_sampler(name, 10_001),
    ]
    for sampler in samplers:
        for other in samplers:
            if other is not sampler:
                with pytest.raises(InputError, match=r"another (lengths|max_tokens)"):
                    sampler.load_state_dict(other.state_dict())


@pytest.mark.parametrize("name", ["stratified", "neyman"])
@with_and_without_budget
@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_split_each_batch_evenly(name, max_tokens, world_size):
    rank_batches = [make_sampler(name, max_tokens).shard(r, world_size).batches(0) for r in range(world_size)]
    for batch, *shards in zip(make_sampler(name, max_tokens).batches(0), *rank_batches, strict=True):
        assert sorted(row for rows, weights in shards for row in rows[weights > 0]) == sorted(batch.indices)
        sizes = [len(rows) for rows, _ in shards]
        assert max(1, max(sizes) - 1) <= min(sizes)
        means = [np.mean(LENGTHS[rows] * weights) for rows, weights in shards]
        assert np.mean(means) == pytest.approx(np.mean(LENGTHS[batch.indices] * batch.weights))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, torch.from_numpy, np.uint8])
def test_container_and_dtype_of_lengths_do_not_matter(convert):
    sampler = StratifiedSampler(INDEX, 10, lengths=convert(LENGTHS))
    assert sampler.state_dict() == make_sampler("stratified").state_dict()
    assert list(sampler) == list(make_sampler("stratified"))


@each_sampler
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": LENGTHS[:-1]}, r"each of 203 rows, not shape \(202,\)"),
        ({"lengths": LENGTHS[:, None]}, r"not shape \(203, 1\)"),
        ({"lengths": 12}, "not int"),
        ({"lengths": "length"}, "not str"),
        ({"lengths": iter(LENGTHS)}, "one token count for each"),
        ({"lengths": [[1] * length for length in LENGTHS]}, "lengths is ragged"),
        ({"lengths": LENGTHS / 1}, "integers, not float64"),
        ({"lengths": LENGTHS > 9}, "integers, not bool"),
        ({"lengths": np.arange(203) - 1}, "lengths is outside .* in row 0"),
        ({"lengths": LENGTHS << 32}, "lengths is outside"),
        ({"lengths": np.arange(203), "max_tokens": 201}, "max_tokens=201 in row 202: .* at least 202"),
        ({"lengths": LENGTHS, "max_tokens": 4096.0}, "max_tokens must be an integer"),
        ({"max_tokens": 100}, "max_tokens needs lengths"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(InputError, match=message):
        SAMPLERS[name](INDEX, 10, **options)


def test_plain_iteration_with_a_budget_raises():
    with pytest.raises(InputError, match="would drop the weights"):
        iter(make_sampler("stratified", 100))


@each_sampler
@pytest.mark.parametrize(("batch_size", "max_tokens"), [(64, None), (10**6, 1024)])
def test_peak_memory_is_below_100_bytes_per_row(name, batch_size, max_tokens):
    row_count = 100_000
    index, lengths = make_labelled_index(row_count), draw_lengths(row_count)
    assert index.digest  # cached, so that it is not traced
    tracemalloc.start()
    try:
        sampler = SAMPLERS[name](index, batch_size, lengths=lengths, max_tokens=max_tokens)
        assert sum(1 for _ in iter_batches(sampler, 2)) == 2 * len(sampler)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * row_count
