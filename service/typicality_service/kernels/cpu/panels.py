"""A SIMD layout for points. One pass over a panel's columns gives its distances to a group of queries."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import emit_broadcast

# One bit per (query, point) pair fills a 64-bit mask.
PANEL_WIDTH = 16
QUERY_GROUP_SIZE = 4
PADDING_VALUE = 1e18  # exceeds any point's coordinates, and its square still fits float32


class PackedLists(NamedTuple):
    """Inverted lists, each padded to whole panels. Slot `panel * PANEL_WIDTH + lane` holds one point."""

    panels: Array  # shape (panel_count, column_count, PANEL_WIDTH)
    panel_offsets: Array  # list i has the panels from panel_offsets[i] up to panel_offsets[i + 1]
    slot_to_point: Array


def pack_panels(points: Array, offsets: Array) -> PackedLists:
    """Pack the lists `points[offsets[i]:offsets[i + 1]]`."""
    list_sizes = np.diff(offsets)
    panel_counts = (list_sizes + PANEL_WIDTH - 1) // PANEL_WIDTH
    panel_offsets = np.concatenate([[0], np.cumsum(panel_counts)])
    slots = np.arange(len(points)) + np.repeat(panel_offsets[:-1] * PANEL_WIDTH - offsets[:-1], list_sizes)
    panels = np.full((panel_offsets[-1], points.shape[1], PANEL_WIDTH), PADDING_VALUE, np.float32)
    panels[slots // PANEL_WIDTH, :, slots % PANEL_WIDTH] = points
    slot_to_point = np.zeros(panel_offsets[-1] * PANEL_WIDTH, np.int32)
    slot_to_point[slots] = np.arange(len(points))
    return PackedLists(panels, panel_offsets, slot_to_point)


@intrinsic  # type: ignore[untyped-decorator]
def compute_panel_distances(_: Any, queries: Any, limits: Any, panels: Any, panel: Any, out: Any) -> Any:
    """Write the squared distances from `queries`, of shape (column_count, QUERY_GROUP_SIZE), to a panel.

    `out` receives PANEL_WIDTH values per query. Bit i of the result is set if `out[i]` is below its query's
    limit. This emits LLVM vectors, because numba does not keep a small array of accumulators in registers.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        queries, limits, panels, out = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1, 2, 4)
        )
        panel = arguments[3]
        integer = panel.type
        vector = ir.VectorType(ir.FloatType(), PANEL_WIDTH)
        zeros = ir.Constant(vector, None)

        def get_vector_pointer(array: Any, row: Any) -> Any:
            pointer = builder.gep(array.data, [builder.mul(row, integer(PANEL_WIDTH))])
            return builder.bitcast(pointer, vector.as_pointer())

        def load_broadcast(array: Any, index: Any) -> Any:
            return emit_broadcast(builder, builder.load(builder.gep(array.data, [index])), PANEL_WIDTH)

        column_count = builder.extract_value(queries.shape, 0)
        accumulators = [cgutils.alloca_once_value(builder, zeros) for _ in range(QUERY_GROUP_SIZE)]
        with cgutils.for_range(builder, column_count) as loop:
            panel_row = builder.add(builder.mul(panel, column_count), loop.index)
            coordinates = builder.load(get_vector_pointer(panels, panel_row), align=4)
            for member, accumulator in enumerate(accumulators):
                index = builder.add(builder.mul(loop.index, integer(QUERY_GROUP_SIZE)), integer(member))
                difference = builder.fsub(load_broadcast(queries, index), coordinates)
                square = builder.fmul(difference, difference, flags=["contract"])
                total = builder.fadd(builder.load(accumulator), square, flags=["contract"])
                builder.store(total, accumulator)
        hit_mask = integer(0)
        for member, total in enumerate(map(builder.load, accumulators)):
            builder.store(total, get_vector_pointer(out, integer(member)), align=4)
            is_below = builder.fcmp_ordered("<", total, load_broadcast(limits, integer(member)))
            lane_mask = builder.zext(builder.bitcast(is_below, ir.IntType(PANEL_WIDTH)), integer)
            hit_mask = builder.or_(hit_mask, builder.shl(lane_mask, integer(member * PANEL_WIDTH)))
        return hit_mask

    return types.uint64(queries, limits, panels, types.intp, out), emit_code
