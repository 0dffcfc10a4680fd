"""How every sampler shards a batch between ranks, tested in a single process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import typicality
from samplers.factories import make_index
from training import toy

PARTNERS = np.arange(200) ^ 1
VALUES = np.random.default_rng(0).uniform(1, 9, toy.ROW_COUNT)
SAMPLERS = {
    "stratified": lambda: typicality.StratifiedSampler(toy.INDEX, 10),
    "neyman": lambda: typicality.StratifiedSampler(toy.INDEX, 10, strata="classes", allocation="neyman"),
    "typical": lambda: typicality.TypicalitySampler(toy.INDEX, 10, unbiased=True),
    "importance": lambda: typicality.ImportanceSampler(toy.INDEX, 10, scores=VALUES),
    "antithetic": lambda: typicality.AntitheticSampler(make_index(200), 10, partners=PARTNERS),
}


def collect_shards(make_sampler, world_size, epoch=1):
    """Return every rank's batch per step. Unequal step counts, which would hang DDP, raise here."""
    return list(
        zip(
            *(make_sampler().shard(rank, world_size).batches(epoch) for rank in range(world_size)),
            strict=True,
        )
    )


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_shards_combine_to_the_rows_and_loss_of_a_single_process(name, world_size):
    for batch, shards in zip(
        SAMPLERS[name]().batches(1), collect_shards(SAMPLERS[name], world_size), strict=True
    ):
        assert sorted(row for rows, weights in shards for row in rows[weights > 0]) == sorted(batch.indices)
        assert {weights.dtype for _, weights in shards} == {np.dtype(np.float32)}
        means = [np.mean(VALUES[rows] * weights) for rows, weights in shards]
        assert np.mean(means) == pytest.approx(np.mean(VALUES[batch.indices] * batch.weights))


@pytest.mark.parametrize("name", SAMPLERS)
def test_shard_does_not_depend_on_the_starting_step(name):
    sampler = SAMPLERS[name]().shard(1, 2)
    sampler.seek(1, 7)
    for actual, (_, expected) in zip(sampler.batches(), collect_shards(SAMPLERS[name], 2)[7:], strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("name", SAMPLERS)
def test_full_batches_drops_the_incomplete_batch(name):
    sampler = SAMPLERS[name]().full_batches()
    assert [len(batch.indices) for batch in sampler.batches(0)] == [10] * len(sampler)
    assert len(sampler) >= 20


@pytest.mark.parametrize("world_size", [2, 3])
def test_antithetic_pairs_stay_on_one_rank(world_size):
    for shards in collect_shards(SAMPLERS["antithetic"], world_size):
        assert all(sorted(PARTNERS[rows]) == sorted(rows) for rows, _ in shards)


def test_each_shard_is_stratified_and_shuffled():
    labels = np.arange(20_000) % 10
    index = make_index(20_000, labels=labels)
    steps = collect_shards(lambda: typicality.StratifiedSampler(index, 200), 4)
    for rank in range(4):
        classes = np.array([labels[shards[rank].indices] for shards in steps])
        assert np.std([np.bincount(shard, minlength=10) for shard in classes]) < 0.9  # 2.1 for a shuffle
        assert np.mean(classes[:, 1:] == classes[:, :-1]) == pytest.approx(4 / 49, abs=0.02)


@pytest.mark.parametrize("kind", ["adaptive", "budget"])
def test_ranks_without_torch_exchange_feedback_through_gather(kind):
    barrier = threading.Barrier(3, timeout=300)
    rank_arrays = [None] * 3

    def run_rank(rank, world_size):
        def gather(array):
            rank_arrays[rank] = array
            barrier.wait()
            stacked = np.stack(rank_arrays)
            barrier.wait()
            return stacked

        return toy.collect_reference_batches(toy.make_sampler(kind).shard(rank, world_size, gather=gather))

    with ThreadPoolExecutor(3) as threads:
        assert toy.merge_shards(*threads.map(run_rank, range(3), [3] * 3)) == toy.merge_shards(run_rank(0, 1))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda sampler: sampler.shard(2, 2), "rank"),
        (lambda sampler: sampler.shard(0), "world_size"),
        (lambda sampler: sampler.shard(0, 2, group=object()), "either a group"),
        (lambda sampler: toy.collect_reference_batches(sampler.shard(0, 11)), "too few for 11"),
        (lambda sampler: toy.collect_reference_batches(sampler.shard(0, 2)), "cannot exchange their losses"),
        (lambda sampler: sampler.shard(0, 2).update(range(10), range(10)), "5 rows, not 10"),
        (lambda sampler: sampler.seek(0, 22), "step"),
    ],
)
def test_invalid_sharding_raises(action, message):
    with pytest.raises(typicality.InputError, match=message):
        action(toy.make_sampler("adaptive"))
