"""A matrix product of int8 values that accumulates in int16.

On x86 without VNNI, the libraries' int8 products spend half their multiplications on widening to int32. Here
each run of GROUP_SIZE values is scaled to a norm of at most MAX_NORM before rounding. By the Cauchy-Schwarz
inequality the dot product of two runs then fits int16, so partial sums may wrap around, and are widened once.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel, emit_broadcast

GROUP_SIZE = 128
MAX_NORM = 175  # rounding adds at most sqrt(GROUP_SIZE) / 2, and 180.7 ** 2 < 2 ** 15
MAX_WEIGHT = 64  # the instruction saturates the sum of two uint8 x int8 products, and 2 * 255 * 64 fits
PAIR_COUNT = GROUP_SIZE // 2  # value i of a group is paired with value i + PAIR_COUNT
MAX_ACTIVATION = 127
ZERO_POINT = 128  # makes activations unsigned
LANE_COUNT = 16
# A tile's 12 accumulators and its operands fill AVX2's 16 registers.
TILE_ROWS = 6
TILE_COLUMNS = 2 * LANE_COUNT
BYTES = ir.VectorType(ir.IntType(8), 2 * LANE_COUNT)
WORDS = ir.VectorType(ir.IntType(16), LANE_COUNT)
INTEGERS = ir.VectorType(ir.IntType(32), LANE_COUNT // 2)
FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT // 2)
BLOCK_GROUPS = 3  # a panel's weights for this many groups stay in the L1 cache
CACHE_LINE_BYTES = 64


class QuantizedLinear(NamedTuple):
    """A linear layer's parameters, by panel of TILE_COLUMNS outputs and by group of GROUP_SIZE inputs.

    In `codes` and `offsets`, each run of LANE_COUNT outputs has its two halves interleaved. A half is then
    widened to int32 by a shift or a mask, which is faster than moving lanes.
    """

    codes: Array  # int8, of shape (panel_count, group_count, PAIR_COUNT, TILE_COLUMNS, 2)
    offsets: Array  # int16, of shape (panel_count, group_count, TILE_COLUMNS); cancels ZERO_POINT
    steps: Array  # float32, of the same shape; divided by 2 ** 16, since widening multiplies by that
    bias: Array


def quantize_linear(weight: Array, bias: Array) -> QuantizedLinear:
    """`weight` has shape (outputs, inputs), which must be multiples of TILE_COLUMNS and GROUP_SIZE."""
    groups = weight.reshape(len(weight) // TILE_COLUMNS, TILE_COLUMNS, -1, GROUP_SIZE)
    steps = np.maximum(np.linalg.norm(groups, axis=3) / MAX_NORM, np.abs(groups).max(axis=3) / MAX_WEIGHT)
    codes = np.rint(groups / np.maximum(steps, 1e-30)[..., None]).astype(np.int8)
    codes = codes[:, np.arange(TILE_COLUMNS).reshape(-1, 2, LANE_COUNT // 2).mT.ravel()]
    offsets = (-ZERO_POINT * codes.sum(axis=3, dtype=np.int32)).astype(np.int16)
    pairs = codes.reshape(*steps.shape, 2, PAIR_COUNT).transpose(0, 2, 4, 1, 3).copy()
    return QuantizedLinear(pairs, offsets.swapaxes(1, 2).copy(), (steps / 2**16).swapaxes(1, 2).copy(), bias)


def has_avx2() -> bool:
    """Return whether numba compiles for AVX2. Without it, `apply_linear` is correct but slow."""
    return "+avx2" in cpu_target.target_context.codegen().magic_tuple()[2]


def allocate_output(row_count: int, width: int) -> Array:
    """Return an `out` for `apply_linear`, for up to `row_count` rows. Reusing it avoids page faults."""
    size = (row_count + TILE_ROWS - 1) * width
    buffer = np.empty(size + CACHE_LINE_BYTES, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize  # no vector then spans two cache lines
    return buffer[start : start + size].reshape(-1, width)


def apply_linear(inputs: Array, layer: QuantizedLinear, out: Array) -> Array:
    """Return `inputs @ weight.T + bias` as a view of `out`. A row's result depends on no other row."""
    pairs, scales = _quantize_rows(inputs)
    # The kernel checks no bounds.
    assert pairs.shape[1] == layer.codes.shape[1]
    assert len(out) >= len(pairs) * TILE_ROWS and out.shape[1] == len(layer.bias)
    _multiply_quantized(pairs, scales, *layer, out)
    return out[: len(inputs)]


@compile_kernel
def _quantize_rows(inputs: Array) -> tuple[Array, Array]:
    """Return the pairs of uint8 codes and their scales, by tile, group and row of the tile."""
    shape = (len(inputs) + TILE_ROWS - 1) // TILE_ROWS, inputs.shape[1] // GROUP_SIZE, TILE_ROWS
    pairs = np.empty((*shape, PAIR_COUNT), np.uint32)
    scales = np.zeros(shape, np.float32)
    values = inputs.reshape(len(inputs), shape[1], GROUP_SIZE)
    bits = values.view(np.int32)  # the maximum of integers is vectorized, and that of floats is not
    offset = np.float32(ZERO_POINT + 0.5)
    for row in range(len(inputs)):
        tile, member = divmod(row, TILE_ROWS)
        for group in range(shape[1]):
            squared_norm = np.float32(1e-30)
            largest = np.int32(0)
            for i in range(GROUP_SIZE):
                squared_norm += values[row, group, i] * values[row, group, i]
                largest = max(largest, np.int32(bits[row, group, i] & 0x7FFFFFFF))
            scales[tile, group, member] = max(
                np.sqrt(squared_norm) / np.float32(MAX_NORM),
                np.int32(largest).view(np.float32) / np.float32(MAX_ACTIVATION),
            )
        for group in range(shape[1]):
            factor = np.float32(1) / scales[tile, group, member]
            for i in range(PAIR_COUNT):
                low = np.int32(values[row, group, i] * factor + offset)
                high = np.int32(values[row, group, i + PAIR_COUNT] * factor + offset)
                # Stored twice, because a 32-bit broadcast is a plain load and a 16-bit one is not.
                pairs[tile, group, member, i] = (low | high << 8) * 0x10001
    return pairs, scales


