"""A transformer's row-wise operations on float32 matrices. Each overwrites its first argument."""

import numpy as np
from scipy.special import ndtr

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel

GELU_LIMIT = np.float32(4)  # beyond it, the normal distribution function is within 4e-5 of 0 or 1
_NODES = GELU_LIMIT * np.cos(np.linspace(0, np.pi / 2, 64, endpoint=False))
# The polynomial p, highest power first, for which ndtr(x) is 1 / 2 + x * p(x ** 2) to within 1e-4.
GELU_COEFFICIENTS = tuple(
    np.polyfit(_NODES**2, (ndtr(_NODES) - 0.5) / _NODES, 7, w=_NODES).astype(np.float32)
)


@compile_kernel
def apply_gelu(matrix: Array) -> None:
    values = matrix.reshape(-1)
    for i in range(len(values)):
        clamped = min(max(values[i], -GELU_LIMIT), GELU_LIMIT)
        square = clamped * clamped
        polynomial = np.float32(0)
        for j in range(len(GELU_COEFFICIENTS)):
            polynomial = polynomial * square + GELU_COEFFICIENTS[j]
        values[i] = max(values[i], -GELU_LIMIT) * (np.float32(0.5) + clamped * polynomial)


@compile_kernel
def add_and_normalize(matrix: Array, residual: Array, gain: Array, bias: Array, epsilon: float) -> None:
    """Apply layer normalization to `matrix + residual`."""
    width = matrix.shape[1]
    for row in range(len(matrix)):
        total = np.float32(0)
        for i in range(width):
            matrix[row, i] += residual[row, i]
            total += matrix[row, i]
        mean = total / np.float32(width)
        squares = np.float32(0)
        for i in range(width):
            squares += (matrix[row, i] - mean) * (matrix[row, i] - mean)
        factor = np.float32(1 / np.sqrt(squares / width + epsilon))
        for i in range(width):
            matrix[row, i] = (matrix[row, i] - mean) * factor * gain[i] + bias[i]
