"""Statistics of the batches that a sampler has drawn, at the cost of one assignment per step."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from typicality.core.types import Array
from typicality.samplers.batch import Block

MAX_RECENT_BATCHES = 100


class DrawStatistics:
    """Follows a sampler through its blocks.

    Attributes:
        is_drawn: Whether each row was drawn, as of the last call of a method.
        stop: The position in the current block after the last batch drawn.
    """

    def __init__(self, row_count: int) -> None:
        self.is_drawn = np.zeros(row_count, bool)
        self.stop = 0
        self._marked_stop = 0  # `is_drawn` has the current block's rows before this position
        self._block: Block | None = None
        self._bounds: Sequence[int] | Array = ()

    def start_block(self, block: Block, bounds: Sequence[int] | Array) -> None:
        """Record that the next batches are the parts of `block` between consecutive `bounds`."""
        self._mark_drawn_rows()
        self._block = block
        self._bounds = bounds
        self.stop = self._marked_stop = bounds[0]

    def compute_metrics(self, batch_size: int, lengths: Array | None) -> dict[str, float]:
        self._mark_drawn_rows()
        metrics: dict[str, Any] = {
            "coverage": np.count_nonzero(self.is_drawn) / len(self.is_drawn),
            "effective_sample_size": batch_size,
        }
        if lengths is not None:
            metrics["padding"] = 0
        if self._block is not None:
            batch_count = bisect_left(self._bounds, self.stop)
            starts = np.asarray(self._bounds[max(batch_count - MAX_RECENT_BATCHES, 0) : batch_count])
            recent = slice(starts[0], self.stop)
            weights = self._block.weights[recent].astype(np.float64)
            # Not a dot product, which would wake the BLAS threads to spin beside the training step.
            metrics["effective_sample_size"] = weights.sum() ** 2 / np.square(weights).sum() / len(starts)
            if lengths is not None:
                row_lengths = lengths.take(self._block.indices[recent]).astype(np.int64)
                starts = starts - starts[0]
                padded_count = np.maximum.reduceat(row_lengths, starts) @ np.diff(starts, append=len(weights))
                metrics["padding"] = (padded_count - row_lengths.sum()) / max(padded_count, 1)
        return {name: float(value) for name, value in metrics.items()}

    def _mark_drawn_rows(self) -> None:
        if self._block is not None:
            self.is_drawn[self._block.indices[self._marked_stop : self.stop]] = True
            self._marked_stop = self.stop


def prefix_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return a sampler's `metrics` under the names that the adapters log."""
    return {f"sampler/{name}": value for name, value in metrics.items()}
