"""Compare samplers by short training runs, against a baseline that is tuned at several budgets."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer, check_number
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers import AdaptiveSampler, StratifiedSampler, TypicalitySampler, UniformSampler
from typicality.torch.diagnostics.comparison import Comparison, SamplerRuns
from typicality.torch.diagnostics.objective import CollateFunction, DatasetLike, LossFunction
from typicality.torch.diagnostics.speedup import Measurements, estimate_speedups
from typicality.torch.diagnostics.training_run import Experiment, Metric, RunResult, SamplerFactory

CHECKPOINT_COUNT = 10
DEFAULT_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
RATE_FACTORS = (0.25, 0.5, 1, 2, 4)  # of `learning_rate`


class _TunedRuns(NamedTuple):
    runs: SamplerRuns
    metrics: Array
    measurements: Measurements


def compare(
    model: nn.Module,
    loss: LossFunction | None,
    dataset: DatasetLike,
    index: Index,
    *,
    validation: DatasetLike,
    steps: int = 500,
    batch_size: int = 50,
    samplers: Mapping[str, SamplerFactory] | None = None,
    baseline: SamplerFactory = UniformSampler,
    budgets: Sequence[float] = (0.5, 2),
    optimizer: Callable[..., Optimizer] = torch.optim.Adam,
    learning_rate: float | None = None,
    rates: Sequence[float] | None = None,
    collate_fn: CollateFunction | None = None,
    validation_collate_fn: CollateFunction | None = None,
    metric: Metric | None = None,
    greater_is_better: bool = True,
    seeds: int = 3,
    check: bool = True,
) -> Comparison:
    """Train copies of the model with each sampler, and estimate its speed-up over shuffling.

    Each sampler uses its best learning rate, decayed linearly to zero. That rate is selected on a seed that
    is not reported. The baseline is also tuned and trained at each of `budgets`, and a sampler's speed-up
    is the budget at which the baseline reaches the sampler's final score.

    Args:
        model: The starting point of every run. It is not modified.
        loss: Maps the model's outputs and the targets to one loss per row. None selects the loss of a
            Hugging Face model's head.
        dataset: A tuple of tensors, or a dataset of (inputs..., target) tuples or of dicts with "labels".
        index: The dataset's index.
        validation: The validation data, in a form that `dataset` accepts.
        steps: The number of training steps per run.
        batch_size: The number of rows per step.
        samplers: Sampler classes or partials by name, each called with (index, batch_size, seed). By
            default the uniform, stratified, adaptive and typicality samplers.
        baseline: The sampler that speed-ups are relative to, in the same form.
        budgets: The baseline's other run lengths, as multiples of `steps`. If empty, no speed-up is reported.
        optimizer: An optimizer class or partial, called with the parameters and `lr=`.
        learning_rate: Your usual rate. The candidates are then 1/4, 1/2, 1, 2 and 4 times it.
        rates: The candidates, in place of `learning_rate`. By default, five from 3e-4 to 3e-2.
        collate_fn: Makes a batch in one of the forms of `dataset`'s items from a list of items.
        validation_collate_fn: Replaces it for `validation`, as one that augments requires.
        metric: Maps the logits and the targets of all validation rows, on the CPU, to a number. It then
            replaces the loss in selecting rates and in speed-ups. Sequences are padded with -100.
        greater_is_better: Whether a greater `metric` is better.
        seeds: The number of reported runs per sampler.
        check: Whether to compare a sample of `dataset` with the index, as `Loader` does.

    Returns:
        A `Comparison`, with each sampler's curves and speed-ups. It prints as a table, and `plot(path)`
        draws the validation losses.

    Raises:
        InputError: If an argument is invalid, or `dataset` is not aligned with `index`.

    Example:
        ```python
        print(compare(model, loss_fn, (X, y), index, validation=(X_val, y_val), steps=200))
        ```
    """
    if loss is None and not hasattr(model, "config"):
        raise InputError("loss=None needs a Hugging Face model: pass a loss that returns one value per row")
    experiment = Experiment(
        model=model,
        loss=loss,
        dataset=dataset,
        index=index,
        validation=validation,
        batch_size=batch_size,
        optimizer=optimizer,
        collate_fn=collate_fn,
        validation_collate_fn=validation_collate_fn or collate_fn,
        metric=metric,
    )
    experiment.make_objective(model, dataset, collate_fn).check_index(index, check_sample=check)
    step_count = check_integer("steps", steps, 1)
    budget_steps = {
        math.ceil(step_count * check_number("each of budgets", budget, 0, inclusive=False))
        for budget in budgets
    }
    if samplers is None:
        samplers = {
            "uniform": UniformSampler,
            "stratified": StratifiedSampler,
            "adaptive": partial(AdaptiveSampler, steps=step_count),
            "typicality": TypicalitySampler,
        }
    for name, make_sampler in samplers.items():
        _check_factory(f"samplers[{name!r}]", make_sampler, experiment)
    _check_factory("baseline", baseline, experiment)
    tune_and_train = partial(
        _tune_and_train,
        experiment,
        _get_candidate_rates(learning_rate, rates),
        check_integer("seeds", seeds, 1),
        greater_is_better=check_flag("greater_is_better", greater_is_better),
    )

    checkpoints = sorted(
        {math.ceil(step_count * number / CHECKPOINT_COUNT) for number in range(1, CHECKPOINT_COUNT + 1)}
    )
    results = {name: tune_and_train(make_sampler, checkpoints) for name, make_sampler in samplers.items()}
    contenders = [name for name in samplers if samplers[name] is not baseline and budget_steps]
    baselines = {}
    for count in sorted(budget_steps | {step_count}) if contenders else ():
        finished = (results[name] for name in samplers if samplers[name] is baseline and count == step_count)
        baseline_runs = next(finished, None) or tune_and_train(baseline, [count])
        baselines[count / step_count] = baseline_runs.measurements
    speedups = {name: estimate_speedups(results[name].measurements, baselines) for name in contenders}
    return Comparison(
        steps=checkpoints,
        samplers={name: result.runs for name, result in results.items()},
        metrics={name: result.metrics for name, result in results.items() if metric is not None},
        seconds={name: result.measurements.seconds for name, result in results.items()},
        step_speedups={name: in_steps for name, (in_steps, _) in speedups.items()},
        time_speedups={name: in_seconds for name, (_, in_seconds) in speedups.items()},
    )


def _check_factory(name: str, make_sampler: SamplerFactory, experiment: Experiment) -> None:
    if not callable(make_sampler):
        raise InputError(
            f"{name} must be a sampler class or a function of (index, batch_size, seed), "
            f"not a {type(make_sampler).__name__} instance"
        )
    make_sampler(experiment.index, experiment.batch_size, 0)  # raise for invalid arguments before training


def _get_candidate_rates(learning_rate: float | None, rates: Sequence[float] | None) -> list[float]:
    if learning_rate is not None:
        if rates is not None:
            raise InputError("pass either learning_rate or rates, since each sets the candidate rates")
        center = check_number("learning_rate", learning_rate, 0, inclusive=False)
        return [center * factor for factor in RATE_FACTORS]
    rates = DEFAULT_RATES if rates is None else rates
    if not len(rates):
        raise InputError("rates must contain at least one learning rate")
    return sorted(check_number("each of rates", rate, 0, inclusive=False) for rate in rates)


def _tune_and_train(
    experiment: Experiment,
    rates: list[float],
    seed_count: int,
    make_sampler: SamplerFactory,
    checkpoints: list[int],
    *,
    greater_is_better: bool,
) -> _TunedRuns:
    """Select the best of `rates` on an unreported seed, and train with it on each reported seed."""

    def get_final_scores(results: list[RunResult]) -> Array:
        """Lower is better, and a diverged run scores infinity."""
        scores = losses = np.array([result.losses[-1] for result in results])
        if experiment.metric is not None:
            scores = np.array([result.metrics[-1] for result in results]) * (-1 if greater_is_better else 1)
        return np.where(np.isfinite(losses) & np.isfinite(scores), scores, np.inf)

    # A single rate needs no tuning, but one step keeps torch's slow first calls out of the timed runs.
    tuning_steps = checkpoints[-1] if len(rates) > 1 else 1
    trials = [experiment.train_copy(make_sampler, rate, seed_count, [tuning_steps]) for rate in rates]
    # The loss breaks the ties of a metric.
    best = int(np.lexsort(np.array([[trial.losses[-1] for trial in trials], get_final_scores(trials)]))[0])
    is_at_boundary = len(rates) > 1 and best in (0, len(rates) - 1)
    results = [
        experiment.train_copy(make_sampler, rates[best], seed, checkpoints) for seed in range(seed_count)
    ]
    losses, metrics, seconds = map(np.array, zip(*results, strict=True))
    runs = SamplerRuns(rates[best], is_at_boundary, losses)
    return _TunedRuns(runs, metrics, Measurements(get_final_scores(results), seconds))
