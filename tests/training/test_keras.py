"""`PyDataset` under Keras's own `fit`, on the torch back end."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from training import toy
from typicality import ImportanceSampler, InputError, StratifiedSampler

keras = pytest.importorskip("keras")

from typicality.keras import PyDataset, SamplerCallback  # noqa: E402

# A copy, since sending toy.X to a worker process frees the memory that a view would use.
X, Y = toy.X.numpy().copy(), toy.LABELS


def make_model(dtype="float32"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype=dtype)])
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit(data, dtype="float32", **options):
    model = make_model(dtype)
    model.fit(data, verbose=0, shuffle=False, **options)
    return np.concatenate([variable.value.detach().numpy().ravel() for variable in model.weights])


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_unit_weights_give_the_stock_parameters(dtype):
    rows = np.concatenate(list(StratifiedSampler(toy.INDEX, 50)))
    options = {"dtype": dtype, "class_weight": {0: 1.0, 1: 2.0, 2: 0.5}}
    expected = fit(X[rows], y=Y[rows], batch_size=50, **options)
    np.testing.assert_array_equal(fit(PyDataset(X, Y, StratifiedSampler(toy.INDEX, 50)), **options), expected)


def test_weights_give_the_weighted_sum_of_row_gradients():
    def make_sampler():
        return ImportanceSampler(toy.INDEX, 50, scores=np.arange(toy.ROW_COUNT) + 10)

    user_weights = np.linspace(0.5, 2, toy.ROW_COUNT)
    kernel, bias = (variable.value.detach().numpy().astype(float) for variable in make_model().weights)
    for rows, weights in (batch for epoch in range(2) for batch in make_sampler().batches(epoch)):
        errors = torch.tensor(X[rows] @ kernel + bias).softmax(1).numpy() - np.eye(3)[Y[rows]]
        errors *= (weights * user_weights[rows])[:, None] / len(rows)
        kernel, bias = kernel - 0.1 * X[rows].T @ errors, bias - 0.1 * errors.sum(0)
    actual = fit(PyDataset(toy.X, toy.Y, make_sampler(), sample_weight=user_weights), epochs=2)
    np.testing.assert_allclose(actual, np.append(kernel, bias), atol=1e-5)


def test_manual_iteration_advances_the_epoch_and_keeps_structures():
    dataset = PyDataset({"row": np.arange(toy.ROW_COUNT), "x": X}, None, StratifiedSampler(toy.INDEX, 50))
    reference = StratifiedSampler(toy.INDEX, 50)
    for _ in range(2):
        assert [inputs["row"].tolist() for (inputs,) in dataset] == list(reference)
        dataset.on_epoch_end()


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # Keras converts its logs
def test_callback_resumes_at_the_initial_epoch_and_logs_metrics(tmp_path):
    reference = StratifiedSampler(toy.INDEX, 50)
    reference.set_epoch(3)
    rows = np.concatenate(list(reference))
    dataset = PyDataset(X, Y, StratifiedSampler(toy.INDEX, 50))
    callbacks = [SamplerCallback(dataset), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    actual = fit(dataset, initial_epoch=3, epochs=4, callbacks=callbacks)
    np.testing.assert_array_equal(actual, fit(X[rows], y=Y[rows], batch_size=50))
    (record,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert {name: float(record[f"sampler/{name}"]) for name in reference.get_metrics()} == pytest.approx(
        reference.get_metrics()
    )


def test_invalid_arguments_raise(monkeypatch):
    sampler = StratifiedSampler(toy.INDEX, 50)
    with pytest.raises(InputError, match="needs per-row losses"):
        PyDataset(X, Y, toy.make_sampler("adaptive"))
    with pytest.raises(InputError, match="x must be an array with the index's 201 rows"):
        PyDataset([X, X[1:]], Y, sampler)
    with pytest.raises(InputError, match="not aligned"):
        PyDataset(X, np.sort(Y), sampler)
    monkeypatch.setattr(keras.distribution, "distribution", lambda: SimpleNamespace(auto_shard_dataset=True))
    with pytest.raises(InputError, match="auto_shard_dataset=False"):
        PyDataset(X, Y, sampler.shard(0, 2))
