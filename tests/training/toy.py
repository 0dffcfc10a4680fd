"""A small classification problem, and samplers for it."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from samplers.factories import make_index
from typicality import AdaptiveSampler, StratifiedSampler

ROW_COUNT = 201  # the last batch has one row, too few for two ranks
BATCH_SIZE = 10
EPOCHS = 3
LABELS = np.arange(ROW_COUNT) % 3
INDEX = make_index(ROW_COUNT, labels=LABELS)
X = torch.from_numpy(np.random.default_rng(0).normal(LABELS[:, None], 1, (ROW_COUNT, 4))).float()
Y = torch.from_numpy(LABELS)
DATA = TensorDataset(X, Y)
KINDS = ["static", "adaptive"]
LENGTHS = np.where(np.arange(ROW_COUNT) % 100, np.arange(ROW_COUNT) % 11 + 1, 70)
MAX_TOKENS = 80  # gives batches of 1 to 10 rows


class NoisyDataset(TensorDataset):
    """Applies random augmentation to each item."""

    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.1 * torch.randn(4) + 0.1 * np.random.rand(), y  # noqa: NPY002


def make_sampler(kind, index=INDEX, batch_size=BATCH_SIZE, **options):
    if kind == "static":
        return StratifiedSampler(index, batch_size, **options)
    if kind == "budget":
        options = {"lengths": LENGTHS, "max_tokens": MAX_TOKENS}
    return AdaptiveSampler(index, batch_size, epochs=EPOCHS, delay=6, **options)


def make_model(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def collect_reference_batches(sampler):
    """Return the batches of a training loop without a loader, and without rows that only pad a shard."""
    batches = []
    for epoch in range(EPOCHS):
        for batch in sampler.batches(epoch):
            sampler.update(batch.indices, (batch.indices % 8) ** 2)
            batches.append(batch.indices[batch.weights > 0].tolist())
    return batches


def merge_shards(*rank_batches):
    """Return each step's rows from all ranks, sorted."""
    return [sorted(row for shard in shards for row in shard) for shards in zip(*rank_batches, strict=True)]
