"""The study's workloads: their data, splits, models and budgets."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measuring import ADULT_CATEGORIES
from typicality.core.types import Array

from .generators import GENERATORS

BATCH_SIZE = 50
GENERATED_TRAIN_ROWS = 20_000
# Each of the validation and test splits. Converged runs differ by 1e-4, which a small split cannot rank.
GENERATED_HELD_OUT_ROWS = 50_000
COVTYPE_FLAGS = slice(10, None)


@dataclass(frozen=True)
class Workload:
    """One task. `hidden` is the MLP's layer widths, or None for the CNN."""

    file: str
    epochs: float
    hidden: tuple[int, ...] | None = (128, 128)
    seeds: int = 6
    label_noise: float = 0.0  # the fraction of training labels replaced by another class
    positive_fraction: float | None = None  # subsample class 1 to this, and weight the classes equally
    smoothing: float = 0.0
    stop_fraction: float = 1.0  # the fraction of the sampler's declared steps that is run
    index_has_labels: bool = True


MAIN_WORKLOADS = {
    "mnist-mlp": Workload("mnist", 1, hidden=(128,)),
    "mnist-cnn": Workload("mnist", 6, hidden=None, seeds=8),
    "letter": Workload("letter", 4),
    "shuttle": Workload("shuttle", 2, seeds=24),
    "adult": Workload("adult", 0.5, seeds=10),
    "covtype": Workload("covtype_binary", 0.5),
    "housing": Workload("california_housing", 4),
    "mnist-noisy": Workload("mnist", 1, hidden=(128,), label_noise=0.1),
    "letter-noisy": Workload("letter", 4, label_noise=0.1),
    "rare": Workload("covtype_binary", 0.5, positive_fraction=0.002),
}
STRESS_WORKLOADS = {
    "letter, one epoch": replace(MAIN_WORKLOADS["letter"], epochs=1),
    "letter, label smoothing 0.1": replace(MAIN_WORKLOADS["letter"], smoothing=0.1),
    "letter, stopped at a quarter": replace(MAIN_WORKLOADS["letter"], stop_fraction=0.25),
    "adult, stopped at a quarter": replace(MAIN_WORKLOADS["adult"], stop_fraction=0.25),
    "letter, no labels in the index": replace(MAIN_WORKLOADS["letter"], index_has_labels=False),
    "letter-noisy, no labels in the index": replace(MAIN_WORKLOADS["letter-noisy"], index_has_labels=False),
    "housing, no labels in the index": replace(MAIN_WORKLOADS["housing"], index_has_labels=False),
}
# Generated data in which correct labels look like label noise.
GENERATED_WORKLOADS = {
    "two segments": Workload("two_segments", 3, hidden=(), seeds=10),
    "subgroup": Workload("subgroup", 6, seeds=10),
}
WORKLOADS = MAIN_WORKLOADS | STRESS_WORKLOADS | GENERATED_WORKLOADS


class Split(NamedTuple):
    x: Array
    y: Array


class Data(NamedTuple):
    """`class_weights` is None for regression."""

    train: Split
    validation: Split
    test: Split
    class_weights: Array | None


@lru_cache(maxsize=2)
def load_workload(directory: Path, workload: Workload) -> Data:
    """A fifth of a file's training rows, 10,000 at most, become the validation split."""
    x, y, x_test, y_test = _read_or_generate(directory, workload.file)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(x))
    validation_count = GENERATED_HELD_OUT_ROWS if workload.file in GENERATORS else min(len(x) // 5, 10_000)
    validation_rows, train_rows = np.split(rows, [validation_count])
    class_count = int(y.max()) + 1 if y.dtype.kind == "i" else 0
    class_weights = np.ones(class_count, np.float32) if class_count else None
    if workload.label_noise:
        is_wrong = rng.random(len(y)) < workload.label_noise
        is_wrong[validation_rows] = False
        y = np.where(is_wrong, (y + rng.integers(1, class_count, len(y))) % class_count, y)
    if workload.positive_fraction:
        # Held-out splits keep all their positives, for precision, and are reweighted when scored.
        positive_count = round(
            (y[train_rows] == 0).sum() * workload.positive_fraction / (1 - workload.positive_fraction)
        )
        train_rows = train_rows[(y[train_rows] == 0) | (np.cumsum(y[train_rows]) <= positive_count)]
        class_weights = (len(train_rows) / 2 / np.bincount(y[train_rows])).astype(np.float32)
    x, x_test = np.split(
        _preprocess_features(workload.file, np.concatenate([x, x_test]), train_rows), [len(x)]
    )
    if not class_count:
        y, y_test = (
            ((values - y[train_rows].mean()) / y[train_rows].std()).astype(np.float32)
            for values in (y, y_test)
        )
    return Data(
        Split(x[train_rows], y[train_rows]),
        Split(x[validation_rows], y[validation_rows]),
        Split(x_test, y_test),
        class_weights,
    )


def get_step_budget(data: Data, workload: Workload) -> int:
    """The steps that every arm gets."""
    return round(workload.epochs * -(-len(data.train.y) // BATCH_SIZE))


def _read_or_generate(directory: Path, name: str) -> tuple[Array, ...]:
    """Return the training features and labels, then the test features and labels."""
    if name not in GENERATORS:
        with np.load(directory / f"{name}.npz") as file:
            return tuple(file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    x, y = GENERATORS[name](GENERATED_TRAIN_ROWS + 2 * GENERATED_HELD_OUT_ROWS, np.random.default_rng(0))
    test_start = len(x) - GENERATED_HELD_OUT_ROWS
    return x[:test_start], y[:test_start], x[test_start:], y[test_start:]


def _preprocess_features(name: str, x: Array, train: Array) -> Array:
    x = x.reshape(len(x), -1).astype(np.float32)
    if name == "mnist":
        return x / 255
    x = np.where(np.isnan(x), np.nanmedian(x[train[:20_000]], axis=0), x)
    std = x[train].std(axis=0, dtype=np.float64)
    scaled = (x - x[train].mean(axis=0, dtype=np.float64)) / np.where(std > 0, std, 1)
    if name == "covtype_binary":
        scaled[:, COVTYPE_FLAGS] = x[:, COVTYPE_FLAGS]
    if name in GENERATORS:
        scaled[:, -1] = x[:, -1]  # the 0/1 column
    if name == "adult":
        one_hot = [x[:, [column]] == np.unique(x[:, column]) for column in ADULT_CATEGORIES]
        scaled = np.hstack([np.delete(scaled, ADULT_CATEGORIES, axis=1), *one_hot])
    return scaled.astype(np.float32)
