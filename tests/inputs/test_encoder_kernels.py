"""The int8 matrix product, attention and the activations, against numpy and torch."""

import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

from typicality_service.kernels.cpu.activations import add_and_normalize, apply_gelu
from typicality_service.kernels.cpu.attention import apply_attention
from typicality_service.kernels.cpu.quantized import allocate_output, apply_linear, quantize_linear

PRODUCT_SCRIPT = """
import numpy as np
from typicality_service.kernels.cpu import quantized

values = np.random.default_rng(0).standard_t(3, size=(32, 256)).astype(np.float32)
layer = quantized.quantize_linear(values, values[0, :32].copy())
result = quantized.apply_linear(values, layer, quantized.allocate_output(32, 32))
"""


def compute_product(inputs, weight, bias):
    return apply_linear(inputs, quantize_linear(weight, bias), allocate_output(len(inputs), len(weight)))


@pytest.mark.parametrize("seed", range(8))
def test_product_is_close_and_rows_are_independent(seed):
    rng = np.random.default_rng(seed)
    row_count, width, output_count = rng.integers(1, 20), 128 * rng.integers(1, 8), 32 * rng.integers(1, 4)
    row_scales = 10 ** rng.uniform(-4, 4, (row_count, 1))
    inputs = (rng.standard_t(3, size=(row_count, width)) * row_scales).astype(np.float32)
    weight = rng.normal(size=(output_count, width)).astype(np.float32)
    bias = np.zeros(output_count, np.float32)
    result, expected = compute_product(inputs, weight, bias), inputs @ weight.T
    assert (np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 0.06
    assert np.array_equal(compute_product(inputs[-1:], weight, bias), result[-1:])


def test_largest_possible_sums_do_not_overflow():
    """Each row is multiplied by itself and its negation, for every number of equal non-zero values."""
    rows = np.concatenate([np.tri(128), -np.tri(128), np.zeros((32, 128))]).astype(np.float32)
    bias = np.arange(len(rows), dtype=np.float32)
    np.testing.assert_allclose(compute_product(rows, rows, bias) - bias, rows @ rows.T, rtol=0.07)


def test_product_without_avx2_is_equal(tmp_path):
    script = f"{PRODUCT_SCRIPT}\nassert not quantized.has_avx2()\nnp.save('{tmp_path}/result.npy', result)"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    namespace = {}
    exec(PRODUCT_SCRIPT, namespace)
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), namespace["result"], atol=1e-3)


def test_activations_match_torch():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(3, 17, 45)) * np.array([1, 5, 100])[:, None, None]).astype(np.float32)
    tensor = torch.tensor(values)
    result = values.reshape(-1, 45).copy()
    apply_gelu(result)
    np.testing.assert_allclose(result, torch.nn.functional.gelu(tensor).flatten(0, 1), rtol=2e-4, atol=1e-3)
    result = values[0].copy()
    add_and_normalize(result, values[1], values[2, 0], values[2, 1], 0.5)
    expected = torch.nn.functional.layer_norm(tensor[0] + tensor[1], [45], tensor[2, 0], tensor[2, 1], 0.5)
    np.testing.assert_allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_attention_matches_torch_and_sequences_are_independent(seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.permutation([1, 16, 17, *rng.integers(1, 70, 3)])])
    shape = offsets[-1], rng.integers(1, 4), 4 * rng.integers(1, 10)
    projections = rng.normal(size=(shape[0], 3, *shape[1:])).astype(np.float32)
    projections[:, 0] *= 10.0 ** (seed % 3 - 1)  # from nearly uniform weights to logits that overflow exp
    result = np.empty(shape, np.float32)
    apply_attention(projections, offsets, result)
    for start, stop in pairwise(offsets):
        queries, keys, values = torch.tensor(projections[start:stop]).permute(1, 2, 0, 3)
        expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=1)
        np.testing.assert_allclose(result[start:stop], expected.transpose(0, 1), atol=2e-3)
        alone = np.empty_like(result[start:stop])
        apply_attention(projections[start:stop], np.array([0, stop - start]), alone)
        assert np.array_equal(alone, result[start:stop])
