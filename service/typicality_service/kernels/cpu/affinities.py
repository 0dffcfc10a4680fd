"""Gaussian affinities of a given perplexity."""

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.base import Affinities
from typicality_service.kernels.cpu.jit import compile_kernel

f32 = np.float32


@compile_kernel
def _exp_negative(x: np.float32) -> np.float32:
    """Approximate exp(-x) for x >= 0 by a Taylor series to the 32nd power. Unlike libm's, it vectorizes."""
    t = min(x, f32(40)) * f32(1 / 32)
    series = f32(1) + t * (
        f32(1) + t * (f32(1 / 2) + t * (f32(1 / 6) + t * (f32(1 / 24) + t * f32(1 / 120))))
    )
    return (f32(1) / series) ** 32


@compile_kernel
def calibrate_affinities(squared_distances: Array, perplexity: float, out: Array) -> None:
    """Solve for each row's log precision by Newton's method, with bisection as the safeguard."""
    k = squared_distances.shape[1]
    shifted = np.empty(k, np.float32)
    target_entropy = np.log(perplexity)
    for i in range(len(squared_distances)):
        weights = out[i]
        for j in range(k):
            shifted[j] = squared_distances[i, j] - squared_distances[i, 0]
        scale = shifted[min(int(perplexity), k - 1)]
        scale = max(scale if scale > 0 else shifted[k - 1], f32(1e-30))
        log_precision = 1.0
        low, high = -40.0, 40.0
        for _ in range(40):
            precision = f32(min(np.exp(log_precision) / scale, 1e38))
            total, first_moment, second_moment = f32(0), f32(0), f32(0)
            for j in range(k):
                x = min(shifted[j] * precision, f32(40))
                weight = _exp_negative(x)
                weights[j] = weight
                total += weight
                first_moment += weight * x
                second_moment += weight * x * x
            mean = first_moment / total
            entropy_error = np.log(total) + mean - target_entropy
            if abs(entropy_error) < 1e-4:
                break
            if entropy_error > 0:
                low = log_precision
            else:
                high = log_precision
            # The entropy's derivative with respect to the log precision is minus the variance of x.
            variance = max(second_moment / total - mean * mean, 1e-9)
            log_precision += min(max(entropy_error / variance, -3.0), 3.0)
            if not low < log_precision < high:
                log_precision = (low + high) / 2
        for j in range(k):
            weights[j] /= total


@compile_kernel
def _add_in_degrees(indices: Array, out_degrees: Array, degrees: Array) -> None:
    for i in range(len(out_degrees)):
        for j in range(out_degrees[i]):
            degrees[indices[i, j]] += 1


@compile_kernel
def _write_symmetric_entries(
    indices: Array, weights: Array, out_degrees: Array, cursors: Array, columns: Array, values: Array
) -> None:
    """Write half of each normalized weight to its row, and half to its neighbour's row.

    `cursors` holds each row's start on entry, and its end on return.
    """
    for i in range(len(out_degrees)):
        total = f32(0)
        for j in range(out_degrees[i]):
            total += weights[i, j]
        for j in range(out_degrees[i]):
            neighbour = indices[i, j]
            value = f32(0.5) * weights[i, j] / total
            columns[cursors[i]] = neighbour
            values[cursors[i]] = value
            cursors[i] += 1
            columns[cursors[neighbour]] = i
            values[cursors[neighbour]] = value
            cursors[neighbour] += 1


@compile_kernel
def _sum_duplicates(
    row_ends: Array, columns: Array, values: Array, offsets: Array, last_entries: Array
) -> None:
    """Sum each row's entries of equal column in place, and write the resulting CSR `offsets`.

    `last_entries` is scratch space, filled with -1, for the output entry that each column last went to.
    """
    row_start = 0
    entry_count = 0
    for i in range(len(row_ends)):
        for entry in range(row_start, row_ends[i]):
            column = columns[entry]
            if last_entries[column] >= offsets[i]:
                values[last_entries[column]] += values[entry]
            else:
                last_entries[column] = entry_count
                columns[entry_count] = column
                values[entry_count] = values[entry]
                entry_count += 1
        row_start = row_ends[i]
        offsets[i + 1] = entry_count


def symmetrize_affinities(indices: Array, weights: Array, min_weight: float) -> Affinities:
    """Avoids SciPy's `matrix + matrix.T`, which needs twice the memory, at the build's peak."""
    row_count = len(weights)
    # Weights decrease with distance, so those retained are a prefix of each row.
    out_degrees = np.count_nonzero(weights >= min_weight, axis=1)
    degrees = out_degrees.copy()
    _add_in_degrees(indices, out_degrees, degrees)
    cursors = np.cumsum(degrees) - degrees
    columns = np.empty(degrees.sum(), np.int32)
    values = np.empty(degrees.sum(), np.float32)
    _write_symmetric_entries(indices, weights, out_degrees, cursors, columns, values)
    offsets = np.zeros(row_count + 1, np.int64)
    _sum_duplicates(cursors, columns, values, offsets, np.full(row_count, -1))
    return Affinities(offsets, columns[: offsets[-1]], values[: offsets[-1]])
