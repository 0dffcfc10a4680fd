"""Samplers with `lengths` and `max_tokens` under `Loader`, the Trainer and `diagnose`."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from training import text, toy
from training.jobs.with_trainer import fit
from typicality import InputError
from typicality.torch import Loader, diagnose

TEXT_LENGTHS = np.array([len(tokens) for tokens in text.TEXTS])


def make_loader(kind, max_tokens=toy.MAX_TOKENS, **options):
    sampler = toy.make_sampler(kind, lengths=toy.LENGTHS, max_tokens=max_tokens)
    return Loader(torch.arange(toy.ROW_COUNT), sampler, **options)


def train(loader):
    """Yield each batch's rows and weights after reporting its losses."""
    for _ in range(loader.epoch, toy.EPOCHS):
        for batch, rows in loader:
            assert torch.equal(batch, rows.indices)
            rows.loss((batch * (rows.step + 1) % 11).float())
            yield batch.tolist(), rows.weights.tolist()


@pytest.mark.parametrize("kind", toy.KINDS)
@pytest.mark.parametrize("max_tokens", [None, toy.MAX_TOKENS])
def test_prefetching_loader_resumes_exactly(kind, max_tokens):
    expected = list(train(make_loader(kind, max_tokens)))
    loader = make_loader(kind, max_tokens, num_workers=1, prefetch_factor=4, persistent_workers=True)
    assert len(expected) == toy.EPOCHS * len(loader)
    for step, batch in enumerate(islice(train(loader), len(loader) + 8), 1):
        assert batch == expected[step - 1]
        restored = make_loader(kind, max_tokens)
        restored.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert list(islice(train(restored), 15)) == expected[step : step + 15]


@pytest.mark.parametrize("world_size", [1, 3])
def test_losses_average_to_the_mean_over_rows_or_over_tokens(world_size):
    mask = torch.from_numpy(np.arange(toy.LENGTHS.max()) < toy.LENGTHS[:, None])
    token_losses = mask * torch.arange(mask.shape[1]).double()
    row_losses = token_losses.sum(1)
    row_means, token_means = [], []
    for rank in range(world_size):
        loader = make_loader("static")
        loader.sampler.shard(rank, world_size)
        tokens_per_shard = toy.LENGTHS.sum() / (len(loader) * world_size)
        for batch, rows in loader:
            row_means.append(rows.loss(row_losses[batch]))
            token_means.append(rows.loss(token_losses[batch], total=tokens_per_shard))
    assert np.mean(row_means) == pytest.approx(row_losses.mean().item())
    assert np.mean(token_means) == pytest.approx(token_losses[mask].mean().item())


@pytest.mark.parametrize("kind", toy.KINDS)
def test_trainer_pads_less_with_lengths(tmp_path, kind):
    def count_padding(**options):
        batches = fit(tmp_path, toy.make_sampler(kind, text.INDEX, text.BATCH_SIZE, **options))["batches"]
        return sum(np.count_nonzero(np.array(batch) == 0) for batch in batches)

    assert count_padding(lengths=TEXT_LENGTHS) < count_padding() / 3


def test_diagnose_with_a_budget_raises():
    def compute_losses(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    samplers = {"budget": make_loader("static").sampler}
    with pytest.raises(InputError, match="must not have max_tokens"):
        diagnose(toy.make_model(), compute_losses, toy.DATA, toy.INDEX, samplers=samplers)
