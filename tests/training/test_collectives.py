"""The device on which ranks exchange values, for backends that need GPUs. tests/gpu runs real NCCL."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from training.launch import OFFLINE_ENVIRONMENT
from typicality.samplers.distributed import DistributedContext


@pytest.fixture
def create_group(tmp_path, monkeypatch):
    def create(backend):
        dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
        return DistributedContext.from_torch()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", OFFLINE_ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    yield create
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backend_config", "loss_device", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda:3", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo", "mps", "cpu"),
    ],
)
def test_loss_device_is_used_if_it_has_a_backend(
    create_group, monkeypatch, backend_config, loss_device, expected
):
    ranks = create_group("gloo")
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backend_config)
    assert str(ranks._select_device(torch.device(loss_device))) == expected


def test_group_without_a_named_backend_gathers_losses(create_group):
    rows, (scores,) = create_group(None).all_gather_columns(np.array([7, 3]), [np.float32([0.5, 2])], 3)
    assert rows.tolist() == [7, 3, 0]
    np.testing.assert_array_equal(scores.cpu(), [0.5, 2, np.nan])
