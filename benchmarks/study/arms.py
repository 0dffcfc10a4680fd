"""The samplers that the study compares."""

from collections.abc import Callable, Iterator

import numpy as np

from typicality import Index
from typicality.core.types import Array
from typicality.samplers import AdaptiveSampler, Batch, Sampler, StratifiedSampler, TypicalitySampler

from .workloads import BATCH_SIZE


class Shuffle:
    """A fresh shuffle each epoch. With `classes`, each class is then spaced evenly through the epoch."""

    def __init__(self, row_count: int, seed: int, classes: Array | None = None) -> None:
        self.row_count = row_count
        self.classes = classes
        self.rng = np.random.default_rng(seed)

    def batches(self) -> Iterator[Batch]:
        order = self.rng.permutation(self.row_count)
        if self.classes is not None:
            order = order[np.argsort(self.classes[order], kind="stable")]
            positions = [(np.arange(size) + self.rng.random()) / size for size in np.bincount(self.classes)]
            order = order[np.argsort(np.concatenate(positions))]
        ones = np.ones(BATCH_SIZE, np.float32)
        for start in range(0, self.row_count, BATCH_SIZE):
            yield Batch(order[start : start + BATCH_SIZE], ones[: self.row_count - start])


def get_classes_or_deciles(y: Array) -> Array:
    return y if y.dtype.kind == "i" else np.argsort(np.argsort(y, kind="stable")) * 10 // len(y)


# Each takes the labels, a function that returns the index, the steps and the seed.
ARMS: dict[str, Callable[[Array, Callable[[], Index], int, int], Shuffle | Sampler]] = {
    "shuffle": lambda y, index, steps, seed: Shuffle(len(y), seed),
    "by class": lambda y, index, steps, seed: Shuffle(len(y), seed, get_classes_or_deciles(y)),
    "paper": lambda y, index, steps, seed: TypicalitySampler(index(), BATCH_SIZE, seed),
    "stratified": lambda y, index, steps, seed: StratifiedSampler(index(), BATCH_SIZE, seed),
    "adaptive": lambda y, index, steps, seed: AdaptiveSampler(index(), BATCH_SIZE, seed, steps=steps),
    "noisy labels": lambda y, index, steps, seed: AdaptiveSampler(
        index(), BATCH_SIZE, seed, steps=steps, noisy_labels=True
    ),
    "screened": lambda y, index, steps, seed: AdaptiveSampler(index(), 4 * BATCH_SIZE, seed, steps=steps),
}
