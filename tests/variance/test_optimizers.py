"""SVRG and SAGA compared with scikit-learn's optimum, alone and with samplers."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from samplers.factories import make_index
from typicality import InputError
from typicality.errors import TooLargeError
from typicality.samplers import ImportanceSampler, StratifiedSampler, TypicalitySampler, UniformSampler
from typicality.torch import SAGA, SVRG
from typicality.variance.bounds import smoothness_bounds
from variance.problems import (
    LOSSES,
    ROW_COUNT,
    WEIGHT_DECAY,
    X,
    compute_optimum,
    compute_reference_gradients,
    make_linear_model,
    make_tensors,
)

INDEX = make_index(ROW_COUNT)
METHODS = ["svrg", "adaptive svrg", "saga"]


class TrainingRun:
    def __init__(self, method, loss_name="logistic", make_sampler=UniformSampler, wrapper=None):
        self.layer = make_linear_model(loss_name)
        self.model = self.layer if wrapper is None else wrapper(self.layer)
        self.loss = LOSSES[loss_name]
        self.x, self.y = make_tensors(loss_name)
        self.sampler = make_sampler(INDEX, 12)
        groups = [
            {"params": [self.layer.weight], "weight_decay": WEIGHT_DECAY},
            {"params": [self.layer.bias]},
        ]
        learning_rate = 0.15 if loss_name == "squared" else 0.6
        if method == "saga":
            self.optimizer = SAGA(groups, learning_rate, model=self.model, loss=self.loss, rows=ROW_COUNT)
        else:
            self.optimizer = SVRG(groups, learning_rate, adapt=method != "svrg")

    def compute_gradient(self, rows=slice(None), weights=1.0):
        losses = self.loss(self.model(self.x[rows]), self.y[rows]).ravel()
        (losses * torch.as_tensor(weights)).mean().backward()

    def train_epoch(self, epoch, snapshot=True):
        if snapshot and isinstance(self.optimizer, SVRG):
            self.optimizer.snapshot(self.compute_gradient)
        for rows, weights in self.sampler.batches(epoch):
            if isinstance(self.optimizer, SVRG):
                self.optimizer.step(partial(self.compute_gradient, rows, weights))
            else:
                self.optimizer.step(rows, self.x[rows], self.y[rows], weights)
        return self.layer.weight.detach().numpy().copy()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("loss_name", LOSSES)
def test_constant_learning_rate_converges_linearly(method, loss_name):
    run = TrainingRun(method, loss_name)
    optimum = compute_optimum(loss_name)
    distances = np.array([np.abs(run.train_epoch(epoch) - optimum).max() for epoch in range(44)])
    assert distances[-1] < 1e-6
    assert (distances[8:] < np.maximum(distances[:-8] / 8, 1e-10)).all()


@pytest.mark.parametrize("method", ["svrg", "saga"])
@pytest.mark.parametrize(
    "make_sampler",
    [StratifiedSampler, TypicalitySampler, partial(ImportanceSampler, scores=smoothness_bounds(X))],
)
def test_converges_to_optimum_with_any_sampler_including_biased(method, make_sampler):
    run = TrainingRun(method, make_sampler=make_sampler)
    for epoch in range(50):
        weights = run.train_epoch(epoch)
    assert np.abs(weights - compute_optimum("logistic")).max() < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_loaded_state_and_deep_copy_resume_exactly(method):
    first, second = TrainingRun(method), TrainingRun(method)
    file = io.BytesIO()
    first.train_epoch(0)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file)
    file.seek(0)
    for component, state in zip([second.model, second.optimizer], torch.load(file), strict=True):
        component.load_state_dict(state)
    final_weights = [
        run.train_epoch(1, snapshot=False).tolist() for run in [copy.deepcopy(first), first, second]
    ]
    assert final_weights[0] == final_weights[1] == final_weights[2]


def test_saga_linear_table_matches_full_gradient_table():
    make_sampler = partial(ImportanceSampler, scores=smoothness_bounds(X))
    linear = TrainingRun("saga", "softmax", make_sampler)
    general = TrainingRun("saga", "softmax", make_sampler, nn.Sequential)
    np.testing.assert_allclose(linear.train_epoch(0), general.train_epoch(0), atol=1e-12)
    shapes = [run.optimizer.state_dict()["state"][0]["table"].shape for run in (linear, general)]
    assert shapes == [(ROW_COUNT, 3), (ROW_COUNT, 15)]


@pytest.mark.parametrize("method", ["svrg", "saga"])
def test_weighted_step_is_unbiased(method):
    run = TrainingRun(method)
    probabilities = smoothness_bounds(X) / smoothness_bounds(X).sum()
    run.train_epoch(0)
    expected = compute_reference_gradients(run.model, run.loss, run.x, run.y).mean(axis=0)[-1]
    model_state, optimizer_state = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()])
    mean_direction = 0
    for row, probability in enumerate(probabilities):
        rows, weights = [row], [1 / (ROW_COUNT * probability)]
        if method == "svrg":
            run.optimizer.step(partial(run.compute_gradient, rows, weights))
        else:
            run.optimizer.step(rows, run.x[rows], run.y[rows], weights)
        mean_direction += probability * (model_state["bias"] - run.layer.bias).item() / 0.6
        run.model.load_state_dict(model_state)
        run.optimizer.load_state_dict(copy.deepcopy(optimizer_state))
    assert mean_direction == pytest.approx(expected)


def test_svrg_reuses_dropout_masks_and_updates_buffers_once():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    x = torch.randn(16, 4)
    optimizer = SVRG(model.parameters(), 0.1, model=model)
    initial_weight = model[0].weight.detach().clone()
    optimizer.snapshot(lambda: model(x).square().mean().backward())
    full_gradient = model[0].weight.grad.clone()
    optimizer.step(lambda: model(x[:4]).square().mean().backward())
    # At the snapshot, the two batch gradients cancel exactly.
    torch.testing.assert_close(model[0].weight, initial_weight - 0.1 * full_gradient)
    assert model[1].num_batches_tracked == 2


def test_svrg_misuse_raises_and_preserves_parameters():
    run = TrainingRun("svrg")
    with pytest.raises(InputError, match="call snapshot"):
        run.optimizer.step(run.compute_gradient)
    expected_weights = run.train_epoch(0)
    with pytest.raises(InputError, match="closure"):
        run.optimizer.step()
    with pytest.raises(InputError, match="call backward"):
        run.optimizer.step(lambda: None)
    np.testing.assert_array_equal(run.layer.weight.detach(), expected_weights)


def test_saga_raises_for_oversized_table_and_out_of_range_indices():
    model = nn.Sequential(nn.Linear(1000, 1000))
    loss = LOSSES["softmax"]
    with pytest.raises(TooLargeError, match="use SVRG"):
        SAGA(model.parameters(), 0.1, model=model, loss=loss, rows=10**8)
    with pytest.raises(TooLargeError, match="40,000 bytes"):
        SAGA(model.parameters(), 0.1, model=model[0], loss=loss, rows=10, max_bytes=1000)
    run = TrainingRun("saga")
    with pytest.raises(InputError, match="0 to 119"):
        run.optimizer.step([-1], run.x[:1], run.y[:1])
