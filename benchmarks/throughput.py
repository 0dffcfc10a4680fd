"""Measure the time per epoch that each sampler takes to yield its indices, compared with torch's samplers."""

import argparse
import math
from functools import partial

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from benchmarks.measuring import measure_time, print_header, print_row
from typicality import AdaptiveSampler, Index, StratifiedSampler, TypicalitySampler
from typicality.index.stratification import compute_sampling_arrays

BATCH_SIZE = 256
CLASS_COUNT = 10
LABEL_NOISE_RATE = 0.1


def generate_index(row_count):
    """Return an index with noisy labels and rows in random order, the worst case for the CPU cache."""
    rng = np.random.default_rng(0)
    order = rng.permutation(row_count).astype(np.int32)
    positions = np.argsort(order).astype(np.int32)
    clean_labels = positions // math.ceil(row_count / CLASS_COUNT)
    is_noisy = rng.random(row_count) < LABEL_NOISE_RATE
    labels = np.where(is_noisy, rng.integers(CLASS_COUNT, size=row_count), clean_labels)
    offsets = [offset for offset in range(-7, 9) if offset != 0]
    neighbours = np.column_stack([order[(positions + offset) % row_count] for offset in offsets])
    density = rng.random(row_count)
    arrays = {
        "density": density,
        "high": np.flatnonzero(density > 0.5),
        "low": np.flatnonzero(density <= 0.5),
        "neighbours": neighbours,
        "labels": labels,
        "leverage": rng.exponential(size=row_count),
    }
    sampling_arrays, _ = compute_sampling_arrays(order, neighbours, labels)
    return Index("synthetic", arrays | sampling_arrays, {})


def run_epoch(sampler):
    for _ in sampler:
        pass


def run_epoch_with_updates(sampler, batch_losses):
    for step, batch in enumerate(sampler.batches()):
        sampler.update(batch.indices, batch_losses[step % len(batch_losses)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--epochs", type=int, default=7)
    args = parser.parse_args()
    index = generate_index(args.rows)
    batch_losses = list(torch.rand(64, BATCH_SIZE) ** 8)
    adaptive_sampler = AdaptiveSampler(index, BATCH_SIZE, epochs=args.epochs)
    samplers = {
        "torch BatchSampler(RandomSampler)": BatchSampler(
            RandomSampler(range(args.rows)), BATCH_SIZE, drop_last=False
        ),
        "StratifiedSampler": StratifiedSampler(index, BATCH_SIZE),
        "TypicalitySampler": TypicalitySampler(index, BATCH_SIZE),
        "torch WeightedRandomSampler, unbatched": WeightedRandomSampler(torch.rand(args.rows), args.rows),
    }
    cases = {name: partial(run_epoch, sampler) for name, sampler in samplers.items()}
    cases["AdaptiveSampler, with updates"] = partial(run_epoch_with_updates, adaptive_sampler, batch_losses)

    epoch_seconds = {name: [] for name in cases}
    for _ in range(args.epochs):  # Interleaved, so that background load affects all samplers equally.
        for name, run_case in cases.items():
            epoch_seconds[name].append(measure_time(run_case)[0])
    print_header("sampler", "median ms per epoch", "first epoch")
    for name, seconds in epoch_seconds.items():
        print_row(name, round(1000 * np.median(seconds)), round(1000 * seconds[0]))


if __name__ == "__main__":
    main()
