"""Sampling without replacement, generalized to rates that differ between rows and change over time.

Independent rounds would draw some rows twice before they draw others once, which shuffling never does.
Instead, each row runs through cycles. Its phase advances at its rate, and it is drawn once per cycle, at a
uniformly distributed phase. A draw has the weight 1 / rate, so every row's expected weight per unit of time
is 1. With equal rates, a cycle is an epoch of shuffling.

That holds only if the rate does not depend on whether the cycle's draw has occurred. A draw reveals the row's
loss, so the planner withholds that loss from the row's own prediction until the cycle ends.
"""

from collections.abc import Callable

import numpy as np

from typicality.core.types import Array
from typicality.samplers.sequences import sample_systematic

RELATIVE_TOLERANCE = 1e-4  # of the expected number of draws in a round
MAX_ITERATIONS = 50
PHASE_TOLERANCE = 1e-5


def draw_next_rows(
    clocks: Array, rows: Array, rates: Array, draw_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Advance the clocks of `rows` by `draw_count` draws, and return the drawn rows and their weights.

    Args:
        clocks: Per row of the dataset, its phase from 0 to 1, minus 1 if its cycle's draw has occurred. It is
            updated in place.
        rows: The rows to draw from, in the order along which the draws are stratified.
        rates: The rate of each row of the dataset.
        draw_count: The number of draws.
        rng: The source of the systematic sample's offset.

    Returns:
        The drawn rows in the order of `rows`, and their weights. Each row's expected total weight is
        `draw_count / sum(rates[rows])`, as in `sample_weighted_rows`.
    """
    if not draw_count:
        return rows[:0], rates[:0]
    rates = rates.take(rows)
    phases = clocks.take(rows)
    hazards = rates / np.maximum(1 - phases.clip(min=0), np.float32(1e-6))

    def compute_expected_draws(duration: float) -> Array:
        draws = rates * np.float32(duration)
        draws += phases
        # Within the current cycle, condition on the draw not having occurred yet.
        np.minimum(draws, hazards * np.float32(duration), out=draws, where=draws < 1)
        return draws.clip(min=0, out=draws)

    mean_duration = draw_count / float(rates.sum(dtype=np.float64))
    duration = _solve_increasing(
        lambda duration: float(compute_expected_draws(duration).sum(dtype=np.float64)) / draw_count,
        mean_duration,
    )
    expected_draws = compute_expected_draws(duration)
    positions = sample_systematic(np.arange(len(rows)), expected_draws, draw_count, rng.random())
    phases += rates * np.float32(duration)
    np.subtract.at(phases, positions, np.float32(1))
    # A small group's round often ends exactly with a cycle. Rounding must not decide on which side.
    phases[np.abs(phases) < PHASE_TOLERANCE] = 0
    clocks[rows] = phases
    return rows.take(positions), np.float32(mean_duration / duration) / rates.take(positions)


def _solve_increasing(function: Callable[[float], float], start: float) -> float:
    """Return the x at which `function` is 1, by secant steps that stay within a bracket. It is 0 at 0."""
    low, high = 0.0, np.inf
    previous_x = previous_y = 0.0
    x = start
    for _ in range(MAX_ITERATIONS):
        y = function(x)
        if abs(y - 1) < RELATIVE_TOLERANCE:
            break
        low, high = (x, high) if y < 1 else (low, x)
        next_x = x + (1 - y) * (x - previous_x) / (y - previous_y) if y != previous_y else np.inf
        previous_x, previous_y = x, y
        x = next_x if low < next_x < high else min(2 * x, (low + high) / 2)
    return x
