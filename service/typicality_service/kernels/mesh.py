"""Sums of a radial kernel over all pairs of 2-D points, by FFT on a regular mesh.

Masses are scattered and fields interpolated with cubic B-splines. The t-SNE repulsion and the KDE use this.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.fft import next_fast_len

from typicality.core.types import Array

STENCIL_SIZE = 4
MAX_CELLS = 4096  # per axis


class FftBackend(Protocol):
    """The part of `Kernels` that this module uses. Its arrays are numpy's or torch's."""

    fft: Any

    def to_device(self, array: Array) -> Any: ...


class Mesh(NamedTuple):
    """A point at `origin + (i, j) * spacing` has a stencil of 4 x 4 nodes, starting at node (i, j).

    A point outside the mesh is clamped to its boundary.
    """

    origin: tuple[float, float]
    spacing: float
    shape: tuple[int, int]

    @classmethod
    def from_bounds(cls, low: Array, high: Array, spacing: float) -> Self:
        """Cover the box from `low` to `high`. `spacing` is increased if an axis would exceed `MAX_CELLS`."""
        spacing = max(spacing, float((high - low).max()) / (MAX_CELLS - STENCIL_SIZE - 1))
        cell_counts = ((high - low) / spacing).astype(int) + STENCIL_SIZE + 1
        # Rounding up to a multiple of 16 lets many iterations reuse one kernel spectrum.
        row_count, column_count = (
            next_fast_len(16 * math.ceil(cell_count / 16), real=True) for cell_count in cell_counts
        )
        return cls((float(low[0]), float(low[1])), spacing, (row_count, column_count))


def compute_kernel_spectrum(backend: FftBackend, mesh: Mesh, kernel: Callable[[Any], Any]) -> Any:
    """Return the transposed FFT of `kernel(squared_distance)`, deconvolved by the two B-spline smoothings."""
    offsets = []
    spline_spectra = []
    for size in mesh.shape:
        nodes = np.arange(2 * size)
        periodic_offsets = np.minimum(nodes, 2 * size - nodes) * mesh.spacing
        offsets.append(backend.to_device(periodic_offsets.astype(np.float32)))
        spline_spectrum = ((2 + np.cos(np.pi * nodes / size)) / 3) ** 2
        spline_spectra.append(backend.to_device(spline_spectrum.astype(np.float32)))
    spectrum = backend.fft.rfft2(kernel(offsets[0][:, None] ** 2 + offsets[1] ** 2)).real
    spectrum = spectrum / (spline_spectra[0][:, None] * spline_spectra[1][: spectrum.shape[1]])
    return spectrum.T.flatten().reshape(spectrum.shape[::-1])  # a contiguous copy, in numpy and in torch


def convolve_masses(backend: FftBackend, masses: Any, kernel_spectrum: Any) -> Any:
    """Return the field of `masses`, of shape (row_count, 2 * column_count).

    Both axes are zero-padded against wrap-around. The row transforms skip the padding rows. The column
    transforms run on the transpose, because the last axis is faster.
    """
    fft = backend.fft
    row_count, column_count = masses.shape
    spectrum = fft.fft(fft.rfft(masses, 2 * column_count, 1).T, 2 * row_count, 1)
    spectrum *= kernel_spectrum
    return fft.irfft(fft.ifft(spectrum, None, 1)[:, :row_count].T, None, 1)
