"""`StratifiedSampler` and systematic sampling."""

import numpy as np
import pytest

from samplers.factories import collect_batches, make_index
from typicality import InputError, StratifiedSampler
from typicality.samplers import sequences


def count_per_batch(batches, is_member):
    """Return the number of rows in each full batch for which `is_member` is set."""
    return np.array([is_member[batch].sum() for batch in batches if len(batch) == len(batches[0])])


@pytest.mark.parametrize("row_count", [1, 2, 7, 8, 9, 64, 203, 1000])
@pytest.mark.parametrize("strata", ["clusters", "classes", "density"])
def test_epoch_has_each_row_once_with_unit_weights(row_count, strata):
    sampler = StratifiedSampler(make_index(row_count, labels=np.arange(row_count) % 3), 10, strata=strata)
    assert sorted(row for batch in sampler for row in batch) == list(range(row_count))
    assert all((batch.weights == 1).all() for batch in sampler.batches())


@pytest.mark.parametrize("row_count", [300, 780, 1000, 3350, 4470, 40_000])
@pytest.mark.parametrize(("batch_size", "world_size"), [(50, 1), (5, 1), (200, 4)])
def test_every_batch_shard_and_run_of_batches_has_proportional_class_counts(
    row_count, batch_size, world_size
):
    labels = np.arange(row_count) % 10
    sampler = StratifiedSampler(make_index(row_count, labels=labels), batch_size).shard(0, world_size)
    batches = list(sampler)
    run_length = 50 // len(batches[0])  # each run has 50 rows
    counts = [count_per_batch(batches, labels == label) for label in range(10)]
    assert np.std([np.convolve(row, np.ones(run_length), "valid") for row in counts]) < 0.9  # shuffled: 2.1


@pytest.mark.parametrize("task", ["features", "target"])
def test_batch_means_vary_less_than_with_shuffling(task):
    values = np.random.default_rng(0).normal(size=3000)
    index = make_index(3000, line=values) if task == "features" else make_index(3000, labels=values)
    indices, _ = collect_batches(StratifiedSampler(index, 50), [0, 1])
    assert values[indices].mean(axis=1).std() < 0.4 / np.sqrt(50)


def test_custom_strata_are_distributed_evenly():
    groups = np.random.default_rng(0).choice(["north", "south", "east"], 2000, p=[0.6, 0.3, 0.1])
    batches = list(StratifiedSampler(make_index(2000), 40, strata=groups))
    assert count_per_batch(batches, groups == "south").std() < 1  # shuffled: 2.9


def test_neyman_computes_deviations_from_rows_and_draws_from_every_stratum():
    groups = np.arange(900) % 3
    values = np.tile([[1.0, 1], [-1, -1]], (450, 1)) * np.array([0, 1, 3])[groups, None] + groups[:, None]
    indices, weights = collect_batches(
        StratifiedSampler(make_index(900), 30, strata=groups, allocation="neyman", spread=values), [0]
    )
    counts = np.bincount(groups[indices.ravel()])
    assert counts[2] / counts[1] == pytest.approx(3, rel=0.02)
    assert counts[0] > 0
    assert weights.max() < 11


def test_state_with_other_strata_raises():
    index = make_index()
    with pytest.raises(InputError, match="another strata"):
        StratifiedSampler(index, 10).load_state_dict(
            StratifiedSampler(index, 10, strata="density").state_dict()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": "classes"}, "class labels"),
        ({"strata": "kmeans"}, "strata must be"),
        ({"strata": [0, 1]}, "2 labels for 200 rows"),
        ({"allocation": "equal"}, "allocation"),
        ({"spread": [1, 2]}, "only with"),
        ({"allocation": "neyman", "strata": "density", "spread": [1, 2, 3]}, "each of 2 strata"),
        ({"allocation": "neyman", "strata": "density", "spread": [1, -2]}, "negative"),
        ({"allocation": "neyman", "strata": "density", "spread": [1, np.nan]}, "finite"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        StratifiedSampler(make_index(), 10, **options)


@pytest.mark.parametrize("offset", [0, 0.37, 1 - 1e-12])
def test_systematic_counts_are_rounded_expectations_across_chunks(monkeypatch, offset):
    monkeypatch.setattr(sequences, "CHUNK_ROWS", 7)
    rng = np.random.default_rng(0)
    rates = rng.exponential(size=100).astype(np.float32) ** 2
    order = rng.permutation(100)
    drawn = sequences.sample_systematic(order, rates, 60, offset)
    assert (np.diff(np.argsort(order)[drawn]) >= 0).all()
    assert np.abs(np.bincount(drawn, minlength=100) - 60 * rates / rates.sum()).max() < 1 + 1e-6
