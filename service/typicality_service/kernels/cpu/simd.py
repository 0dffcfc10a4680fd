"""A numba type for a vector of float32 lanes. Unlike a small array, it stays in registers.

Vectors support `+`, `-`, `*` and `/` with each other. The functions can be called only from a kernel.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from typicality_service.kernels.cpu.jit import emit_broadcast

LANE_COUNT = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


@intrinsic  # type: ignore[untyped-decorator]
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], LANE_COUNT)

    return _VECTOR(types.float32), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def load_row(_: Any, panel: Any, row: Any) -> Any:
    """Return a row of `panel`, a contiguous float32 array of shape (row_count, LANE_COUNT)."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, panel, *arguments), align=4)

    return _VECTOR(panel, types.intp), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def store_row(_: Any, panel: Any, row: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_row_pointer(context, builder, panel, *arguments[:2]), align=4)

    return types.void(panel, types.intp, _VECTOR), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def select_larger(_: Any, first: Any, second: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _VECTOR(_VECTOR, _VECTOR), emit_code


def _emit_row_pointer(context: Any, builder: Any, panel_type: Any, panel: Any, row: Any) -> Any:
    data = context.make_array(panel_type)(context, builder, panel).data
    return builder.gep(builder.bitcast(data, _FLOATS.as_pointer()), [row])


def _register_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        return _VECTOR if left == right == _VECTOR else None

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])

    type_callable(function)(lambda _: infer_type)
    lower_builtin(function, _VECTOR, _VECTOR)(emit_code)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, f"i{_name}"), _instruction)
