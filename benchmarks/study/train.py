"""One training run, and its scores on held-out data."""

import time
from collections.abc import Callable
from itertools import chain, count, islice
from typing import Any, Protocol

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.metrics import average_precision_score

from typicality.core.types import Array
from typicality.samplers import AdaptiveSampler, Batch, Sampler

from .arms import Shuffle
from .cnn import CNN
from .mlp import MLP
from .workloads import BATCH_SIZE, Data, Split, Workload

DIVERGED_LOSS = 1e3
CALIBRATION_BINS = 15


class Model(Protocol):
    def predict(self, x: Array) -> Array: ...

    def step(self, x: Array, y: Array, weights: Array, rate: float) -> Any: ...


def make_model(data: Data, workload: Workload, optimizer: str, seed: int) -> CNN | MLP:
    if workload.hidden is None:
        return CNN(optimizer, seed)
    widths = (data.train.x.shape[1], *workload.hidden)
    return MLP(widths, data.class_weights, optimizer, seed, workload.smoothing)


def train_model(
    data: Data,
    workload: Workload,
    model: Model,
    sampler: Shuffle | Sampler,
    steps: int,
    rate: float,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Train with the rate falling linearly to zero. "seconds" counts the sampler but not the scoring."""
    x, y = data.train
    start = clock()
    batches = chain.from_iterable(sampler.batches() for _ in count())
    for step, (rows, weights) in enumerate(islice(batches, steps)):
        is_screened = len(rows) > BATCH_SIZE
        if is_screened:
            candidate_losses = compute_losses(model.predict(x[rows]), y[rows], workload.smoothing)
            positions, weights = sampler.screen(Batch(rows, weights), candidate_losses, BATCH_SIZE)
            rows = rows[positions]
        losses, logits = model.step(x[rows], y[rows], weights, rate * (1 - step / steps))
        if isinstance(sampler, AdaptiveSampler) and not is_screened:
            sampler.update(rows, losses, logits=logits)
        if step % 100 == 0 and not np.isfinite(float(losses[0])):
            break
    result = {
        "seconds": clock() - start,
        "validation": evaluate_model(model, data.validation, workload)["loss"],
    }
    return result | evaluate_model(model, data.test, workload)


def compute_losses(outputs: Array, y: Array, smoothing: float) -> Array:
    if y.dtype.kind == "f":
        return (outputs[:, 0] - y) ** 2
    log_probabilities = log_softmax(outputs, axis=1)
    return (smoothing - 1) * log_probabilities[np.arange(len(y)), y] - smoothing * log_probabilities.mean(
        axis=1
    )


def evaluate_model(model: Model, split: Split, workload: Workload) -> dict[str, float]:
    """The loss that was trained on, and for classes the error rate and expected calibration error."""
    outputs, y = model.predict(split.x).astype(np.float64), split.y
    if not np.isfinite(outputs).all():
        return {"loss": DIVERGED_LOSS}
    losses = compute_losses(outputs, y, workload.smoothing)
    if y.dtype.kind == "f":
        return {"loss": min(float(losses.mean()), DIVERGED_LOSS)}
    weights = 1 / np.bincount(y)[y] if workload.positive_fraction else np.ones(len(y))
    weights /= weights.sum()
    is_correct = outputs.argmax(axis=1) == y
    confidence = softmax(outputs, axis=1).max(axis=1)
    scores = {
        "loss": min(weights @ losses, DIVERGED_LOSS),
        "error": weights @ ~is_correct,
        "ece": compute_calibration_error(confidence, is_correct, weights),
    }
    if workload.positive_fraction:
        thinned = weights * np.where(y, workload.positive_fraction, 1 - workload.positive_fraction)
        scores["pr_auc"] = average_precision_score(y, outputs[:, 1] - outputs[:, 0], sample_weight=thinned)
    return {name: float(value) for name, value in scores.items()}


def compute_calibration_error(confidence: Array, is_correct: Array, weights: Array) -> float:
    """The expected calibration error. `weights` sums to 1."""
    gaps = np.bincount((confidence * CALIBRATION_BINS).astype(np.int64), weights * (is_correct - confidence))
    return float(np.abs(gaps).sum())
