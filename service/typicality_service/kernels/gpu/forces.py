"""Scattering to the mesh, interpolation from it, and the t-SNE attraction and update, in torch."""

import torch
from torch import Tensor

from typicality_service.kernels.base import Affinities, OptimizerState, StepSettings
from typicality_service.kernels.mesh import STENCIL_SIZE, Mesh

# Masses are summed in int64 fixed point, so the order of atomic additions does not matter. 2^31 rows fit.
FIXED_POINT_SCALE = 2.0**30


def _compute_axis_stencil(points: Tensor, mesh: Mesh, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each point's four nodes on `axis`, and the cubic B-spline's weights and derivatives."""
    coordinates = (points[:, axis, None] - mesh.origin[axis]) / mesh.spacing
    coordinates = coordinates.clamp(0, mesh.shape[axis] - STENCIL_SIZE)
    nodes = coordinates.long() + torch.arange(STENCIL_SIZE, device=points.device)
    offsets = coordinates + 1 - nodes
    outer = 2 - offsets.abs()
    inner = (1 - offsets.abs()).clamp(min=0)
    derivatives = offsets.sign() * (2 * inner**2 - outer**2 / 2) / mesh.spacing
    return nodes, (outer**3 - 4 * inner**3) / 6, derivatives


def scatter_to_mesh(points: Tensor, masses: Tensor | None, mesh: Mesh, out: Tensor) -> None:
    """Add each point's mass to `out`, in fixed point."""
    rows, weights_x, _ = _compute_axis_stencil(points, mesh, 0)
    columns, weights_y, _ = _compute_axis_stencil(points, mesh, 1)
    weights_x = weights_x * (FIXED_POINT_SCALE if masses is None else FIXED_POINT_SCALE * masses[:, None])
    nodes = rows[:, :, None] * mesh.shape[1] + columns[:, None]
    out.view(-1).index_add_(0, nodes.view(-1), (weights_x[:, :, None] * weights_y[:, None]).long().view(-1))


def interpolate_field(points: Tensor, field: Tensor, mesh: Mesh) -> tuple[Tensor, Tensor]:
    """Return the field's value and gradient at each point."""
    rows, weights_x, derivatives_x = _compute_axis_stencil(points, mesh, 0)
    columns, weights_y, derivatives_y = _compute_axis_stencil(points, mesh, 1)
    node_values = field[rows[:, :, None], columns[:, None]]
    row_values = (node_values * weights_y[:, None]).sum(2)
    row_derivatives = (node_values * derivatives_y[:, None]).sum(2)
    gradient = torch.stack([(row_values * derivatives_x).sum(1), (row_derivatives * weights_x).sum(1)], 1)
    return (row_values * weights_x).sum(1), gradient


def apply_gradient_step(
    state: OptimizerState,
    affinities: Affinities,
    mesh: Mesh,
    potential: Tensor,
    repulsion_scale: Tensor,
    settings: StepSettings,
) -> None:
    """Update the gains and the velocity as the CPU kernel does. The caller updates the positions."""
    positions, velocity, gains = state
    offsets, columns, weights = affinities
    edge_vectors = positions.repeat_interleave(offsets.diff(), 0, output_size=len(columns))
    edge_vectors -= positions.index_select(0, columns)
    dx, dy = edge_vectors.unbind(1)
    edge_vectors *= (weights / (1 + dx * dx + dy * dy))[:, None]
    attraction = torch.segment_reduce(edge_vectors, "sum", offsets=offsets, unsafe=True)
    _, potential_gradient = interpolate_field(positions, potential, mesh)
    gradient = attraction + repulsion_scale / settings.exaggeration * potential_gradient
    gains.copy_(torch.where(gradient * velocity < 0, gains + 0.2, gains * 0.8 + 0.01))
    velocity.mul_(settings.momentum).sub_(settings.learning_rate * gains * gradient)
    velocity.clamp_(-settings.max_displacement, settings.max_displacement)
