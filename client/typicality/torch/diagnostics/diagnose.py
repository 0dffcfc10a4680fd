"""Measure how accurately each sampler's batches estimate a model's full gradient."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from typicality.core.types import Array
from typicality.core.validation import check_integer
from typicality.errors import InputError, ServiceNotInstalledError
from typicality.index import Index
from typicality.samplers import (
    AdaptiveSampler,
    AntitheticSampler,
    Batch,
    ImportanceSampler,
    RepresentativeSampler,
    Sampler,
    StratifiedSampler,
    TypicalitySampler,
    UniformSampler,
    representative_rows,
)
from typicality.theory import compute_variance_of_mean
from typicality.torch.diagnostics.gradients import GradientStatistics, compute_gradient_statistics
from typicality.torch.diagnostics.objective import CHUNK_ROWS, DatasetLike, LossFunction, Objective, eval_mode
from typicality.variance.pairing import opposite_pairs

SKETCH_WIDTH = 128


class GradientError(NamedTuple):
    """The error of one sampler's batch gradients.

    Attributes:
        squared_bias: The squared distance between the expected batch gradient and the full gradient.
        variance: The batch gradient's variance, summed over its components.
        error: Their sum: the expected squared distance of a batch gradient from the full gradient.
        alpha: `error` divided by that of a simple random sample. Lower is better.
        alpha_margin: Two standard errors of `alpha`.
        beta: H's weight in a batch, divided by H's fraction of the rows. It is 1 for an unbiased sampler.
    """

    squared_bias: float
    variance: float
    error: float
    alpha: float
    alpha_margin: float
    beta: float


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. It prints as a table.

    Attributes:
        samplers: Each sampler's error, by name.
        gradient_norm: The norm of the full gradient.
        simple_error: The exact error of a simple random sample, at the first sampler's batch size.
        mean_gap: The distance from the mean gradient of the index's H to the full gradient, divided by
            `gradient_norm`.
        sum_gap: The same for H's contribution to the full gradient. The paper's proofs assume that it is 0.
    """

    samplers: dict[str, GradientError]
    gradient_norm: float
    simple_error: float
    mean_gap: float
    sum_gap: float

    def __str__(self) -> str:
        width = max(map(len, ["sampler", *self.samplers]))
        lines = [f"{'sampler':{width}}     bias^2   variance      error   alpha            beta"]
        for name, result in self.samplers.items():
            moments = f"{result.squared_bias:10.3g} {result.variance:10.3g} {result.error:10.3g}"
            alpha = f"{result.alpha:7.2f} +- {result.alpha_margin:<5.2f}"
            lines.append(f"{name:{width}} {moments} {alpha} {result.beta:6.2f}")
        lines.append(
            f"The full gradient's norm is {self.gradient_norm:.3g}. The relative error of H's mean gradient "
            f"is {self.mean_gap:.2f}, and of H's contribution {self.sum_gap:.2f}."
        )
        return "\n".join(lines)


def diagnose(
    model: nn.Module,
    loss: LossFunction,
    dataset: DatasetLike,
    index: Index,
    *,
    batch_size: int = 50,
    samplers: Mapping[str, Sampler] | None = None,
    batches: int = 500,
    seed: int = 0,
    check: bool = True,
) -> Diagnosis:
    """Measure each sampler's gradient error at the model's current parameters.

    The cost is one pass of per-row gradients, and `batches` batch gradients per sampler. The errors change
    as the model trains, so measure both early and late. The results are a best case for samplers that
    depend on the model: the default ones are fitted to the current gradients, and an `AdaptiveSampler` first
    receives one epoch of current losses.

    Args:
        model: Runs in evaluation mode. Its parameters, `.grad` attributes and mode are preserved.
        loss: Maps the model's outputs and the targets to one loss per row.
        dataset: A tuple of tensors, or a dataset of (inputs..., target) tuples or of dicts with "labels".
        index: The dataset's index.
        batch_size: The batch size of the default samplers.
        samplers: The samplers to measure, by name. They are copied. By default one of each kind, except the
            antithetic one if only the client is installed.
        batches: The number of batches per sampler, at least 2.
        seed: The seed of the default samplers.
        check: Whether to compare a sample of `dataset` with the index, as `Loader` does.

    Returns:
        Each sampler's `squared_bias`, `variance`, `error`, `alpha`, `alpha_margin` and `beta` under
        `samplers[name]`, and `gradient_norm`, `simple_error`, `mean_gap` and `sum_gap`. It prints as a table.

    Raises:
        InputError: If an argument is invalid, `dataset` is not aligned with an index, a batch size is not
            less than the number of rows, or all rows have the same gradient.

    Example:
        ```python
        report = diagnose(model, torch.nn.CrossEntropyLoss(reduction="none"), (X, y), index)
        print(report.samplers["stratified"].alpha)
        ```
    """
    objective = Objective(model, loss, dataset)
    row_count = len(objective)
    batch_count = check_integer("batches", batches, 2)
    given_samplers = list(samplers.values()) if samplers else []
    if not all(isinstance(sampler, Sampler) for sampler in given_samplers):
        raise InputError("samplers must map names to Sampler instances, such as StratifiedSampler(index, 50)")
    if any(sampler.max_tokens is not None for sampler in given_samplers):
        raise InputError("diagnose compares batches of a fixed size, so a sampler must not have max_tokens")
    indexes = [index, *(sampler.index for sampler in given_samplers)]
    for distinct_index in {id(candidate): candidate for candidate in indexes}.values():
        objective.check_index(distinct_index, check_sample=check)
    batch_sizes = [sampler.batch_size for sampler in given_samplers] or [batch_size]
    batch_sizes = [check_integer("batch_size", size, 1, row_count - 1) for size in batch_sizes]

    statistics = compute_gradient_statistics(objective, SKETCH_WIDTH if samplers is None else 0, seed)
    full_gradient = statistics.full_gradient
    gradient_norm = float(full_gradient.norm())
    sum_of_squares = float(statistics.norms @ statistics.norms) - row_count * gradient_norm**2
    if sum_of_squares <= 1e-6 * row_count * gradient_norm**2:
        raise InputError("every row has the same gradient, so no sampler can reduce the variance")

    if samplers is None:
        samplers = _create_default_samplers(index, batch_size, seed, statistics)
    else:
        samplers = copy.deepcopy(samplers)
    with eval_mode(model):
        errors = {
            name: _measure_error(objective, sampler, batch_count, full_gradient, sum_of_squares)
            for name, sampler in samplers.items()
        }
        high_sum = _sum_gradients(objective, index.high)
    return Diagnosis(
        samplers=errors,
        gradient_norm=gradient_norm,
        simple_error=compute_variance_of_mean(sum_of_squares, row_count, batch_sizes[0]),
        mean_gap=_compute_relative_error(high_sum / len(index.high), full_gradient),
        sum_gap=_compute_relative_error(high_sum / row_count, full_gradient),
    )


