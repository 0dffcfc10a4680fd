"""`diagnose` compared with exact errors, and `compare` with a reference training loop."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch

from samplers.factories import make_index
from typicality import InputError
from typicality.samplers import ImportanceSampler, RepresentativeSampler, TypicalitySampler
from typicality.theory import simple_error, two_stratum_error
from typicality.torch import compare, diagnose
from variance.problems import (
    LOSSES,
    ROW_COUNT,
    TARGETS,
    compute_reference_gradients,
    make_linear_model,
    make_tensors,
)

LOSS = LOSSES["softmax"]
DATA = make_tensors("softmax")
MODEL = make_linear_model("softmax")
INDEX = make_index(ROW_COUNT, labels=TARGETS["softmax"])
GRADIENTS = compute_reference_gradients(MODEL, LOSS, *DATA)


def test_diagnose_matches_exact_bias_variance_alpha_and_beta():
    high = np.argsort(GRADIENTS[:, 0])[:40]
    samplers = {"skewed": RepresentativeSampler(INDEX, 10, high=high)}
    report = diagnose(MODEL, LOSS, DATA, INDEX, samplers=samplers, batches=1500)
    measured = report.samplers["skewed"]
    expected = two_stratum_error(GRADIENTS, high, 8, 2)
    assert (measured.squared_bias, measured.variance) == pytest.approx(expected, rel=0.08)
    assert report.simple_error == pytest.approx(simple_error(GRADIENTS, 10))
    assert measured.alpha == pytest.approx(
        expected.error / report.simple_error, abs=1.5 * measured.alpha_margin
    )
    assert measured.alpha_margin < 0.05 * measured.alpha
    assert measured.beta == pytest.approx(8 * ROW_COUNT / (10 * 40))
    full_gradient = GRADIENTS.mean(axis=0)
    high_gradients = GRADIENTS[INDEX.high]
    estimates = np.array([high_gradients.mean(axis=0), high_gradients.sum(axis=0) / ROW_COUNT])
    gaps = np.linalg.norm(estimates - full_gradient, axis=1)
    assert [report.mean_gap, report.sum_gap] == pytest.approx(gaps / np.linalg.norm(full_gradient))


def test_diagnose_reports_every_sampler_by_default():
    report = diagnose(MODEL, LOSS, DATA, INDEX, batch_size=10, batches=200)
    errors = report.samplers
    assert len(errors) == 8
    assert all(name in str(report) for name in errors)
    assert errors["uniform"].alpha == pytest.approx(1, abs=0.1)
    assert max(errors[name].alpha for name in ("antithetic", "importance", "stratified")) < 0.9
    for name in ("uniform", "stratified", "neyman", "importance", "adaptive", "antithetic"):
        assert errors[name].squared_bias < 0.02 * errors[name].error
        assert errors[name].beta == pytest.approx(1, abs=0.05)
    assert errors["representative"].squared_bias < errors["typicality"].squared_bias / 2


def test_diagnose_omits_antithetic_sampler_when_service_is_not_installed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("typicality_service.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "typicality_service", None)
    report = diagnose(MODEL, LOSS, DATA, INDEX, batch_size=10, batches=2)
    assert len(report.samplers) == 7
    assert "antithetic" not in report.samplers


def test_compare_matches_reference_loop_at_best_learning_rate():
    validation = tuple(tensor[::3] for tensor in DATA)
    make_sampler = partial(ImportanceSampler, scores=np.arange(ROW_COUNT) + 20)
    options = {"steps": 10, "batch_size": 10, "optimizer": torch.optim.SGD, "rates": [1e3, 1e-3, 0.5]}
    result = compare(
        MODEL, LOSS, DATA, INDEX, validation=validation, samplers={"importance": make_sampler}, **options
    )
    model = copy.deepcopy(MODEL)
    for step, (rows, weights) in zip(range(10), make_sampler(INDEX, 10, 2).batches(0), strict=False):
        model.zero_grad()
        (LOSS(model(DATA[0][rows]), DATA[1][rows]) * torch.from_numpy(weights)).mean().backward()
        torch.optim.SGD(model.parameters(), 0.5 * (1 - step / 10)).step()
    learning_rate, is_at_boundary, losses = result.samplers["importance"]
    assert (learning_rate, is_at_boundary, losses.shape) == (0.5, False, (3, 10))
    assert losses[2, -1] == pytest.approx(LOSS(model(validation[0]), validation[1]).mean().item())


def test_compare_prints_plots_and_preserves_model_and_rng_state(tmp_path):
    weights = MODEL.weight.clone()
    rng_state = torch.get_rng_state()
    result = compare(MODEL, LOSS, DATA, INDEX, validation=DATA, steps=15, batch_size=10, rates=[1e-3, 0.1])
    assert MODEL.weight.equal(weights)
    assert torch.get_rng_state().equal(rng_state)
    assert str(result).count("at the boundary") == len(result.samplers) == 4
    assert len(result.plot(tmp_path / "plot.png").axes[0].lines) == 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_invalid_arguments_raise():
    with pytest.raises(InputError, match="120 rows"):
        diagnose(MODEL, LOSS, DATA, make_index(100))
    with pytest.raises(InputError, match="batch_size"):
        diagnose(MODEL, LOSS, DATA, INDEX, batch_size=ROW_COUNT)
    with pytest.raises(InputError, match="same gradient"):
        diagnose(MODEL, LOSS, tuple(tensor[[0] * ROW_COUNT] for tensor in DATA), INDEX, check=False)
    with pytest.raises(InputError, match="must be a sampler class"):
        compare(
            MODEL, LOSS, DATA, INDEX, validation=DATA, samplers={"instance": TypicalitySampler(INDEX, 10)}
        )
