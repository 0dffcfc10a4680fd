"""Reduce a batch's logits to a few numbers per row, on their own device and without synchronizing."""

import sys
from typing import Any

import numpy as np

from typicality.errors import InputError

# The two largest probabilities, then their classes. With one output per row, that output and then NaN.
SUMMARY_WIDTH = 4


def summarize_logits(logits: Any, row_count: int) -> Any:
    """Return a new float32 array or tensor of shape (row_count, SUMMARY_WIDTH).

    Raises:
        InputError: Unless `logits` has the shape (row_count,) or (row_count, output_count).
    """
    is_tensor = hasattr(logits, "detach")
    if not is_tensor and not hasattr(logits, "block_until_ready"):  # neither torch nor JAX
        logits = np.asarray(logits)
        if logits.dtype.kind not in "iuf":
            raise InputError(f"logits must be numbers, not {logits.dtype}")
    shape = tuple(logits.shape)
    if len(shape) not in (1, 2) or shape[0] != row_count or 0 in shape[1:]:
        raise InputError(
            f"logits must have the shape ({row_count}, class_count), with one row per row of the batch, "
            f"not {shape}. For a loss per token, omit logits"
        )
    if is_tensor:
        return _summarize_tensor(logits.detach().float())
    xp = logits.__array_namespace__()
    return _summarize_array(xp.asarray(logits, dtype=xp.float32), xp)


def _summarize_tensor(logits: Any) -> Any:
    torch = sys.modules["torch"]
    if logits.ndim == 1 or logits.shape[1] == 1:
        return torch.nn.functional.pad(logits.reshape(-1, 1), (0, SUMMARY_WIDTH - 1), value=torch.nan)
    probabilities, classes = logits.softmax(1).topk(2)
    return torch.cat([probabilities, classes], 1)


def _summarize_array(logits: Any, xp: Any) -> Any:
    if logits.ndim == 1 or logits.shape[1] == 1:
        return xp.pad(logits.reshape(-1, 1), ((0, 0), (0, SUMMARY_WIDTH - 1)), constant_values=xp.nan)
    classes = xp.argpartition(-logits, 1, axis=1)[:, :2]
    top_logits = logits[xp.arange(len(logits))[:, None], classes]
    maximum = top_logits[:, :1]
    with np.errstate(invalid="ignore"):  # infinite logits give NaN, which the planner ignores
        probabilities = xp.exp(top_logits - maximum) / xp.exp(logits - maximum).sum(axis=1, keepdims=True)
    return xp.concatenate([probabilities, classes], axis=1, dtype=xp.float32)