@compile_kernel
def _multiply_quantized(
    pairs: Array, scales: Array, codes: Array, offsets: Array, steps: Array, bias: Array, out: Array
) -> None:
    group_count = codes.shape[1]
    for first_group in range(0, group_count, BLOCK_GROUPS):
        for panel in range(len(codes)):
            for tile in range(len(pairs)):
                for group in range(first_group, min(first_group + BLOCK_GROUPS, group_count)):
                    _accumulate_tile((pairs, scales, codes, offsets, steps, bias, out), tile, group, panel)


@intrinsic  # type: ignore[untyped-decorator]
def _accumulate_tile(_: Any, arrays: Any, tile: Any, group: Any, panel: Any) -> Any:
    """Add one group's products to a tile of `out`, or to `bias` if `group` is 0.

    This emits LLVM vectors, which stay in registers.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs, scales, codes, offsets, steps, bias, out = zip(
            arrays, cgutils.unpack_tuple(builder, arguments[0]), strict=True
        )
        tile, group, panel = arguments[1:]
        integer = tile.type

        def get_pointer(array: tuple[Any, Any], element_type: Any, *indices: Any) -> Any:
            array_type, value = array
            structure = context.make_array(array_type)(context, builder, value)
            padded = [*indices, *[integer(0)] * (array_type.ndim - len(indices))]
            pointer = cgutils.get_item_pointer(context, builder, array_type, structure, padded)
            return builder.bitcast(pointer, element_type.as_pointer())

        def load_vectors(pointer: Any, count: int = 2) -> list[Any]:
            return [builder.load(builder.gep(pointer, [integer(index)]), align=2) for index in range(count)]

        initial = load_vectors(get_pointer(offsets, WORDS, panel, group))
        sums = [[cgutils.alloca_once_value(builder, half) for half in initial] for _ in range(TILE_ROWS)]
        pair_pointer = get_pointer(pairs, ir.IntType(32), tile, group)
        with cgutils.for_range(builder, integer(PAIR_COUNT)) as loop:
            weights = load_vectors(get_pointer(codes, WORDS, panel, group, loop.index))
            for member, row_sums in enumerate(sums):
                pair = builder.load(
                    builder.gep(pair_pointer, [builder.add(loop.index, integer(member * PAIR_COUNT))])
                )
                activations = builder.bitcast(emit_broadcast(builder, pair, LANE_COUNT // 2), WORDS)
                for total, weight in zip(row_sums, weights, strict=True):
                    products = _emit_pair_products(builder, activations, weight)
                    builder.store(builder.add(builder.load(total), products), total)
        for member, row_sums in enumerate(sums):
            scale = builder.load(get_pointer(scales, ir.FloatType(), tile, group, integer(member)))
            row = builder.add(builder.mul(tile, integer(TILE_ROWS)), integer(member))
            column = builder.mul(panel, integer(TILE_COLUMNS))
            target = get_pointer(out, FLOATS, row, column)
            is_first = builder.icmp_signed("==", group, integer(0))
            source = builder.select(is_first, get_pointer(bias, FLOATS, column), target)
            parts = zip(
                [part for total in row_sums for part in _emit_widening(builder, builder.load(total))],
                load_vectors(get_pointer(steps, FLOATS, panel, group), 4),
                load_vectors(source, 4),
                strict=True,
            )
            for index, (total, step, previous) in enumerate(parts):
                value = builder.fmul(builder.sitofp(total, FLOATS), step)
                value = builder.fmul(value, emit_broadcast(builder, scale, FLOATS.count), flags=["contract"])
                value = builder.fadd(previous, value, flags=["contract"])
                builder.store(value, builder.gep(target, [integer(index)]), align=4)

    return types.void(arrays, types.intp, types.intp, types.intp), emit_code


def _emit_widening(builder: Any, words: Any) -> list[Any]:
    """Return the even and the odd 16-bit lanes as int32, multiplied by 2 ** 16."""
    integers = builder.bitcast(words, INTEGERS)
    return [builder.shl(integers, INTEGERS(16)), builder.and_(integers, INTEGERS(-(2**16)))]


def _emit_pair_products(builder: Any, unsigned: Any, signed: Any) -> Any:
    """Multiply the operands' bytes, and add the two products of each 16-bit lane."""
    if has_avx2():
        function_type = ir.FunctionType(WORDS, [BYTES, BYTES])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.pmadd.ub.sw")
        return builder.call(function, [builder.bitcast(operand, BYTES) for operand in (unsigned, signed)])
    low, high = (
        builder.mul(
            builder.lshr(builder.shl(unsigned, WORDS(shift)), WORDS(8)),
            builder.ashr(builder.shl(signed, WORDS(shift)), WORDS(8)),
        )
        for shift in (8, 0)
    )
    return builder.add(low, high)
