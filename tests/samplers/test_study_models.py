"""The study's explicit training steps, against torch's."""

import numpy as np
import pytest
import torch
from benchmarks.study import cnn, mlp
from benchmarks.study.cnn import CNN, CONV2_CHANNELS, KERNEL_SIZE
from benchmarks.study.mlp import MLP, get_layer
from benchmarks.study.torch_cnn import TorchCNN
from torch import nn

RNG = np.random.default_rng(0)
WEIGHTS = RNG.random(6, np.float32) * 2


@pytest.fixture(autouse=True)
def disable_compilation(monkeypatch):
    """Compiling takes far longer than these few steps."""
    for module in (cnn, mlp):
        for name, value in vars(module).items():
            monkeypatch.setattr(module, name, getattr(value, "py_func", value))


def copy_layer(layers, layer, module, arrange):
    matrix, bias = (torch.from_numpy(part) for part in get_layer(layers.values, layers.shapes, layer))
    with torch.no_grad():
        module.weight.copy_(arrange(matrix))
        module.bias.copy_(bias)


@pytest.mark.parametrize(
    ("optimizer", "class_weights", "smoothing"), [("adam", [1, 5, 2], 0.0), ("sgd", [1, 1, 1], 0.1)]
)
def test_mlp_losses_match_torch(optimizer, class_weights, smoothing):
    x, y, class_weights = RNG.random((6, 4), np.float32), np.arange(6) % 3, np.float32(class_weights)
    model = MLP((4, 8), class_weights, optimizer, 0, smoothing)
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    for layer in range(2):
        copy_layer(model.layers, layer, network[2 * layer], torch.t)
    parameters = list(network.parameters())
    reference = (
        torch.optim.Adam(parameters, 0.02) if optimizer == "adam" else torch.optim.SGD(parameters, 0.02, 0.9)
    )
    loss = nn.CrossEntropyLoss(torch.from_numpy(class_weights), reduction="none", label_smoothing=smoothing)
    for _ in range(10):
        losses = loss(network(torch.from_numpy(x)), torch.from_numpy(y))
        reference.zero_grad()
        (losses * torch.from_numpy(WEIGHTS)).mean().backward()
        reference.step()
        np.testing.assert_allclose(model.step(x, y, WEIGHTS, 0.02)[0], losses.detach().numpy(), rtol=1e-3)


def test_cnn_outputs_match_torch():
    x, y = RNG.random((6, 784), np.float32), np.arange(6) % 10
    model, reference = CNN("sgd", 0), TorchCNN("sgd", 0)
    model.rng, reference.rng = np.random.default_rng(1), np.random.default_rng(1)
    for layer in range(2):
        conv = reference.network[2 * layer]
        copy_layer(
            model.layers,
            layer,
            conv,
            lambda m: m.T.reshape(m.shape[1], KERNEL_SIZE, KERNEL_SIZE, -1).movedim(3, 1),
        )
    dense = reference.network[5], reference.network[7]
    copy_layer(model.head.layers, 0, dense[0], lambda m: m.T.reshape(-1, 16, CONV2_CHANNELS).mT.flatten(1))
    copy_layer(model.head.layers, 1, dense[1], torch.t)
    for _ in range(10):
        model.step(x, y, WEIGHTS, 0.1)
        reference.step(x, y, WEIGHTS, 0.1)
    np.testing.assert_allclose(model.predict(x), reference.predict(x), atol=1e-4)
