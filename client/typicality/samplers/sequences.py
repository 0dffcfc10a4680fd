"""Low-discrepancy sequences: any run of consecutive elements covers the range evenly."""

import math
from functools import lru_cache

import numpy as np

from typicality.core.types import Array

INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# Rows per chunk. Temporaries of a whole dataset's length cost more in page faults than in arithmetic.
CHUNK_ROWS = 1 << 15


def generate_stride_permutation(count: int, origin: int, start: int, stop: int) -> Array:
    """Return elements `start` to `stop` of the permutation t -> (origin + t * stride) mod count.

    With a stride near count / golden ratio, any m consecutive elements leave gaps of about count / m.
    If `origin` is uniformly distributed, so is each element.
    """
    first_position = np.uint64((origin + start * choose_stride(count)) % count)
    positions: Array = _compute_stride_multiples(count, stop - start) + first_position
    # Faster than %. The subtraction is unsigned, so a value below `count` wraps to a larger one.
    return np.minimum(positions, positions - np.uint64(count), out=positions).view(np.int64)


@lru_cache(maxsize=64)
def choose_stride(count: int) -> int:
    """Return the stride, coprime to `count`, for which stride / count is furthest from simple fractions."""
    center = round(count * INVERSE_GOLDEN_RATIO)
    candidates = sorted(range(max(1, center - 100), center + 101), key=lambda stride: abs(stride - center))
    coprimes = (stride for stride in candidates if math.gcd(stride, count) == 1)
    return min(coprimes, key=lambda stride: _sum_squared_quotients(stride, count))


def _sum_squared_quotients(numerator: int, denominator: int) -> int:
    """Sum the squared terms of the continued fraction. A large term means clustering at some scale."""
    total = 0
    while numerator > 1:
        quotient, remainder = divmod(denominator, numerator)
        total += quotient * quotient
        numerator, denominator = remainder, numerator
    return total + (denominator - 1) ** 2


@lru_cache(maxsize=4)
def _compute_stride_multiples(count: int, length: int) -> Array:
    return np.arange(length, dtype=np.uint64) * np.uint64(choose_stride(count)) % np.uint64(count)


def sample_systematic(order: Array, rates: Array, draw_count: int, offset: float) -> Array:
    """Draw `draw_count` rows at equal intervals along `order`, shifted by `offset` in [0, 1).

    Row i is drawn draw_count * rates[i] / sum(rates) times in expectation, and always that number rounded
    up or down.
    """
    scale = draw_count / rates.sum(dtype=np.float64)
    drawn_rows = np.empty(draw_count, np.int64)
    drawn_count = 0
    for start in range(0, len(order), CHUNK_ROWS):
        rows = order[start : start + CHUNK_ROWS]
        interval_ends = np.cumsum(rates.take(rows, mode="wrap") * scale) + offset
        # The number of this chunk's draws that fall at or before each row.
        cumulative_draws = np.minimum(interval_ends.astype(np.intp), draw_count - drawn_count)
        if start + CHUNK_ROWS >= len(order):
            cumulative_draws[-1] = draw_count - drawn_count  # regardless of rounding error
        chunk_draw_count = cumulative_draws[-1]
        positions = np.cumsum(np.bincount(cumulative_draws)[:chunk_draw_count])
        drawn_rows[drawn_count : drawn_count + chunk_draw_count] = rows.take(positions)
        drawn_count += chunk_draw_count
        offset = max(interval_ends[-1] - chunk_draw_count, 0)
    return drawn_rows


def sample_weighted_rows(
    rows: Array, rates: Array, draw_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return a systematic sample along `rows`, and the weights 1 / rate. `rates` is indexed by row."""
    row_rates = rates.take(rows)
    positions = sample_systematic(np.arange(len(rows)), row_rates, draw_count, rng.random())
    return rows.take(positions), 1 / row_rates.take(positions)


def invert_permutation(permutation: Array) -> Array:
    """Return the position of each value in `permutation`, as int32."""
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse
