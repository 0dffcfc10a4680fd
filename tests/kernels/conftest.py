import importlib.util

import pytest
import torch

from typicality_service.kernels.cpu.backend import CpuKernels
from typicality_service.kernels.gpu.backend import TorchKernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["numba", "torch", "triton"])
def kernels(request):
    """Each backend. Without a GPU, torch runs on the CPU and Triton in its interpreter."""
    if request.param == "triton":
        if not importlib.util.find_spec("triton"):
            pytest.skip("Triton is available only on Linux")
        from typicality_service.kernels.gpu.fused import TritonKernels

        return TritonKernels(DEVICE)
    if request.param == "torch":
        return TorchKernels(DEVICE)
    return CpuKernels()
