"""The self-test and whole builds on the torch backend, as far as they run without a GPU."""

import importlib.util

import numpy as np
import pytest
import torch

import references
import typicality
from processes import run_python
from typicality.core.arrays import ChunkedArray
from typicality_service.building.pipeline import Pipeline
from typicality_service.inputs.dataset import Dataset
from typicality_service.kernels.base import GPU_LANDMARKS
from typicality_service.kernels.gpu import backend, self_test
from typicality_service.stage_cache import open_stage_context

requires_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is available only on Linux"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_torch_pipeline(data, landmark_count=GPU_LANDMARKS, **params):
    kernels = backend.TorchKernels(DEVICE, workspace_bytes=2**24)
    kernels.max_exact_points = 1000
    kernels.landmark_count = landmark_count
    with open_stage_context(None, kernels, lambda *_: None) as context:
        pipeline = Pipeline(context, Dataset(ChunkedArray(data)), typicality.BuildParams(**params))
        return pipeline.compute_results()


def test_torch_build_matches_cpu_quality(digits):
    data, _ = digits
    arrays, metadata = run_torch_pipeline(data)
    cpu_index = typicality.build(data, device="cpu")
    indices, squared_distances = references.find_nearest_neighbours(data, 90)
    conditional = references.compute_conditional_affinities(squared_distances, 30)
    joint = references.compute_joint_affinities(indices, conditional)
    assert metadata["neighbours"]["search"] == "ivf"
    assert references.compute_overlap(arrays["neighbours"], indices[:, :15]) > 0.95
    cpu_divergence = references.compute_kl_divergence(joint, cpu_index.embedding)
    assert references.compute_kl_divergence(joint, arrays["embedding"]) < 1.03 * cpu_divergence


def test_torch_build_merges_duplicates_and_interpolates_from_landmarks(blobs):
    data, labels = (array[:1500] for array in blobs)
    arrays, metadata = run_torch_pipeline(
        np.concatenate([data, data]), landmark_count=1000, quality="fast", metric="cosine"
    )
    assert metadata["reduce"]["distinct"] == 1500
    assert metadata["neighbours"]["landmarks"] == 500
    embedding, duplicate_embedding = np.split(arrays["embedding"], 2)
    assert np.array_equal(embedding, duplicate_embedding)
    indices, _ = references.find_nearest_neighbours(embedding, 5)
    assert (labels[indices] == labels[:, None]).mean() > 0.99


@pytest.mark.parametrize(
    "data", [np.ones((9, 2)), np.eye(3), np.eye(5, dtype=bool), np.arange(20, dtype=np.uint16)]
)
def test_torch_build_accepts_degenerate_input(data):
    arrays, _ = run_torch_pipeline(data, quality="fast")
    assert arrays["embedding"].shape == (len(data), 2)
    assert (arrays["density"] > 0).all()


def test_torch_build_ignores_default_dtype(blobs):
    data = np.repeat(blobs[0][:1100], 2, axis=0)
    expected, _ = run_torch_pipeline(data, quality="fast")
    torch.set_default_dtype(torch.bfloat16)
    try:
        actual, _ = run_torch_pipeline(data, quality="fast")
        np.testing.assert_equal(actual, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_tf32_is_disabled_until_last_build_exits():
    matmul = torch.backends.cuda.matmul
    contexts = [self_test.use_full_precision() for _ in range(2)]
    original_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        for context in contexts:
            context.__enter__()
        for context in contexts:
            assert matmul.fp32_precision == "ieee"
            context.__exit__(None, None, None)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = original_precision


@requires_triton
def test_self_test_accepts_correct_kernels_and_rejects_incorrect_ones(monkeypatch, caplog):
    from typicality_service.kernels.gpu import fused

    assert self_test.select_verified_kernels.__wrapped__(DEVICE) is fused.TritonKernels
    monkeypatch.setattr(fused, "FIXED_POINT_SCALE", fused.FIXED_POINT_SCALE * 1.01)
    assert self_test.select_verified_kernels.__wrapped__(DEVICE) is backend.TorchKernels
    assert "failed their self-test" in caplog.text


COMPILE_SCRIPT = """
import warnings
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from typicality_service.kernels.gpu import fused, self_test

def compile_only(kernel, *arguments, grid, warmup, **constants):
    warnings.simplefilter("error", UserWarning)
    options = {name: constants.pop(name) for name in constants.keys() - set(kernel.arg_names)}
    values = dict(zip(kernel.arg_names, arguments))
    constants |= {name: None for name in values if values[name] is None}
    names = kernel.arg_names
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in names}
    source = ASTSource(kernel, signature, constants)
    ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["ptx"]
    print(kernel.__name__, "sm_90" in ptx, "wgmma" in ptx)
    for name in {"scores", "indices"} & values.keys():
        values[name].zero_()

JITFunction.run = compile_only
self_test.compute_test_outputs(fused.TritonKernels("cpu"))
"""


@requires_triton
def test_every_triton_kernel_compiles_for_hopper(tmp_path):
    lines = run_python(COMPILE_SCRIPT, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    # Each line has a kernel's name, whether it targets sm_90, and whether it uses tensor cores.
    assert set(lines) == {
        "scatter_to_mesh True False",
        "interpolate_field True False",
        "apply_gradient_step True False",
        "scan_lists True True",
    }


def test_blas_is_serial_in_a_build_on_any_thread():
    script = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
from typicality_service.kernels.devices import open_kernels

def get_max_blas_threads():
    return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")

def measure_in_build():
    with open_kernels("cpu"):
        return get_max_blas_threads()

before = get_max_blas_threads()
counts = [measure_in_build(), ThreadPoolExecutor().submit(measure_in_build).result()]
print(*counts, get_max_blas_threads() == before)
"""
    assert run_python(script, OPENBLAS_NUM_THREADS="2") == "1 1 True"


def test_pipeline_import_loads_no_store_server_faiss_or_torch():
    module_names = run_python(
        "import sys, typicality_service.building.pipeline, typicality_service.kernels.devices; "
        "print(*sys.modules)"
    )
    assert not {"faiss", "zarr", "obstore", "fastapi", "dask", "httpx2", "torch"} & set(module_names.split())
