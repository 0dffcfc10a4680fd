"""Scattering to the mesh, interpolation from it, and the t-SNE attraction and update."""

import numpy as np

from typicality.core.types import Array
from typicality_service.kernels.cpu.jit import compile_kernel
from typicality_service.kernels.mesh import STENCIL_SIZE, Mesh

# Python floats would promote to float64, and a signed index costs a check for negative values.
f32, u64 = np.float32, np.uint64
StencilValues = tuple[np.float32, np.float32, np.float32, np.float32]
# (origin_x, origin_y, inverse_spacing, last_cell_x, last_cell_y)
MeshFrame = tuple[np.float32, ...]


def get_mesh_frame(mesh: Mesh) -> MeshFrame:
    last_cells = (size - STENCIL_SIZE for size in mesh.shape)
    return tuple(map(f32, (*mesh.origin, 1 / mesh.spacing, *last_cells)))


@compile_kernel
def _compute_axis_stencil(
    coordinate: np.float32, origin: np.float32, inverse_spacing: np.float32, last_cell: np.float32
) -> tuple[np.uint64, StencilValues, StencilValues]:
    """Return the stencil's first node on one axis, and the cubic B-spline's four weights and derivatives."""
    mesh_coordinate = min(max(f32(0), (coordinate - origin) * inverse_spacing), last_cell)
    node = np.int32(mesh_coordinate)
    t = mesh_coordinate - f32(node)
    s = f32(1) - t
    weights = (
        s * s * s * f32(1 / 6),
        f32(2 / 3) + t * t * (f32(0.5) * t - f32(1)),
        f32(2 / 3) + s * s * (f32(0.5) * s - f32(1)),
        t * t * t * f32(1 / 6),
    )
    derivatives = (
        f32(-0.5) * s * s,
        t * (f32(1.5) * t - f32(2)),
        s * (f32(2) - f32(1.5) * s),
        f32(0.5) * t * t,
    )
    return u64(node), weights, derivatives


@compile_kernel
def scatter_to_mesh(points: Array, masses: Array, frame: MeshFrame, out: Array) -> None:
    """Add each point's mass to `out`. If `masses` is empty, every mass is 1."""
    for i in range(len(points)):
        row, weights_x, _ = _compute_axis_stencil(points[i, 0], frame[0], frame[2], frame[3])
        column, weights_y, _ = _compute_axis_stencil(points[i, 1], frame[1], frame[2], frame[4])
        mass = masses[i] if len(masses) else f32(1)
        for r in range(STENCIL_SIZE):
            for c in range(STENCIL_SIZE):
                out[row + u64(r), column + u64(c)] += mass * weights_x[r] * weights_y[c]


@compile_kernel
def interpolate_field(points: Array, field: Array, frame: MeshFrame, out: Array) -> None:
    """Write the field's value and its two partial derivatives to `out`, of shape (3, point_count)."""
    for i in range(len(points)):
        row, weights_x, derivatives_x = _compute_axis_stencil(points[i, 0], frame[0], frame[2], frame[3])
        column, weights_y, derivatives_y = _compute_axis_stencil(points[i, 1], frame[1], frame[2], frame[4])
        value, gradient_x, gradient_y = f32(0), f32(0), f32(0)
        for r in range(STENCIL_SIZE):
            row_value, row_derivative = f32(0), f32(0)
            for c in range(STENCIL_SIZE):
                node_value = field[row + u64(r), column + u64(c)]
                row_value += node_value * weights_y[c]
                row_derivative += node_value * derivatives_y[c]
            value += row_value * weights_x[r]
            gradient_x += row_value * derivatives_x[r]
            gradient_y += row_derivative * weights_x[r]
        out[0, i], out[1, i], out[2, i] = value, gradient_x * frame[2], gradient_y * frame[2]


@compile_kernel
def compute_attraction(
    positions: Array, first_row: int, offsets: Array, columns: Array, weights: Array, out: Array
) -> None:
    """Write sum_j p_ij (y_i - y_j) / (1 + |y_i - y_j|^2) to `out`, for the rows from `first_row` on."""
    coordinates = positions.reshape(-1)
    for i in range(len(out)):
        x, y = positions[first_row + i, 0], positions[first_row + i, 1]
        force_x, force_y = f32(0), f32(0)
        for edge in range(u64(offsets[first_row + i]), u64(offsets[first_row + i + 1])):
            j = u64(2) * u64(columns[edge])
            dx, dy = x - coordinates[j], y - coordinates[j + u64(1)]
            coefficient = weights[edge] / (f32(1) + dx * dx + dy * dy)
            force_x += coefficient * dx
            force_y += coefficient * dy
        out[i, 0], out[i, 1] = force_x, force_y


@compile_kernel
def apply_gradient_step(
    positions: Array,
    velocity: Array,
    gains: Array,
    attraction: Array,
    potential: Array,
    repulsion_scale: np.float32,
    settings: tuple[np.float32, ...],
) -> None:
    """Gradient descent with momentum and a gain per coordinate, which grows while the gradient's sign holds.

    `potential` is the output of `interpolate_field`, and `settings` holds the fields of `StepSettings`.
    """
    exaggeration, learning_rate, momentum, max_displacement = settings
    for i in range(len(positions)):
        for axis in range(2):
            gradient = attraction[i, axis] + repulsion_scale / exaggeration * potential[axis + 1, i]
            gain = gains[i, axis]
            displacement = velocity[i, axis]
            gain = gain + f32(0.2) if gradient * displacement < 0 else gain * f32(0.8) + f32(0.01)
            displacement = momentum * displacement - learning_rate * gain * gradient
            displacement = min(max(displacement, -max_displacement), max_displacement)
            gains[i, axis] = gain
            velocity[i, axis] = displacement
            positions[i, axis] += displacement
