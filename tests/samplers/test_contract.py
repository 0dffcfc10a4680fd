"""The iteration and resume contract of every sampler without feedback."""

import copy
import json
import pickle
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from samplers.factories import make_index
from typicality import InputError
from typicality.samplers import StratifiedSampler, TypicalitySampler, UniformSampler, base

INDEX = make_index(203)


@pytest.fixture(params=[StratifiedSampler, TypicalitySampler, UniformSampler])
def make_sampler(request, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_ROWS", 40)  # several blocks per epoch
    return lambda index=INDEX, batch_size=10, seed=0: request.param(index, batch_size, seed)


def get_epoch_indices(sampler, epoch):
    return [batch.indices.tolist() for batch in sampler.batches(epoch)]


def test_data_loader_gets_new_index_lists_each_epoch(make_sampler):
    loader = DataLoader(range(203), batch_sampler=make_sampler(), collate_fn=list)
    for epoch in range(3):
        batches = list(loader)
        assert batches == get_epoch_indices(make_sampler(), epoch)
        assert len(batches) == len(loader) == 21
        assert {type(row) for batch in batches for row in batch} == {int}


def test_batches_differ_between_seeds_and_epochs(make_sampler):
    batches = [
        tuple(b)
        for seed in range(3)
        for epoch in range(3)
        for b in get_epoch_indices(make_sampler(seed=seed), epoch)
    ]
    assert len(set(batches)) == len(batches)


def test_unused_iterator_keeps_position_and_abandoned_epoch_is_skipped(make_sampler):
    sampler = make_sampler()
    iter(sampler)
    assert next(iter(sampler)) == get_epoch_indices(make_sampler(), 0)[0]
    assert list(sampler) == get_epoch_indices(make_sampler(), 1)


def test_set_epoch_repeats_an_epoch(make_sampler):
    sampler = make_sampler()
    for _ in range(2):
        sampler.set_epoch(5)
        assert list(sampler) == get_epoch_indices(make_sampler(), 5)


@pytest.mark.parametrize("completed_steps", [0, 1, 4, 7, 20])
@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_state_resumes_at_the_next_batch_once(make_sampler, completed_steps, calls_set_epoch):
    original, restored = make_sampler(), make_sampler()
    original.set_epoch(2)
    list(islice(original, completed_steps))
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    if calls_set_epoch:
        restored.set_epoch(2)
    assert list(restored) == get_epoch_indices(make_sampler(), 2)[completed_steps:]
    assert list(restored) == get_epoch_indices(make_sampler(), 3)


@pytest.mark.parametrize("step", [0, 3, 4, 20, 21])
def test_seek_starts_at_any_batch(make_sampler, step):
    sampler = make_sampler()
    next(iter(sampler))
    sampler.seek(7, step)
    assert list(sampler) == get_epoch_indices(make_sampler(), 7)[step:]
    assert (sampler.epoch, list(sampler)) == (8, get_epoch_indices(make_sampler(), 8))


def test_rewinding_from_a_restored_position_warns(make_sampler):
    sampler = make_sampler()
    sampler.seek(2, 5)
    with pytest.warns(UserWarning, match="will be replayed"):
        sampler.set_epoch(0)


def test_state_after_the_last_batch_starts_the_next_epoch(make_sampler):
    original, restored = make_sampler(), make_sampler()
    list(original)
    restored.load_state_dict(original.state_dict())
    assert list(restored) == get_epoch_indices(make_sampler(), 1)


def test_sampler_is_picklable(make_sampler):
    assert list(pickle.loads(pickle.dumps(make_sampler()))) == list(make_sampler())


def test_shallow_copy_has_an_independent_position(make_sampler):
    sampler = make_sampler()
    sampler.seek(2, 5)
    assert list(copy.copy(sampler)) == get_epoch_indices(make_sampler(), 2)[5:]
    assert list(sampler) == get_epoch_indices(make_sampler(), 2)[5:]


def test_mismatched_state_raises(make_sampler):
    others = {
        "index": make_sampler(make_index(203, seed=1)),
        "batch_size": make_sampler(batch_size=20),
        "seed": make_sampler(seed=1),
    }
    for name, other in others.items():
        with pytest.raises(InputError, match=f"another {name}"):
            make_sampler().load_state_dict(other.state_dict())
    with pytest.raises(InputError, match="not a sampler's state"):
        make_sampler().load_state_dict({})
    with pytest.raises(InputError, match="step"):
        make_sampler().load_state_dict(make_sampler().state_dict() | {"step": 22})


def test_state_from_a_later_version_raises(make_sampler):
    with pytest.raises(InputError, match="version 99"):
        make_sampler().load_state_dict(make_sampler().state_dict() | {"version": 99})


def test_default_seed_applies_only_without_an_explicit_seed(make_sampler):
    for seed, expected_seed in ((None, 7), (0, 0)):
        sampler = make_sampler(seed=seed)
        assert list(sampler) == get_epoch_indices(make_sampler(seed=0), 0)
        sampler.reset(default_seed=7)
        assert list(sampler) == get_epoch_indices(make_sampler(seed=expected_seed), 0)


def test_sampler_without_a_seed_adopts_the_seed_of_a_state(make_sampler):
    sampler = make_sampler(seed=None)
    sampler.load_state_dict(make_sampler(seed=7).state_dict())
    assert list(sampler) == get_epoch_indices(make_sampler(seed=7), 0)


def test_non_index_argument_raises(make_sampler):
    with pytest.raises(InputError, match="not range"):
        make_sampler(range(203))


def test_weighted_sampler_raises_on_plain_iteration():
    with pytest.raises(InputError, match=r"batch\.weights"):
        iter(TypicalitySampler(INDEX, 10, unbiased=True))
