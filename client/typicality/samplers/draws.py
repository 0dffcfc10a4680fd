"""Random numbers that are uniform for each draw of a row, and spread evenly over its successive draws."""

from typing import NamedTuple

import numpy as np

from typicality.core.types import Array
from typicality.core.validation import check_integer

# The golden ratio, and the square roots that beside it and a flip spread the first 3 to 48 points best.
POINT_INCREMENTS = np.sqrt([1.25, 53, 59, 52]) - [0.5, 7, 7, 7]


class Draws(NamedTuple):
    """The rows of a batch, and how often each was drawn before.

    A row's numbers are a random point that depends on the seed, the row and the stream, plus a fixed
    increment per draw, modulo 1. Different rows and different streams are independent.

    Attributes:
        seed: The sampler's seed.
        indices: The row indices.
        counts: Each row's number of earlier draws.

    Example:
        is_flipped = rows.draws.generate_alternating(stream=0) < 0.5
    """

    seed: int
    indices: Array
    counts: Array

    def generate_alternating(self, stream: int, probability: float = 0.5) -> Array:
        """Return a number in [0, 1) per row, which is below `probability` at evenly spaced draws."""
        return self._generate_sequence(stream, np.array([probability]))[:, 0]

    def generate_points(self, stream: int, dimension_count: int) -> Array:
        """Return a point of the unit cube per row. A row's successive points have low discrepancy.

        `dimension_count` is at most 4. For more dimensions, use another stream.
        """
        check_integer("dimension_count", dimension_count, 1, len(POINT_INCREMENTS))
        return self._generate_sequence(stream, POINT_INCREMENTS[:dimension_count])

    def _generate_sequence(self, stream: int, increments: Array) -> Array:
        keys = np.random.SeedSequence([self.seed, stream]).generate_state(len(increments), np.uint64)
        origins = _hash_to_unit_interval(self.indices.astype(np.uint64)[:, None], keys)
        points: Array = (origins + self.counts[:, None] * increments) % 1
        return points


def _hash_to_unit_interval(counters: Array, keys: Array) -> Array:
    """Return output `counters` of the SplitMix64 generators seeded by `keys`."""
    bits = keys + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    values: Array = ((bits ^ (bits >> 31)) >> 11) * 2.0**-53
    return values


def count_earlier_occurrences(values: Array) -> Array:
    """Return, for each element of `values`, the number of equal elements before it."""
    order = np.argsort(values, kind="stable")
    sorted_values = values.take(order)
    counts = np.empty(len(values), np.int32)
    counts[order] = np.arange(len(values)) - np.searchsorted(sorted_values, sorted_values)
    return counts
