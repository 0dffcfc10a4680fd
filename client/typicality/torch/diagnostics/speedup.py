"""Estimate how much more training a baseline needs to match a sampler's final score."""

import math
from typing import NamedTuple, Self

import numpy as np

from typicality.core.types import Array

CONFIDENCE = 0.9
SIMULATION_COUNT = 4000


class Speedup(NamedTuple):
    """The baseline's cost to reach a sampler's final score, divided by the sampler's cost.

    Attributes:
        estimate: The ratio at the mean scores, clipped to the range of the baseline's budgets.
        low: The lower end of a 90% interval over seeds, or 0 if it is below that range.
        high: Its upper end, or infinity if it is above that range.
        relation: "<" or ">" if `estimate` was clipped, so that it is a bound. Otherwise "=".
    """

    estimate: float
    low: float
    high: float
    relation: str

    def __str__(self) -> str:
        prefix = "" if self.relation == "=" else f"{self.relation} "
        return f"{prefix}{self.estimate:.2f} ({self.low:.2f} to {self.high:.2f})"


class Measurements(NamedTuple):
    """Each seed's final score, for which lower is better, and its training time in seconds."""

    scores: Array
    seconds: Array

    def simulate_means(self, rng: np.random.Generator) -> Self:
        """Return the sample means, followed by draws from the t distributions of the true means."""
        scores = _simulate_mean(self.scores, rng)
        log_seconds = _simulate_mean(np.log(self.seconds), rng)
        return type(self)(scores, np.exp(log_seconds.clip(-50, 50)))  # the tails would overflow


def estimate_speedups(sampler: Measurements, baselines: dict[float, Measurements]) -> tuple[Speedup, Speedup]:
    """Return the speed-ups in steps and in seconds.

    `baselines` maps each budget, as a multiple of the sampler's steps, to its runs. It must contain 1.
    """
    rng = np.random.default_rng(0)
    budgets = np.array(sorted(baselines))
    means = sampler.simulate_means(rng)
    baseline_means = {budget: baselines[budget].simulate_means(rng) for budget in budgets}
    curves = np.column_stack([baseline_means[budget].scores for budget in budgets])
    ratios = _interpolate_budgets(budgets, curves, means.scores)
    time_ratios = baseline_means[1].seconds / means.seconds
    has_variance = len(sampler.scores) > 1
    return (
        _summarize_ratios(ratios, np.ones(len(ratios)), budgets, has_variance=has_variance),
        _summarize_ratios(ratios, time_ratios, budgets, has_variance=has_variance),
    )


def _simulate_mean(values: Array, rng: np.random.Generator) -> Array:
    """A bootstrap would understate the error of so few values. A diverged run makes the mean infinite."""
    if not np.isfinite(values).all():
        return np.full(SIMULATION_COUNT + 1, np.inf)
    means = np.full(SIMULATION_COUNT + 1, values.mean())
    if len(values) > 1:
        standard_error = values.std(ddof=1) / math.sqrt(len(values))
        means[1:] += standard_error * rng.standard_t(len(values) - 1, SIMULATION_COUNT)
    return means


def _interpolate_budgets(budgets: Array, curves: Array, targets: Array) -> Array:
    """Return the budget at which each curve first reaches its target: 0 or infinity if outside `budgets`."""
    ratios = np.full(len(targets), np.inf)
    for upper in range(len(budgets) - 1, 0, -1):
        before, after = curves[:, upper - 1], curves[:, upper]
        with np.errstate(divide="ignore", invalid="ignore"):
            fractions = np.nan_to_num((targets - after) / (before - after)).clip(0, 1)
        interpolated = budgets[upper] * (budgets[upper - 1] / budgets[upper]) ** fractions
        ratios = np.where(after <= targets, interpolated, ratios)
    ratios[curves[:, 0] == targets] = budgets[0]
    ratios[curves[:, 0] < targets] = 0
    # A metric such as accuracy can saturate at every budget, which is no evidence for either sampler.
    ratios[(curves == targets[:, None]).all(axis=1)] = 1
    return ratios


def _summarize_ratios(ratios: Array, factors: Array, budgets: Array, *, has_variance: bool) -> Speedup:
    """Summarize `ratios * factors`, whose first element is the estimate and the rest its distribution."""
    relation = "<" if ratios[0] < budgets[0] else ">" if ratios[0] > budgets[-1] else "="
    estimate = float(np.clip(ratios[0], budgets[0], budgets[-1]) * factors[0])
    if not has_variance:
        return Speedup(estimate, 0.0, math.inf, relation)
    tail = (1 - CONFIDENCE) / 2
    # A ratio outside the budgets is known only to be beyond the nearest one.
    low = np.quantile(np.minimum(ratios, budgets[-1]) * factors, tail, method="lower")
    high = np.quantile(np.maximum(ratios, budgets[0]) * factors, 1 - tail, method="higher")
    return Speedup(estimate, float(low), float(high), relation)
