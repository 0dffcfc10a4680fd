"""Encoding on several devices. torch accepts any index for the CPU, so "cpu:1" stands for a second device."""

import threading
import weakref

import numpy as np
import pytest
import torch

import typicality
from inputs.tiny_models import IMAGES, TEXTS, encode_on_devices, save_image_model, save_text_model
from typicality_service.inputs.encoders import images, pretrained, replicas, text
from typicality_service.kernels import devices

DEVICES = ("cpu:1", "cpu:3")


@pytest.fixture(params=["text", "image"])
def case(request, tmp_path):
    """Return the data, the encoder, and the name of the function that runs a batch."""
    if request.param == "text":
        save_text_model(tmp_path / "model", 0)
        return TEXTS, str(tmp_path / "model"), "_embed_text_batch"
    save_image_model(tmp_path / "model", 0)
    return IMAGES, f"timm/local-dir:{tmp_path / 'model'}", "_embed_image_batch"


def test_devices_run_at_once_and_give_the_vectors_of_one_device(case, tmp_path, monkeypatch):
    data, encoder, function_name = case
    monkeypatch.setattr(devices, "THREAD_COUNT", 3)
    monkeypatch.setattr(text, "BATCH_SIZE", 5)
    monkeypatch.setitem(images.BATCH_SIZES, "cpu", 1)
    expected_field, expected = encode_on_devices(data, encoder, ("cpu",), tmp_path / "one")
    embed_batch = getattr(pretrained, function_name)
    barrier = threading.Barrier(len(DEVICES), timeout=120)
    locks = {device: threading.Lock() for device in DEVICES}
    parameters = {}

    def embed_with_other_device(model, device, batch):
        assert locks[device].acquire(blocking=False)
        if device not in parameters:
            parameters[device] = weakref.ref(next(model.parameters()).untyped_storage())
            barrier.wait()
            assert parameters[DEVICES[0]]() is not parameters[DEVICES[1]]()
        assert parameters[device]() is next(model.parameters()).untyped_storage()
        results = embed_batch(model, device, batch)
        locks[device].release()
        return results

    monkeypatch.setattr(pretrained, function_name, embed_with_other_device)
    field, vectors = encode_on_devices(data, encoder, DEVICES, tmp_path / "two")
    assert field == expected_field
    assert np.array_equal(vectors, expected)
    assert [parameters[device]() for device in DEVICES] == [None, None]


def test_batch_is_halved_until_it_fits_in_memory(case, tmp_path, monkeypatch):
    data, encoder, function_name = case
    _, expected = encode_on_devices(data, encoder, ("cpu",), tmp_path / "whole")
    embed_batch = getattr(pretrained, function_name)
    max_rows = 4

    def embed_in_limited_memory(model, device, batch):
        if len(batch) > max_rows:
            raise torch.OutOfMemoryError
        return embed_batch(model, device, batch)

    monkeypatch.setattr(pretrained, function_name, embed_in_limited_memory)
    np.testing.assert_allclose(
        encode_on_devices(data, encoder, DEVICES, tmp_path / "halved")[1], expected, atol=1e-5
    )
    max_rows = 0
    with pytest.raises(typicality.TooLargeError, match="ran out of GPU memory"):
        encode_on_devices(data, encoder, DEVICES, tmp_path / "failed")
    assert not replicas._replicas and not replicas._busy_devices
