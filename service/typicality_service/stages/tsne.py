"""The t-SNE optimizer: its schedule, and the sizing of its mesh.

The repulsion on a point is minus half the gradient of the potential sum_j 1 / (1 + |y - y_j|^2), and the
normalizer Z is the sum of that potential over the points. So an iteration needs only one convolution.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from typicality.core.types import Array
from typicality.errors import BuildError
from typicality_service.kernels.base import Affinities, Kernels, OptimizerState, StepSettings, Tensor
from typicality_service.kernels.mesh import Mesh, compute_kernel_spectrum, convolve_masses

MIN_CELLS = 64  # along the mesh's longer axis
ITERATIONS_PER_ROUND = 5  # a round reuses one mesh; only sizing a mesh synchronizes with the device
# See `_scale_step_for_size`. The sizes are point counts.
SMALL_DATASET_MOMENTUM = 0.8
SMALL_DATASET_SIZE = 100
LARGE_DATASET_SIZE = 3000


class Phase(NamedTuple):
    round_count: int
    max_spacing: float  # of the mesh
    settings: StepSettings


class Schedule(NamedTuple):
    prune_threshold: float  # below 1; see `compute_joint_affinities`
    phases: tuple[Phase, ...]


# Early exaggeration forms the clusters, high momentum expands them, and a finer mesh refines the result.
SCHEDULES = {
    "standard": Schedule(
        prune_threshold=0.6,
        phases=(
            Phase(14, 1.0, StepSettings(exaggeration=12, learning_rate=2, momentum=0.8, max_displacement=5)),
            Phase(28, 1.0, StepSettings(exaggeration=1, learning_rate=2, momentum=0.95, max_displacement=5)),
            Phase(6, 0.6, StepSettings(exaggeration=1, learning_rate=1, momentum=0.75, max_displacement=5)),
        ),
    ),
    "fast": Schedule(
        prune_threshold=0.6,
        phases=(
            Phase(6, 1.0, StepSettings(exaggeration=12, learning_rate=2, momentum=0.8, max_displacement=5)),
            Phase(12, 1.0, StepSettings(exaggeration=1, learning_rate=3, momentum=0.95, max_displacement=5)),
            Phase(4, 0.8, StepSettings(exaggeration=1, learning_rate=1, momentum=0.7, max_displacement=5)),
        ),
    ),
}


def optimize_embedding(
    kernels: Kernels,
    affinities: Affinities,
    initial_positions: Tensor,
    schedule: Schedule,
    progress: Callable[[float], None],
) -> Tensor:
    """Minimize the KL divergence. `initial_positions` has shape (n, 2) and a standard deviation near 1."""
    state = _create_state(kernels, initial_positions * 0.1)
    repulsion = Repulsion(kernels)
    round_phases = [phase for phase in schedule.phases for _ in range(phase.round_count)]
    bounds = _compute_bounds(kernels, state.positions)
    for index, phase in enumerate(round_phases):
        if index > 0 and phase.settings.exaggeration < round_phases[index - 1].settings.exaggeration:
            rescaled = _rescale_after_exaggeration(kernels, state.positions, initial_positions)
            state = _create_state(kernels, rescaled)
        previous_bounds = bounds
        bounds = _compute_bounds(kernels, state.positions)
        low, high = bounds
        # The margin lets the embedding grow as much as it did in the previous round.
        margin = np.abs(bounds - previous_bounds).max(axis=0) + 0.01 * (high - low).max()
        mesh = fit_mesh(low - margin, high + margin, phase.max_spacing)
        settings = _scale_step_for_size(phase.settings, len(initial_positions))
        compute_repulsion = partial(repulsion, state.positions, mesh)
        for _ in range(ITERATIONS_PER_ROUND):
            kernels.run_tsne_step(state, affinities, mesh, compute_repulsion, settings)
        progress((index + 1) / len(round_phases))
    return state.positions - state.positions.mean(0)


def fit_mesh(low: Array, high: Array, max_spacing: float) -> Mesh:
    """Cover the box from `low` to `high`, halving `max_spacing` until the box spans `MIN_CELLS` cells."""
    cell_count = max(float((high - low).max()), 1.0) / max_spacing
    halving_count = max(0, int(np.ceil(np.log2(MIN_CELLS / cell_count))))
    return Mesh.from_bounds(low, high, max_spacing / 2**halving_count)


class Repulsion:
    """Computes the repulsive potential. Caches the kernel's spectrum for the last mesh shape and spacing."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._spectrum_key: tuple[tuple[int, int], float] | None = None

    def __call__(self, positions: Tensor, mesh: Mesh) -> tuple[Tensor, Tensor]:
        """Return the potential, and n / 2Z, which scales its gradient to match affinities that sum to n."""
        if self._spectrum_key != (mesh.shape, mesh.spacing):
            self._spectrum_key = (mesh.shape, mesh.spacing)
            self._spectrum = compute_kernel_spectrum(
                self.kernels, mesh, lambda squared_distance: 1 / (1 + squared_distance)
            )
        masses = self.kernels.scatter_to_mesh(positions, None, mesh)
        potential = convolve_masses(self.kernels, masses, self._spectrum)
        mean_potential = (masses * potential[:, : mesh.shape[1]]).sum() / len(positions)
        # Subtract the self-interaction term (1). Clip at 0.1, which exceeds that term's interpolation error.
        return potential, 0.5 / self.kernels.xp.clip(mean_potential - 1, 0.1, None)


