"""Per-row gradients compared with one backward pass per row."""

import numpy as np
import pytest
import torch
from torch import nn

from typicality import InputError
from typicality.torch import gradient_norms, gradient_sketches
from variance.problems import LOSSES, compute_reference_gradients, make_tensors

LOSS = LOSSES["softmax"]
X, Y = (tensor[:30] for tensor in make_tensors("softmax"))


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, batch_first=True)

    def forward(self, x):
        # vmap does not support this data-dependent branch.
        return self.lstm(x[..., None])[0][:, -1] * (1 if x.sum() > -100 else 2)


def make_network():
    torch.manual_seed(0)
    layers = nn.Linear(4, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dropout(), nn.Linear(40, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("make_model", [make_network, lambda: RecurrentModel().double()])
def test_norms_and_wide_sketches_are_exact_and_model_is_unchanged(make_model):
    model = make_model()
    norms = gradient_norms(model, LOSS, (X, Y))
    sketches = gradient_sketches(model, LOSS, (X, Y), width=1000)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = compute_reference_gradients(model.eval(), LOSS, X, Y)
    np.testing.assert_allclose(norms, np.linalg.norm(expected, axis=1))
    np.testing.assert_allclose(sketches, expected, atol=1e-6)


def test_sketches_preserve_inner_products_in_expectation():
    model = make_network().eval()
    gradients = compute_reference_gradients(model, LOSS, X, Y)
    sketches = np.hstack([gradient_sketches(model, LOSS, (X, Y), 32, seed) for seed in range(50)])
    expected = gradients @ gradients.T
    assert np.linalg.norm(sketches @ sketches.T / 50 - expected) < 0.1 * np.linalg.norm(expected)


def test_array_tuple_and_dict_datasets_give_equal_norms():
    model = make_network()
    dicts = [{"input": x, "labels": y, "path": "a"} for x, y in zip(X, Y, strict=True)]
    for dataset in (X.numpy(), Y.numpy()), list(zip(X, Y, strict=True)), dicts:
        np.testing.assert_allclose(gradient_norms(model, LOSS, dataset), gradient_norms(model, LOSS, (X, Y)))


@pytest.mark.parametrize(
    ("loss", "dataset", "message"),
    [
        (nn.CrossEntropyLoss(), (X, Y), 'reduction="none"'),
        (LOSS, (X, Y[1:]), "differ in length"),
        (LOSS, list(X), "a dataset item must be"),
        (LOSS, [{"input": X[0], "label": "cat"}], 'numeric "labels"'),
        (LOSS, iter(X), "map-style"),
        (LOSS, (torch.cat([X[:-1], X[:1] * torch.nan]), Y), "row 29"),
    ],
)
def test_invalid_input_raises(loss, dataset, message):
    with pytest.raises(InputError, match=message):
        gradient_norms(make_network(), loss, dataset)
