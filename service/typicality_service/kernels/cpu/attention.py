"""Multi-head self-attention over concatenated sequences, without padding.

A panel has one query per SIMD lane, so the softmax needs no operation across lanes.
"""

from typing import Any

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel
from typicality_service.kernels.cpu.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_row,
    select_larger,
    store_row,
)

TILE_ROWS = 4  # of a product; their accumulators hide the latency of a multiply-add
MIN_LOGIT = -20.0  # relative to the query's largest


@compile_kernel
def apply_attention(projections: Array, offsets: Array, out: Array) -> None:
    """Write `softmax(queries @ keys.T) @ values` for each head and each sequence to `out`.

    Args:
        projections: The queries, keys and values, of shape (token_count, 3, head_count, head_width).
        offsets: Sequence i has the tokens from `offsets[i]` up to `offsets[i + 1]`.
        out: Of shape (token_count, head_count, head_width). `head_width` must be a multiple of TILE_ROWS.
    """
    token_count, head_count, head_width = out.shape
    # Rows and lanes past a sequence's end hold earlier values, whose results are ignored.
    keys = np.zeros((token_count + TILE_ROWS, head_width), np.float32)
    values = np.empty_like(keys)
    queries = np.zeros((head_width, LANE_COUNT), np.float32)
    weights = np.empty((len(keys), LANE_COUNT), np.float32)
    attended = np.empty_like(queries)
    for sequence in range(len(offsets) - 1):
        start, stop = offsets[sequence], offsets[sequence + 1]
        length = stop - start
        padded_keys, transposed_values = keys[: length + -length % TILE_ROWS], values[:length].T
        for head in range(head_count):
            for token in range(length):
                for i in range(head_width):
                    keys[token, i] = projections[start + token, 1, head, i]
                    values[token, i] = projections[start + token, 2, head, i]
            for first in range(start, stop, LANE_COUNT):
                query_count = min(LANE_COUNT, stop - first)
                for lane in range(query_count):
                    for i in range(head_width):
                        queries[i, lane] = projections[first + lane, 0, head, i]
                _multiply_panel(padded_keys, queries, weights)
                factors = broadcast_scalar(1) / _exponentiate_logits(weights, length)
                _multiply_panel(transposed_values, weights, attended)
                for i in range(head_width):
                    store_row(attended, i, load_row(attended, i) * factors)
                for lane in range(query_count):
                    for i in range(head_width):
                        out[first + lane, head, i] = attended[i, lane]


@compile_kernel
def _multiply_panel(matrix: Array, panel: Array, out: Array) -> None:
    """Write `matrix @ panel` to `out`. `len(matrix)` must be a multiple of TILE_ROWS."""
    for tile in range(len(matrix) // TILE_ROWS):
        row = tile * TILE_ROWS
        sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0)
        for column in range(matrix.shape[1]):
            vector = load_row(panel, column)
            sum0 += broadcast_scalar(matrix[row, column]) * vector
            sum1 += broadcast_scalar(matrix[row + 1, column]) * vector
            sum2 += broadcast_scalar(matrix[row + 2, column]) * vector
            sum3 += broadcast_scalar(matrix[row + 3, column]) * vector
        store_row(out, row, sum0)
        store_row(out, row + 1, sum1)
        store_row(out, row + 2, sum2)
        store_row(out, row + 3, sum3)


@compile_kernel
def _exponentiate_logits(logits: Array, row_count: int) -> Any:
    """Replace the first rows of a panel with `exp(logit - its lane's maximum)`, and return their sum."""
    largest = load_row(logits, 0)
    for row in range(row_count):
        largest = select_larger(largest, load_row(logits, row))
    one = broadcast_scalar(1)
    total = broadcast_scalar(0)
    for row in range(row_count):
        # exp(x) is exp(x / 32) ** 32, and a cubic approximates exp(x / 32).
        x = select_larger(load_row(logits, row) - largest, broadcast_scalar(MIN_LOGIT))
        power = broadcast_scalar(1 / (2 * 32**2)) + x * broadcast_scalar(1 / (6 * 32**3))
        power = one + x * (broadcast_scalar(1 / 32) + x * power)
        for _ in range(5):
            power *= power
        store_row(logits, row, power)
        total += power
    return total
