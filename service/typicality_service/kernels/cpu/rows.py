"""Scaling and hashing of rows."""

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel


@compile_kernel
def scale_rows(
    raw_rows: Array, center: Array, factor: Array, normalize: bool, shift: Array, max_norm: float, out: Array
) -> None:
    row = np.empty(raw_rows.shape[1])
    for i in range(len(raw_rows)):
        squared_norm = 0.0
        for j in range(len(row)):
            row[j] = min(max((raw_rows[i, j] - center[j]) * factor[j], -1e100), 1e100)
            squared_norm += row[j] * row[j]
        if normalize:
            inverse_norm = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0
            squared_norm = 0.0
            for j in range(len(row)):
                row[j] = row[j] * inverse_norm - shift[j]
                squared_norm += row[j] * row[j]
        clip_factor = min(1.0, max_norm / np.sqrt(squared_norm))
        for j in range(len(row)):
            out[i, j] = row[j] * clip_factor


@compile_kernel
def hash_rows(bits: Array, out: Array) -> None:
    """`bits` is a uint32 view of float32 rows. -0.0 hashes as 0.0."""
    for i in range(len(bits)):
        total = np.uint64(0)
        for j in range(bits.shape[1]):
            value = np.uint64(bits[i, j]) if bits[i, j] != 0x80000000 else np.uint64(0)
            value = (value + (np.uint64(j + 1) << np.uint64(32))) * np.uint64(0x3F58476D1CE4E5B9)
            value = (value ^ (value >> np.uint64(32))) * np.uint64(0x14D049BB133111EB)
            total += value ^ (value >> np.uint64(32))
        out[i] = total
