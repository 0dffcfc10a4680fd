"""Builds on a real GPU, in a process that also trains on it."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import references
import typicality
from typicality.torch import Loader


@pytest.fixture
def build_uncached(tmp_path_factory):
    """`typicality.build`, with a new store for every call."""
    return lambda data, **options: typicality.build(data, store=tmp_path_factory.mktemp("store"), **options)


@pytest.fixture(scope="module")
def large_data(blobs):
    """Enough rows for the GPU's inverted lists."""
    rows = np.tile(blobs[0][:, :40], (8, 1))
    return rows + np.random.default_rng(1).normal(size=rows.shape).astype(np.float32)


def test_default_build_uses_triton_and_matches_cpu_quality(build_uncached, large_data):
    index = build_uncached(large_data)
    cpu_index = build_uncached(large_data, device="cpu")
    assert (index.info["device"], index.info["built_by"]) == ("cuda", "triton-cuda")
    assert index.info["stages"]["neighbours"]["search"] == "ivf"
    assert references.compute_overlap(index.neighbours, cpu_index.neighbours) > 0.95
    assert index.info["quality"]["kl"] < 1.05 * cpu_index.info["quality"]["kl"]
    assert {name: (array.dtype, array.shape) for name, array in index.arrays.items()} == {
        name: (array.dtype, array.shape) for name, array in cpu_index.arrays.items()
    }


def test_build_ignores_and_preserves_global_torch_settings(build_uncached, blobs, large_data):
    expected = [build_uncached(data).digest for data in (blobs[0], large_data)]
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cuda"), torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            assert [build_uncached(data).digest for data in (blobs[0], large_data)] == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)


def test_build_runs_with_deterministic_algorithms(build_uncached, large_data):
    torch.use_deterministic_algorithms(True)
    try:
        assert build_uncached(large_data).info["quality"]["recall"] > 0.95
    finally:
        torch.use_deterministic_algorithms(False)


def test_build_releases_gpu_memory(build_uncached, large_data):
    build_uncached(large_data[:100])  # allocates cuBLAS's persistent workspace
    reserved_bytes = torch.cuda.memory_reserved()
    build_uncached(large_data)
    assert torch.cuda.memory_reserved() < reserved_bytes + 2**25


def test_place_and_extend_run_on_gpu(digits):
    x, y = digits
    base = typicality.build(torch.tensor(x[:1400], device="cuda"), y[:1400])
    assert np.array_equal(typicality.place(base, x[:1400]).embedding, base.embedding)
    extended = typicality.extend(base, x[1400:], y[1400:])
    assert extended.info["device"] == "cuda"
    expected_indices, _ = references.find_nearest_neighbours(x, 15)
    assert references.compute_overlap(extended.neighbours, expected_indices) > 0.99


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_workers_fork_after_gpu_build(build_uncached, digits):
    sampler = typicality.StratifiedSampler(build_uncached(digits[0]), 64)
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = Loader(TensorDataset(torch.arange(1797)), sampler, **options)
    assert sorted(torch.cat([rows for (rows,), _ in loader]).tolist()) == list(range(1797))
