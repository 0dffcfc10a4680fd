"""Pretrained encoders on real GPUs, against the CPU."""

import numpy as np
import pytest
import torch

import typicality
from inputs.tiny_models import WORDS, encode_on_devices, save_image_model, save_text_model
from typicality_service.inputs.encoders import images, pretrained
from typicality_service.inputs.tables.spec import ColumnSpec

RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, 4 + row % 40)) for row in range(1500)] + [" ".join(WORDS * 20)]
IMAGES = RNG.integers(256, size=(600, 4, 4, 3), dtype=np.uint8).repeat(4, axis=1).repeat(4, axis=2)


@pytest.fixture(params=["text", "image", "default image preprocessing"])
def case(request, tmp_path, monkeypatch):
    """Return the data and the encoder."""
    if request.param == "text":
        save_text_model(tmp_path / "model", 0)
        return TEXTS, str(tmp_path / "model")
    save_image_model(tmp_path / "model", 0)
    encoder = f"timm/local-dir:{tmp_path / 'model'}"
    if request.param != "image":
        monkeypatch.setattr(images, "IMAGE_ENCODER", encoder)
    return IMAGES, encoder


def get_gpus():
    return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))


def test_float16_vectors_match_cpu(case, tmp_path):
    cpu_field, expected = encode_on_devices(*case, ("cpu",), tmp_path / "cpu")
    field, vectors = encode_on_devices(*case, get_gpus()[-1:], tmp_path / "gpu")
    assert field == cpu_field | {"precision": "float16"}
    # A random model's vectors are all similar, so the error is measured against their spread.
    assert 0 < np.linalg.norm(vectors - expected) < 0.1 * np.linalg.norm(expected - expected.mean(axis=0))


def test_vectors_do_not_depend_on_device_count_and_memory_is_freed(case, tmp_path):
    devices = ("cuda", *get_gpus())  # with a single GPU, two replicas share it
    _, expected = encode_on_devices(*case, devices[:1], tmp_path / "one")
    torch._C._cuda_clearCublasWorkspaces()
    allocated_bytes = torch.cuda.memory_allocated()
    _, vectors = encode_on_devices(*case, devices, tmp_path / "all")
    np.testing.assert_allclose(vectors, expected, atol=1e-6)
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() <= allocated_bytes


def test_default_build_encodes_on_gpu_and_places_its_own_rows(case, tmp_path):
    data, encoder = case
    index = typicality.build(data, encoder=encoder, embedding="none", store=tmp_path)
    assert index.info["input"]["fields"][0]["precision"] == "float16"
    assert typicality.place(index, data[:8], store=tmp_path).neighbours[:, 0].tolist() == list(range(8))


def test_batch_that_overflows_float16_is_repeated_in_float32():
    model = torch.nn.Linear(4, 4)
    inputs = np.full((3, 4), 1e6, np.float32)
    spec = ColumnSpec("image", "image", precision="float16")
    [vectors] = pretrained._run_model(pretrained._embed_image_batch, model, inputs, spec, get_gpus())
    np.testing.assert_allclose(vectors, model(torch.from_numpy(inputs)).detach(), atol=1e3)
