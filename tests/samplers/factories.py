"""Synthetic indexes, so that sampler tests need no build."""

import numpy as np

from typicality import Index
from typicality.index.stratification import compute_sampling_arrays


def make_index(rows=200, gamma=0.5, seed=0, labels=None, line=None):
    """Return an index of points on a line, whose coordinates are `line` or else random."""
    rng = np.random.default_rng(seed)
    density = rng.random(rows)
    line = rng.random(rows) if line is None else line
    by_density = np.argsort(-density)
    high_count = round(gamma * rows)
    arrays = {
        "density": density,
        "high": np.sort(by_density[:high_count]),
        "low": np.sort(by_density[high_count:]),
    }
    order = np.argsort(line, kind="stable")
    arrays["feature_order"] = order.astype(np.int32)
    offsets = np.array([sign * distance for distance in range(1, 9) for sign in (1, -1)])[: min(15, rows - 1)]
    arrays["neighbours"] = order[(np.argsort(order)[:, None] + offsets) % rows].astype(np.int32)
    arrays["embedding"] = np.column_stack([line, density]).astype(np.float32)
    if labels is not None:
        arrays["labels"] = labels
    sampling_arrays, metadata = compute_sampling_arrays(order, arrays["neighbours"], labels)
    return Index("handmade", arrays | sampling_arrays, {"guide": metadata})


def collect_batches(sampler, epochs):
    """Return the indices and weights of `epochs`, each of shape (batch_count, batch_size)."""
    batches = [batch for epoch in epochs for batch in sampler.batches(epoch)]
    return np.array([b.indices for b in batches]), np.array([b.weights for b in batches])
