# mypy: ignore-errors
"""Triton kernels for the mesh and the t-SNE step. `forces` has the plain torch equivalent of each.

A mesh is passed as its origin, its inverse spacing, each axis's last cell, and the field's row stride. Sizes
are excluded from specialization, so that a new mesh does not trigger a compilation.
"""

import triton
import triton.language as tl


@triton.jit
def _compute_axis_stencil(coordinate, origin, inverse_spacing, last_cell, node_offsets):
    """Return the node, B-spline weight and derivative for each coordinate and each offset from 0 to 3."""
    mesh_coordinate = tl.minimum(tl.maximum((coordinate - origin) * inverse_spacing, 0.0), last_cell)[:, None]
    node = mesh_coordinate.to(tl.int32) + node_offsets[None, :]
    offset = mesh_coordinate + 1.0 - node.to(tl.float32)
    outer = 2.0 - tl.abs(offset)
    inner = tl.maximum(outer - 1.0, 0.0)
    derivative = 2.0 * inner * inner - 0.5 * outer * outer
    derivative *= tl.where(offset < 0, -inverse_spacing, inverse_spacing)
    return node, (outer * outer * outer - 4.0 * inner * inner * inner) * (1.0 / 6.0), derivative


@triton.jit
def _compute_stencil(x, y, origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride):
    """Return the flat indices of each point's 16 nodes, their weights, and the weights' two derivatives."""
    cell = tl.arange(0, 16)
    row, weight_x, derivative_x = _compute_axis_stencil(x, origin_x, inverse_spacing, last_cell_x, cell // 4)
    column, weight_y, derivative_y = _compute_axis_stencil(
        y, origin_y, inverse_spacing, last_cell_y, cell % 4
    )
    return row * stride + column, weight_x * weight_y, derivative_x * weight_y, weight_x * derivative_y


@triton.jit
def _load_points(points, point_count, BLOCK_SIZE: tl.constexpr):
    """Return this program's point indices, their bounds mask, and their x and y coordinates."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < point_count
    x = tl.load(points + 2 * index, mask, 0.0)
    y = tl.load(points + 2 * index + 1, mask, 0.0)
    return index, mask, x, y


@triton.jit(do_not_specialize=["point_count", "stride"])
def scatter_to_mesh(
    points, masses, out, point_count,
    origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride,
    FIXED_POINT_SCALE: tl.constexpr, BLOCK_POINTS: tl.constexpr,
):  # fmt: skip
    index, mask, x, y = _load_points(points, point_count, BLOCK_POINTS)
    nodes, weights, _, _ = _compute_stencil(
        x, y, origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride
    )
    if masses is not None:
        weights *= tl.load(masses + index, mask, 0.0)[:, None]
    tl.atomic_add(out + nodes, (weights * FIXED_POINT_SCALE).to(tl.int64), mask[:, None], sem="relaxed")


@triton.jit(do_not_specialize=["point_count", "stride"])
def interpolate_field(
    points, field, out, point_count,
    origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride,
    BLOCK_POINTS: tl.constexpr,
):  # fmt: skip
    index, mask, x, y = _load_points(points, point_count, BLOCK_POINTS)
    nodes, weights, _, _ = _compute_stencil(
        x, y, origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride
    )
    tl.store(out + index, tl.sum(tl.load(field + nodes) * weights, 1), mask)


@triton.jit
def _update_velocity(velocity, gains, index, mask, gradient, learning_rate, momentum, max_displacement):
    displacement = tl.load(velocity + index, mask, 0.0)
    gain = tl.load(gains + index, mask, 0.0)
    gain = tl.where(gradient * displacement < 0, gain + 0.2, gain * 0.8 + 0.01)
    displacement = momentum * displacement - learning_rate * gain * gradient
    displacement = tl.minimum(tl.maximum(displacement, -max_displacement), max_displacement)
    tl.debug_barrier()  # all threads that share a row must have read it before one of them writes it
    tl.store(gains + index, gain, mask)
    tl.store(velocity + index, displacement, mask)


@triton.jit(do_not_specialize=["point_count", "stride"])
def apply_gradient_step(
    positions, velocity, gains, offsets, columns, weights, potential, repulsion_scale,
    exaggeration, learning_rate, momentum, max_displacement, point_count,
    origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride,
    BLOCK_ROWS: tl.constexpr, BLOCK_EDGES: tl.constexpr,
):  # fmt: skip
    """Compute the attraction and the repulsion, and update the gains and the velocity, in one pass."""
    row, mask, x, y = _load_points(positions, point_count, BLOCK_ROWS)
    first_edge = tl.load(offsets + row, mask, 0)
    degree = (tl.load(offsets + row + 1, mask, 0) - first_edge).to(tl.int32)
    max_degree = tl.max(degree, 0)
    force_x = tl.zeros((BLOCK_ROWS, BLOCK_EDGES), tl.float32)
    force_y = tl.zeros((BLOCK_ROWS, BLOCK_EDGES), tl.float32)
    packed_positions = positions.to(tl.pointer_type(tl.int64))  # one load fetches both coordinates
    block_start = 0
    while block_start < max_degree:
        edge = block_start + tl.arange(0, BLOCK_EDGES)[None, :]
        edge_mask = edge < degree[:, None]
        neighbour = tl.load(packed_positions + tl.load(columns + first_edge[:, None] + edge, edge_mask, 0))
        dx = x[:, None] - neighbour.to(tl.int32).to(tl.float32, bitcast=True)
        dy = y[:, None] - (neighbour >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        weight = tl.load(weights + first_edge[:, None] + edge, edge_mask, 0.0)
        coefficient = weight / (1.0 + dx * dx + dy * dy)
        force_x += coefficient * dx
        force_y += coefficient * dy
        block_start += BLOCK_EDGES
    nodes, _, derivatives_x, derivatives_y = _compute_stencil(
        x, y, origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y, stride
    )
    scaled_potential = tl.load(potential + nodes) * (tl.load(repulsion_scale) / exaggeration)
    gradient_x = tl.sum(force_x, 1) + tl.sum(scaled_potential * derivatives_x, 1)
    gradient_y = tl.sum(force_y, 1) + tl.sum(scaled_potential * derivatives_y, 1)
    _update_velocity(velocity, gains, 2 * row, mask, gradient_x, learning_rate, momentum, max_displacement)
    _update_velocity(
        velocity, gains, 2 * row + 1, mask, gradient_y, learning_rate, momentum, max_displacement
    )
