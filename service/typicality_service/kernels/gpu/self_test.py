"""Opens the GPU backend. The Triton kernels are used only after they match plain torch on that GPU."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from typicality.core.types import Array
from typicality.errors import InputError, TooLargeError
from typicality_service.kernels.base import InvertedLists, OptimizerState, StepSettings
from typicality_service.kernels.gpu.backend import TorchKernels, get_free_memory
from typicality_service.kernels.mesh import Mesh

_saved_precisions: list[str] = []  # a stack, with one entry per running build


def check_gpu(device: str, required_bytes: int) -> None:
    """Raise `InputError` if `device` fails its self-test, or `TooLargeError` if it lacks `required_bytes`."""
    try:
        with _use_default_settings(device):
            free_bytes = get_free_memory(device)
            if required_bytes <= free_bytes:
                select_verified_kernels(device)
                return
    except Exception as error:  # such as a card that torch has no kernels for, or one in exclusive use
        cause = str(error).partition("\n")[0]  # torch appends advice on debugging
        raise InputError(f"the GPU {device} failed its self-test: {type(error).__name__}: {cause}") from error
    raise TooLargeError(
        f"the build needs about {required_bytes / 2**30:.1f} GiB of GPU memory, "
        f"and {free_bytes / 2**30:.1f} GiB is free on {device}"
    )


@contextmanager
def open_gpu(device: str) -> Iterator[TorchKernels]:
    """Yield the GPU's kernels. Their memory is released on exit, as training may follow in this process."""
    try:
        with _use_default_settings(device):
            yield select_verified_kernels(device)(device)
    except torch.OutOfMemoryError as error:
        raise TooLargeError('the GPU ran out of memory; free GPU memory, or pass device="cpu"') from error
    finally:
        torch.cuda.empty_cache()


@contextmanager
def _use_default_settings(device: str) -> Iterator[None]:
    with (
        torch.cuda.device(device),  # Triton launches on the current device
        torch.autocast("cuda", enabled=False),
        # The thread that stores the stages' arrays reads them on the default stream.
        torch.cuda.stream(torch.cuda.default_stream()),
        use_full_precision(),
    ):
        yield


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32, which training scripts often enable. Its three digits cannot distinguish close rows."""
    matmul = torch.backends.cuda.matmul
    _saved_precisions.append(matmul.fp32_precision)
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = _saved_precisions.pop()  # the last build to exit restores the user's setting


@cache
def select_verified_kernels(device: str) -> type[TorchKernels]:
    """Return `TritonKernels` if it matches plain torch on `device`, and otherwise `TorchKernels`.

    An error in plain torch is raised, and is not cached.
    """
    reference = TorchKernels(device)
    expected = compute_test_outputs(reference)
    try:
        from typicality_service.kernels.gpu.fused import TritonKernels

        actual = compute_test_outputs(TritonKernels(device))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    except Exception as error:  # no Triton, no compiler, an unsupported GPU or a wrong result
        compute_test_outputs(reference)  # raises if the failure has corrupted the CUDA context
        logging.getLogger("typicality.gpu").warning(
            "the Triton kernels failed their self-test; using plain torch: %r", error
        )
        return TorchKernels
    return TritonKernels


def compute_test_outputs(kernels: TorchKernels) -> dict[str, Array]:
    """Run cuBLAS, cuFFT and each operation that has a Triton kernel on a small, fixed input."""
    point_count = 300
    k = 20
    generator = torch.Generator().manual_seed(0)
    points = kernels.to_device(
        torch.randn(point_count, 50, generator=generator, device="cpu", dtype=torch.float32)
    )
    indices, squared_distances = kernels.search_exact(points, points, k)
    weights = kernels.calibrate_affinities(squared_distances, perplexity=5)
    affinities = kernels.symmetrize_affinities(indices, weights, min_weight=0)
    mesh = Mesh(origin=(-5.0, -5.0), spacing=0.5, shape=(32, 24))
    positions = points[:, :2].contiguous()
    masses = squared_distances[:, 1].contiguous()
    lists = InvertedLists(points, kernels.to_device(torch.tensor([0, 70, 70, point_count])), points[:3])
    settings = StepSettings(exaggeration=2, learning_rate=2, momentum=0.5, max_displacement=5)
    field = kernels.scatter_to_mesh(positions, None, mesh)
    state = OptimizerState(positions.clone(), points[:, 2:4].contiguous(), torch.ones_like(positions))
    kernels.run_tsne_step(state, affinities, mesh, lambda: (field, field.mean()), settings)
    outputs = {
        "scatter_to_mesh": field,
        "scatter_to_mesh with masses": kernels.scatter_to_mesh(positions, masses, mesh),
        "interpolate_field": kernels.interpolate_field(positions, field, mesh),
        "run_tsne_step": state.positions,
        "search": kernels.create_searcher(lists)(points, k, probe_count=3)[1],
        "fft": kernels.fft.rfft(field).real,
    }
    return {
        name: kernels.to_host(output) for name, output in outputs.items()
    }  # synchronizes, to raise errors
