"""Measure Loader's overhead per training step, and each sampler's time to its first batch on 20M rows.

python -m benchmarks.loader step DATA    (a directory that contains mnist.npz)
python -m benchmarks.loader start
"""

import argparse
import gc
import time
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import typicality
from benchmarks.measuring import load_dataset
from typicality import (
    AdaptiveSampler,
    ImportanceSampler,
    StratifiedSampler,
    TypicalitySampler,
    UniformSampler,
)
from typicality.index.stratification import compute_sampling_arrays
from typicality.torch import Loader

BATCH_SIZE = 64
STEPS_PER_ROUND = 10
WARMUP_STEPS = 300


class PerRowDataset(TensorDataset):
    """The cheapest dataset that Loader reads one row at a time, as DataLoader does."""


class NormalizingDataset(TensorDataset):
    """Converts each row from uint8 to standardized floats on access, like the usual MNIST transform."""

    def __getitem__(self, row):
        pixels, label = super().__getitem__(row)
        return (pixels / 255 - 0.13) / 0.31, label


def iter_training_steps(loader, model, optimizer):
    """Train indefinitely, yielding after each step."""
    for batch in chain.from_iterable(repeat(loader)):
        if isinstance(loader, Loader):
            (x, y), rows = batch
            loss = rows.loss(F.cross_entropy(model(x), y, reduction="none"))
        else:
            loss = F.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def measure_interleaved_rounds(step_iterators, round_count, rng):
    """Return the seconds per round and iterator. Each round advances all the iterators, in random order."""
    seconds = np.zeros((round_count, len(step_iterators)))
    for round_seconds in seconds:
        for i in rng.permutation(len(step_iterators)):
            start = time.perf_counter()
            list(islice(step_iterators[i], STEPS_PER_ROUND))
            round_seconds[i] = time.perf_counter() - start
    return seconds


def measure_step_overhead(data_directory, epochs):
    """Interleave the loaders on one model, so that the loader is the only difference between the timings."""
    x, y = map(torch.from_numpy, load_dataset(data_directory, "mnist"))
    index = typicality.build(x, labels=y, quality="fast")
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    rng = np.random.default_rng(0)
    round_count = epochs * len(y) // BATCH_SIZE // STEPS_PER_ROUND

    # torch's first calls are slow.
    warmup_loader = Loader(NormalizingDataset(x, y), AdaptiveSampler(index, BATCH_SIZE, epochs=1))
    list(islice(iter_training_steps(warmup_loader, model, optimizer), WARMUP_STEPS))
    gc.freeze()  # Otherwise a full collection, which scans every imported module, is charged to one loader.
    for dataset in (TensorDataset(x / 255, y), NormalizingDataset(x, y), PerRowDataset(x / 255, y)):
        samplers = [StratifiedSampler(index, BATCH_SIZE), AdaptiveSampler(index, BATCH_SIZE, epochs=epochs)]
        loaders = [DataLoader(dataset, BATCH_SIZE, shuffle=True)]
        loaders += [Loader(dataset, sampler) for sampler in samplers]
        step_iterators = [iter_training_steps(loader, model, optimizer) for loader in loaders]
        baseline_seconds, *sampler_seconds = measure_interleaved_rounds(step_iterators, round_count, rng).T

        step_microseconds = baseline_seconds.mean() / STEPS_PER_ROUND * 1e6
        print(f"{type(dataset).__name__}: DataLoader takes {step_microseconds:.0f} us per step")
        for sampler, seconds in zip(samplers, sampler_seconds, strict=True):
            overheads = (seconds - baseline_seconds) / baseline_seconds.mean()
            error = overheads.std() / np.sqrt(len(overheads))
            name = type(sampler).__name__
            print(f"  Loader with {name}: {overheads.mean():+.1%} (standard error {error:.1%})")
    gc.unfreeze()


def generate_index(row_count):
    """Return an index of random arrays with realistic dtypes. Startup time does not depend on the values."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=row_count)
    order = rng.permutation(row_count).astype(np.int32)
    density = rng.random(row_count, np.float32)
    neighbours = np.broadcast_to(order[:, None], (row_count, 15))
    arrays = {
        "labels": labels,
        "density": density,
        "feature_order": order,
        "neighbours": neighbours,
        "high": np.flatnonzero(density > 0.5),
        "low": np.flatnonzero(density <= 0.5),
    }
    sampling_arrays, _ = compute_sampling_arrays(order, neighbours[:, :1], labels)
    return typicality.Index("synthetic", arrays | sampling_arrays, {})


def measure_startup(index):
    dataset = TensorDataset(torch.arange(len(index)), torch.tensor(index.labels))
    options_by_sampler = {
        StratifiedSampler: {},
        TypicalitySampler: {},
        AdaptiveSampler: {"epochs": 3},
        UniformSampler: {},
        ImportanceSampler: {"scores": index.density},
    }
    for sampler_class, options in options_by_sampler.items():
        start = time.perf_counter()
        next(iter(Loader(dataset, sampler_class(index, 256, **options))))
        seconds = time.perf_counter() - start
        print(f"{sampler_class.__name__:20}{seconds:6.2f} s to create it and a Loader, and load one batch")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True)
    step_parser = subparsers.add_parser("step")
    step_parser.add_argument("data", type=Path)
    step_parser.add_argument("--epochs", type=int, default=2)
    start_parser = subparsers.add_parser("start")
    start_parser.add_argument("--rows", type=int, default=20_000_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.command == "step":
        measure_step_overhead(args.data, args.epochs)
    else:
        measure_startup(generate_index(args.rows))


if __name__ == "__main__":
    main()
