"""Compiled loops over the rows.

The feature matrix is passed as the CSR arrays `values`, `columns` and `row_starts`, with `columns=None` for
a dense matrix. The last weight belongs to a constant feature of value `intercept_scale`, which is zero
without an intercept.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from typicality.core.types import Array
from typicality.sdca.losses import (
    HINGE,
    LOGISTIC,
    SQUARED,
    compile_kernel,
    compute_row_gap,
    solve_logistic_step,
)

# The columns of `state`. A row's values are contiguous, so reading them costs one cache miss.
STATE_COLUMN_COUNT = 5
TARGET, COST, CURVATURE, DUAL, LOGIT = range(STATE_COLUMN_COUNT)

PREFETCH_DISTANCE = 8  # in coordinate steps
MAX_PREFETCH_BYTES = 1024
CACHE_LINE_BYTES = 64


def _emit_prefetch(
    context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]
) -> None:
    byte_pointer = ir.IntType(8).as_pointer()
    int32 = ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
    # The constants select a read, the highest locality and the data cache.
    builder.call(function, [builder.inttoptr(arguments[0], byte_pointer), int32(0), int32(3), int32(1)])


_prefetch_address = intrinsic(lambda context, address: (types.void(types.uintp), _emit_prefetch))


@compile_kernel
def _prefetch_range(array: Array, start: int, stop: int) -> None:
    """Prefetch the flat range `start:stop`. Steps in random order are otherwise bound by memory latency."""
    base_address = types.int64(array.ctypes.data)
    start_byte = start * array.itemsize
    stop_byte = min(stop * array.itemsize, start_byte + MAX_PREFETCH_BYTES)
    first_line = (base_address + start_byte) & ~(CACHE_LINE_BYTES - 1)
    for address in range(first_line, base_address + stop_byte, CACHE_LINE_BYTES):
        _prefetch_address(address)


@compile_kernel
def _compute_row_dot(values: Array, columns: Array | None, start: int, stop: int, weights: Array) -> float:
    total = 0.0
    # With unsigned indices, numba emits no wraparound check for negative ones.
    for entry in range(types.uint64(start), types.uint64(stop)):
        column = entry - types.uint64(start) if columns is None else types.uint64(columns[entry])
        total += values[entry] * weights[column]
    return total


@compile_kernel
def _add_scaled_row(
    values: Array, columns: Array | None, start: int, stop: int, weights: Array, scale: float
) -> None:
    for entry in range(types.uint64(start), types.uint64(stop)):
        column = entry - types.uint64(start) if columns is None else types.uint64(columns[entry])
        weights[column] += scale * values[entry]


@compile_kernel
def run_dual_ascent(
    values: Array,
    columns: Array | None,
    row_starts: Array,
    intercept_scale: float,
    loss: int,
    state: Array,
    weights: Array,
    rows: Array,
) -> float:
    """Take a coordinate step on each of `rows`, in place. Return the dual's approximate increase."""
    dual_increase = 0.0
    state_width = state.shape[1]
    for step, row in enumerate(rows):
        if step + 2 * PREFETCH_DISTANCE < len(rows):
            # A row's offsets are prefetched first, as the addresses of its values depend on them.
            later_row = rows[step + 2 * PREFETCH_DISTANCE]
            upcoming_row = rows[step + PREFETCH_DISTANCE]
            _prefetch_range(row_starts, later_row, later_row + 2)
            _prefetch_range(state, upcoming_row * state_width, (upcoming_row + 1) * state_width)
            _prefetch_range(values, row_starts[upcoming_row], row_starts[upcoming_row + 1])
            if columns is not None:
                _prefetch_range(columns, row_starts[upcoming_row], row_starts[upcoming_row + 1])
        start, stop = row_starts[row], row_starts[row + 1]
        target = state[row, TARGET]
        curvature = state[row, CURVATURE]
        old_dual = state[row, DUAL]
        output = _compute_row_dot(values, columns, start, stop, weights) + intercept_scale * weights[-1]
        if loss == LOGISTIC:
            logit = state[row, LOGIT]
            dual_gradient = -target * output - logit
            new_dual, state[row, LOGIT] = solve_logistic_step(target * output, curvature, old_dual, logit)
        elif loss == HINGE:
            dual_gradient = 1 - target * output
            new_dual = min(max(old_dual + dual_gradient / max(curvature, 1e-300), 0.0), 1.0)
        else:
            dual_gradient = target - output - old_dual
            new_dual = old_dual + dual_gradient / (1 + curvature)
        if new_dual != old_dual:
            state[row, DUAL] = new_dual
            dual_increase += state[row, COST] * (new_dual - old_dual) * dual_gradient / 2
            scale = state[row, COST] * (new_dual - old_dual) * (1.0 if loss == SQUARED else target)
            _add_scaled_row(values, columns, start, stop, weights, scale)
            weights[-1] += scale * intercept_scale
    return dual_increase


@compile_kernel
def compute_duality_gap(
    values: Array,
    columns: Array | None,
    row_starts: Array,
    intercept_scale: float,
    loss: int,
    state: Array,
    weights: Array,
    outputs: Array,
) -> float:
    """Return the sum of the rows' duality gap terms at `weights`, and write each row's w.x to `outputs`."""
    gap = 0.0
    for row in range(len(state)):
        start, stop = row_starts[row], row_starts[row + 1]
        outputs[row] = _compute_row_dot(values, columns, start, stop, weights) + intercept_scale * weights[-1]
        row_gap = compute_row_gap(loss, outputs[row], state[row, TARGET], state[row, DUAL], state[row, LOGIT])
        gap += state[row, COST] * row_gap
    return gap