def _create_default_samplers(
    index: Index, batch_size: int, seed: int, statistics: GradientStatistics
) -> dict[str, Sampler]:
    sketches = statistics.sketches
    samplers: dict[str, Sampler] = {
        "uniform": UniformSampler(index, batch_size, seed),
        "stratified": StratifiedSampler(index, batch_size, seed),
        "neyman": StratifiedSampler(index, batch_size, seed, allocation="neyman", spread=sketches),
        "importance": ImportanceSampler(index, batch_size, seed, scores=statistics.norms),
        "adaptive": AdaptiveSampler(index, batch_size, seed, epochs=2),
    }
    with suppress(InputError):  # `batch_size` or the size of H may rule out the paper's allocation
        samplers["typicality"] = TypicalitySampler(index, batch_size, seed)
        high = representative_rows(sketches, len(index.high) / len(index), seed=seed)
        samplers["representative"] = RepresentativeSampler(index, batch_size, seed, high=high)
    with suppress(ServiceNotInstalledError):  # the neighbour search is part of the service's package
        partners = opposite_pairs(sketches, seed)
        samplers["antithetic"] = AntitheticSampler(index, batch_size, seed, partners=partners)
    return samplers


def _measure_error(
    objective: Objective, sampler: Sampler, batch_count: int, full_gradient: Tensor, sum_of_squares: float
) -> GradientError:
    row_count = len(objective)
    high_factors = np.zeros(row_count)  # their mean over all rows is 1
    high_factors[sampler.index.high] = row_count / len(sampler.index.high)
    residual_sum = torch.zeros_like(full_gradient)
    squared_errors = []
    betas = []
    for rows, weights in islice(_iter_full_batches(objective, sampler), batch_count):
        residual = objective.compute_gradient(rows, weights / len(rows)).cpu() - full_gradient
        residual_sum += residual
        squared_errors.append(float(residual @ residual))
        betas.append(np.mean(weights * high_factors[rows]))
    error = float(np.mean(squared_errors))
    # The mean inner product of different batches' residuals. The squared mean residual would add variance.
    squared_bias = max(float(residual_sum @ residual_sum) / batch_count - error, 0) / (batch_count - 1)
    simple_error = compute_variance_of_mean(sum_of_squares, row_count, sampler.batch_size)
    standard_error = float(np.std(squared_errors, ddof=1)) / math.sqrt(batch_count)
    return GradientError(
        squared_bias=squared_bias,
        variance=max(error - squared_bias, 0),
        error=error,
        alpha=error / simple_error,
        alpha_margin=2 * standard_error / simple_error,
        beta=float(np.mean(betas)),
    )


def _iter_full_batches(objective: Objective, sampler: Sampler) -> Iterator[Batch]:
    """Yield batches of `sampler.batch_size` rows forever. An `AdaptiveSampler`'s epoch 0 is a warm-up."""
    losses = objective.compute_all_losses() if isinstance(sampler, AdaptiveSampler) else np.empty(0)
    for epoch in count():
        for batch in sampler.shard(0, 1).batches(epoch):
            if isinstance(sampler, AdaptiveSampler):
                sampler.update(batch.indices, losses[batch.indices])
                if epoch == 0:
                    continue
            if len(batch.indices) == sampler.batch_size:
                yield batch


def _sum_gradients(objective: Objective, rows: Array) -> Tensor:
    chunks = np.array_split(rows, len(rows) // CHUNK_ROWS + 1)
    chunk_sums = (objective.compute_gradient(chunk, np.ones(len(chunk))).cpu().double() for chunk in chunks)
    return sum(chunk_sums, start=torch.zeros(()))


def _compute_relative_error(estimate: Tensor, full_gradient: Tensor) -> float:
    return float(torch.linalg.vector_norm(estimate - full_gradient) / full_gradient.norm())