def compute_normalizer(kernels: Kernels, positions: Tensor) -> float:
    """Return Z, the sum of 1 / (1 + |y_i - y_j|^2) over all pairs i != j."""
    low, high = _compute_bounds(kernels, positions)
    _, repulsion_scale = Repulsion(kernels)(positions, fit_mesh(low, high, max_spacing=0.5))
    return len(positions) / 2 / float(repulsion_scale)


def _create_state(kernels: Kernels, positions: Tensor) -> OptimizerState:
    xp = kernels.xp
    return OptimizerState(positions, velocity=xp.zeros_like(positions), gains=xp.ones_like(positions))


def _scale_step_for_size(settings: StepSettings, point_count: int) -> StepSettings:
    """Lower a high momentum and its learning rate for few points, whose embedding would overshoot its size.

    They are `SMALL_DATASET_MOMENTUM` and 1 up to `SMALL_DATASET_SIZE` points, unchanged from
    `LARGE_DATASET_SIZE` points, and interpolated geometrically in between.
    """
    if settings.momentum <= SMALL_DATASET_MOMENTUM:
        return settings
    size_fraction = np.log(point_count / SMALL_DATASET_SIZE) / np.log(LARGE_DATASET_SIZE / SMALL_DATASET_SIZE)
    weight = float(np.clip(size_fraction, 0, 1))
    damping = (1 - SMALL_DATASET_MOMENTUM) ** (1 - weight) * (1 - settings.momentum) ** weight
    return settings._replace(learning_rate=settings.learning_rate**weight, momentum=1 - damping)


def _compute_bounds(kernels: Kernels, positions: Tensor) -> Array:
    """Return [[min_x, min_y], [max_x, max_y]], with a single transfer from the device."""
    x, y = positions.T
    extrema = kernels.xp.stack([x.min(), y.min(), x.max(), y.max()])
    bounds = kernels.to_host(extrema).astype(np.float64).reshape(2, 2)
    if not np.isfinite(bounds).all():
        raise BuildError("t-SNE produced a position that is not finite")
    return bounds


def _rescale_after_exaggeration(kernels: Kernels, positions: Tensor, initial_positions: Tensor) -> Tensor:
    """Expand and perturb `positions`. Exaggeration can collapse a small dataset to a line or a point.

    Gradient descent would never leave that subspace.
    """
    centered = positions - positions.mean(0)
    std = kernels.xp.clip((centered * centered).mean() ** 0.5, 1e-6, 1.0)
    return centered / std + 0.01 * initial_positions
