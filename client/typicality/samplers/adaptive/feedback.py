"""The queue of losses that training has reported and the planner has not yet used."""

import sys
from collections import deque
from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.samplers.adaptive.outputs import SUMMARY_WIDTH


class FeedbackBatch(NamedTuple):
    """Parallel arrays of global steps, row indices and scores, in training order.

    Attributes:
        outputs: The result of `summarize_logits`, with NaN for steps without logits, or None if none had any.
    """

    steps: Array
    rows: Array
    scores: Array
    outputs: Array | None = None

    def select_rows(self, mask: Array) -> FeedbackBatch:
        outputs = None if self.outputs is None else self.outputs[mask]
        return FeedbackBatch(self.steps[mask], self.rows[mask], self.scores[mask], outputs)

    def get_arrays(self) -> dict[str, Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}


class FeedbackQueue:
    """A queue of each step's feedback. Tensors stay on their device until they are dequeued."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._entries: deque[tuple[int, Any, Any, Any]] = deque()

    def validate_and_copy(self, indices: Any, scores: Any) -> tuple[Any, Any]:
        """Return validated copies for `enqueue`, since the caller may modify its arrays later."""
        indices = _copy_values(indices, "indices", "iu")
        scores = _copy_values(scores, "losses", "biuf")
        if scores.ndim == 2 and scores.shape[1] == 1:
            scores = scores[:, 0]
        if indices.ndim != 1 or tuple(scores.shape) != tuple(indices.shape):
            raise InputError(
                f"update takes one loss per row, but got indices of shape {tuple(indices.shape)} and losses "
                f'of shape {tuple(scores.shape)}: compute the loss with reduction="none"'
            )
        if isinstance(indices, np.ndarray):
            self._check_row_range(indices)
        return indices, scores

    def enqueue(self, step: int, indices: Any, scores: Any, outputs: Any) -> None:
        self._entries.append((step, indices, scores, outputs))

    def dequeue_before(self, step: int) -> FeedbackBatch:
        """Remove and return the feedback of the steps before `step`."""
        entries = []
        while self._entries and self._entries[0][0] < step:
            entries.append(self._entries.popleft())
        return self._concatenate_entries(entries)

    def peek_all(self) -> FeedbackBatch:
        """Return all queued feedback without removing it."""
        return self._concatenate_entries(list(self._entries))

    def replace_all(self, feedback: FeedbackBatch) -> None:
        """Replace the queue's contents with `feedback`."""
        self._entries.clear()
        steps, starts = np.unique(feedback.steps, return_index=True)
        rows = np.split(feedback.rows, starts[1:])
        scores = np.split(feedback.scores, starts[1:])
        outputs: Iterable[Array | None] = repeat(None)
        if feedback.outputs is not None:
            outputs = np.split(feedback.outputs.reshape(-1, SUMMARY_WIDTH), starts[1:])
        self._entries.extend(zip(steps.tolist(), rows, scores, outputs, strict=False))

    def _concatenate_entries(self, entries: list[tuple[int, Any, Any, Any]]) -> FeedbackBatch:
        if not entries:
            return FeedbackBatch(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
        steps, indices, scores, outputs = zip(*entries, strict=True)
        rows = self._check_row_range(concatenate_to_numpy(indices, "int64"))
        sizes = [len(part) for part in indices]
        row_outputs = None
        if reported := tuple(part for part in outputs if part is not None):
            row_outputs = np.full((len(rows), SUMMARY_WIDTH), np.nan, np.float32)
            is_reported = np.repeat([part is not None for part in outputs], sizes)
            row_outputs[is_reported] = concatenate_to_numpy(reported, "float32")
        return FeedbackBatch(
            np.repeat(steps, sizes), rows, concatenate_to_numpy(scores, "float32"), row_outputs
        )

    def _check_row_range(self, rows: Array) -> Array:
        if len(rows) and rows.astype(np.uint64).max() >= self._row_count:
            raise InputError(f"update takes row indices from 0 to {self._row_count - 1}: pass batch.indices")
        return rows


def _copy_values(values: Any, name: str, allowed_kinds: str) -> Any:
    if hasattr(values, "detach"):  # torch
        return values.detach().clone()
    if hasattr(values, "block_until_ready"):  # JAX, whose arrays are immutable
        return values
    array = np.array(values)
    if array.size and array.dtype.kind not in allowed_kinds:
        raise InputError(f"update cannot use {name} of dtype {array.dtype}")
    return array


def concatenate_to_numpy(parts: tuple[Any, ...], dtype: str) -> Array:
    """Concatenate arrays or tensors into one numpy array."""
    if any(hasattr(part, "detach") for part in parts):
        torch = sys.modules["torch"]  # already imported, since a part is a tensor
        device = next(part.device for part in parts if hasattr(part, "detach"))
        concatenated = torch.cat([torch.as_tensor(part, device=device) for part in parts])
        parts = (
            concatenated.detach().to(getattr(torch, dtype)).cpu().numpy(),
        )  # a single device synchronization
    with np.errstate(over="ignore"):
        return np.concatenate(parts, dtype=dtype, casting="unsafe")
