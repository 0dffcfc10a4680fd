"""With the model on a real GPU, training and the diagnostics give the same results as on the CPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from samplers.factories import make_index
from training import toy
from typicality import UniformSampler
from typicality.samplers.distributed import DistributedContext
from typicality.torch import SAGA, SVRG, Loader, compare, diagnose, gradient_norms, gradient_sketches
from variance.problems import LOSSES, ROW_COUNT, TARGETS, make_linear_model, make_tensors

LOSS = LOSSES["softmax"]
DATA = make_tensors("softmax")
INDEX = make_index(ROW_COUNT, labels=TARGETS["softmax"])


def train_with_adaptive_sampler(device):
    model = toy.make_model().to(device, torch.float64)
    optimizer = toy.make_optimizer(model)
    data = TensorDataset(toy.X.to(device, torch.float64), toy.Y.to(device))
    loader = Loader(data, toy.make_sampler("adaptive"))
    for _ in range(toy.EPOCHS):
        for (x, y), rows in loader:
            optimizer.zero_grad()
            rows.loss(cross_entropy(model(x), y, reduction="none")).backward()
            optimizer.step()
    return toy.flatten_parameters(model).cpu()


def train_with_saga(device):
    model = make_linear_model("softmax").to(device)
    x, y = (tensor.to(device) for tensor in DATA)
    optimizer = SAGA(model.parameters(), 0.5, model=model, loss=LOSS, rows=ROW_COUNT)
    for epoch in range(2):
        for rows, weights in UniformSampler(INDEX, 12).batches(epoch):
            optimizer.step(rows, x[rows], y[rows], weights)
    return toy.flatten_parameters(model).cpu()


def train_with_svrg(device):
    model = make_linear_model("softmax").to(device)
    x, y = (tensor.to(device) for tensor in DATA)
    optimizer = SVRG(model.parameters(), 0.5, adapt=True)
    optimizer.snapshot(lambda: LOSS(model(x), y).mean().backward())
    for rows in UniformSampler(INDEX, 12):
        optimizer.step(lambda rows=rows: LOSS(model(x[rows]), y[rows]).mean().backward())
    return toy.flatten_parameters(model).cpu()


def compute_gradient_norms(device):
    return gradient_norms(make_linear_model("softmax").to(device), LOSS, DATA)


def compute_gradient_sketches(device):
    return gradient_sketches(make_linear_model("softmax").to(device), LOSS, DATA, width=8)


def run_diagnose(device):
    report = diagnose(make_linear_model("softmax").to(device), LOSS, DATA, INDEX, batch_size=10, batches=20)
    return [report.simple_error, report.samplers["stratified"].alpha]


def run_compare(device):
    options = {"validation": DATA, "steps": 15, "batch_size": 10, "rates": [0.1]}
    result = compare(make_linear_model("softmax").to(device), LOSS, DATA, INDEX, **options)
    return [losses for _, _, losses in result.samplers.values()]


@pytest.mark.parametrize(
    "compute_result",
    [
        train_with_adaptive_sampler,
        train_with_saga,
        train_with_svrg,
        compute_gradient_norms,
        compute_gradient_sketches,
        run_diagnose,
        run_compare,
    ],
)
def test_gpu_result_matches_cpu(compute_result):
    np.testing.assert_allclose(compute_result("cuda"), compute_result("cpu"), rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_weighted_loss_does_not_synchronize_with_gpu():
    _, rows = next(iter(Loader(toy.DATA, toy.make_sampler("adaptive"))))
    losses = torch.ones(toy.BATCH_SIZE, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows.loss(losses).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_allclose(losses.grad.cpu(), rows.weights / toy.BATCH_SIZE, rtol=1e-6)


@pytest.mark.parametrize("backend", ["nccl", None])
def test_nccl_gathers_losses_on_their_own_device(tmp_path, monkeypatch, backend):
    """With several GPUs, the losses' device is not the current one."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        losses = torch.tensor([0.5, 2.0], device=device)
        context = DistributedContext.from_torch()
        results = [
            context.all_gather_columns(np.array([7, 3]), [scores], 3)
            for scores in (losses, losses.numpy(force=True))
        ]
        assert results[0][1].device == device
        for rows, (scores,) in results:
            assert rows.tolist() == [7, 3, 0]
            np.testing.assert_array_equal(scores.cpu(), [0.5, 2.0, np.nan])
    finally:
        dist.destroy_process_group()
