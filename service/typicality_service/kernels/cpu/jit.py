"""The numba options of the CPU kernels, and what their intrinsics share."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a serial kernel that releases the GIL.

    Threads come from the executor, not from `prange`: numba's pool does not survive the fork that starts a
    DataLoader worker. The fast-math flags let sums be reordered and vectorized, but preserve infinities.
    """
    compiled: Function = numba.njit(
        function, nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "arcp"}
    )
    return compiled


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit an LLVM vector with `scalar` in every lane."""
    zeros = ir.Constant(ir.VectorType(scalar.type, lane_count), None)
    mask = ir.Constant(ir.VectorType(ir.IntType(32), lane_count), None)
    return builder.shuffle_vector(builder.insert_element(zeros, scalar, ir.IntType(64)(0)), zeros, mask)
