"""The order of the rows within a batch, which Mixup and CutMix pair by position."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.v2 import MixUp

import typicality
from samplers.factories import make_index
from typicality import StratifiedSampler
from typicality.samplers import base

ROW_COUNT, CLASS_COUNT, BATCH_SIZE = 4003, 5, 50
LABELS = np.arange(ROW_COUNT) % CLASS_COUNT
INDEX = make_index(ROW_COUNT, labels=LABELS)
LENGTHS = np.random.default_rng(0).choice([10, 20], ROW_COUNT)
SCORES = np.random.default_rng(1).uniform(1, 5, ROW_COUNT)
SAMPLERS = {
    "stratified": StratifiedSampler,
    "neyman": partial(StratifiedSampler, allocation="neyman"),
    "lengths": partial(StratifiedSampler, lengths=LENGTHS),
    "token budget": partial(StratifiedSampler, lengths=LENGTHS, max_tokens=700),
    "mixture": partial(StratifiedSampler, sources=LABELS, fractions=dict.fromkeys(range(CLASS_COUNT), 1)),
    "importance": partial(typicality.ImportanceSampler, scores=SCORES),
    "adaptive": partial(typicality.AdaptiveSampler, delay=1000),
    "typicality": partial(typicality.TypicalitySampler, share=0.52, unbiased=True),
}


@pytest.fixture(params=SAMPLERS)
def make_sampler(request):
    return partial(SAMPLERS[request.param], INDEX, BATCH_SIZE)


def check_pairs_are_uniform(first, second, group_count):
    counts = np.bincount(first * group_count + second, minlength=group_count**2)
    np.testing.assert_allclose(counts / counts.mean(), 1, atol=0.35)


@pytest.mark.parametrize("select_partners", [partial(np.roll, shift=1), np.flip], ids=["torchvision", "timm"])
def test_every_pair_of_classes_is_mixed_equally_often(make_sampler, select_partners):
    batches = [batch.indices for batch in make_sampler().batches(0)]
    rows, partners = np.concatenate(batches), np.concatenate([*map(select_partners, batches)])
    check_pairs_are_uniform(LABELS[rows], LABELS[partners], CLASS_COUNT)
    check_pairs_are_uniform(np.isin(rows, INDEX.high), np.isin(partners, INDEX.high), 2)


def test_mixup_in_a_plain_data_loader_mixes_every_pair_of_classes():
    labels = torch.from_numpy(LABELS)
    dataset = TensorDataset(labels.float().view(-1, 1, 1, 1), labels)
    torch.manual_seed(0)
    mix = MixUp(alpha=1e6, num_classes=CLASS_COUNT)  # both coefficients are near 0.5
    loader = DataLoader(dataset, batch_sampler=StratifiedSampler(INDEX, BATCH_SIZE))
    soft_labels = torch.cat([mix(*batch)[1] for batch in loader])
    # The second moments of the soft labels, if the partner's class is independent of the row's.
    expected = torch.full((CLASS_COUNT, CLASS_COUNT), 0.02) + 0.1 * torch.eye(CLASS_COUNT)
    torch.testing.assert_close(soft_labels.T @ soft_labels / ROW_COUNT, expected, atol=0.004, rtol=0)


def test_rows_keep_their_batch_and_their_weight(make_sampler):
    shards = make_sampler().iter_shards(0)
    for batch, shard in zip(make_sampler().batches(0), shards, strict=True):
        assert sorted(zip(*batch, strict=True)) == sorted(zip(*shard.batch, strict=True))


def test_order_is_the_same_after_a_resume(make_sampler, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_ROWS", 500)  # several blocks per epoch
    original, restored = make_sampler(), make_sampler()
    batches = original.batches(0)
    for _ in range(33):
        next(batches)
    restored.load_state_dict(original.state_dict())
    assert [b.indices.tolist() for b in restored.batches()] == [b.indices.tolist() for b in batches]


def test_antithetic_partners_stay_adjacent():
    partners = np.arange(200)[::-1]
    for batch in typicality.AntitheticSampler(make_index(200), 10, partners=partners):
        assert partners[batch[::2]].tolist() == batch[1::2]
