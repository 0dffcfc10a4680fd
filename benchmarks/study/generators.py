"""Generated classification data whose labels are all correct, but disagree with their neighbours'."""

import numpy as np

from typicality.core.types import Array


def generate_two_segments(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Two equal segments convert at 20% and 80%. The last column is the segment; four are noise."""
    segment = rng.random(row_count) < 0.5
    labels = rng.random(row_count) < np.where(segment, 0.8, 0.2)
    return np.column_stack([rng.normal(size=(row_count, 4)), segment]), labels.astype(np.int64)


def generate_subgroup(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Two clusters in 128 columns give the label, reversed in the 5% of rows that the last column marks."""
    cluster = rng.integers(2, size=row_count)
    features = rng.normal(size=(row_count, 128)) + 0.4 * rng.normal(size=(2, 128))[cluster]
    in_subgroup = rng.random(row_count) < 0.05
    return np.column_stack([features, in_subgroup]), cluster ^ in_subgroup


GENERATORS = {"two_segments": generate_two_segments, "subgroup": generate_subgroup}
