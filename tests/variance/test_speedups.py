"""The speed-ups of `compare` against known ones, and its metrics and Hugging Face models."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from training import text, toy
from typicality import InputError, StratifiedSampler, UniformSampler
from typicality.torch import compare
from typicality.torch.diagnostics.speedup import Measurements, estimate_speedups

BUDGETS = (0.5, 1.0, 2.0)
LOSS = torch.nn.CrossEntropyLoss(reduction="none")
ONE_RUN = {"samplers": {"stratified": StratifiedSampler}, "budgets": (), "seeds": 1, "check": False}


def simulate_speedups(speedup, rng, noise=0.02, seed_count=3, step_seconds=1.0):
    """Estimate a known speed-up, where the score is -log(steps) plus noise."""

    def measure(budget, seconds):
        return Measurements(rng.normal(-math.log(budget), noise, seed_count), np.full(seed_count, seconds))

    baselines = {budget: measure(budget, budget) for budget in BUDGETS}
    return estimate_speedups(measure(speedup, step_seconds), baselines)


def test_interval_covers_a_known_speedup():
    rng = np.random.default_rng(0)
    estimates, lows, highs, _ = zip(*(simulate_speedups(1.4, rng)[0] for _ in range(100)), strict=True)
    assert np.mean(estimates) == pytest.approx(1.4, abs=0.01)
    assert np.mean((np.array(lows) < 1.4) & (np.array(highs) > 1.4)) >= 0.87
    assert np.median(np.subtract(highs, lows)) < 0.2


@pytest.mark.parametrize(
    ("speedup", "expected_steps", "expected_seconds"),
    [
        (1.5, "1.50 (1.50 to 1.50)", "1.20 (1.20 to 1.20)"),
        (3, "> 2.00 (2.00 to inf)", "> 1.60 (1.60 to inf)"),
        (0.1, "< 0.50 (0.00 to 0.50)", "< 0.40 (0.00 to 0.40)"),
    ],
)
def test_speedups_count_step_time_and_are_not_extrapolated(speedup, expected_steps, expected_seconds):
    speedups = simulate_speedups(speedup, np.random.default_rng(0), noise=0, step_seconds=1.25)
    assert [*map(str, speedups)] == [expected_steps, expected_seconds]


def test_single_seed_ties_and_divergence_claim_no_speedup():
    assert simulate_speedups(1.5, np.random.default_rng(0), seed_count=1)[0][1:3] == (0, math.inf)
    saturated = Measurements(np.full(3, -1.0), np.ones(3))
    baselines = dict.fromkeys(BUDGETS, saturated)
    assert estimate_speedups(saturated, baselines)[0].estimate == 1
    diverged = Measurements(np.array([-1, np.inf, -1]), np.ones(3))
    assert estimate_speedups(diverged, baselines)[0].relation == "<"


def test_speedup_equals_that_of_separate_runs_at_each_budget():
    def run(steps, make_sampler, **options):
        arguments = toy.make_model(), LOSS, toy.DATA, toy.INDEX
        options |= {"steps": steps, "batch_size": 10, "rates": [0.01], "seeds": 2, "check": False}
        return compare(*arguments, validation=toy.DATA, samplers={"s": make_sampler}, **options)

    baseline_losses = [run(steps, UniformSampler).samplers["s"].losses[:, -1].mean() for steps in (20, 10, 5)]
    result = run(10, StratifiedSampler)
    expected = np.interp(result.samplers["s"].losses[:, -1].mean(), baseline_losses, np.log([2, 1, 0.5]))
    assert result.step_speedups["s"].estimate == pytest.approx(math.exp(expected))
    assert all(str(speedups["s"]) in str(result) for speedups in (result.step_speedups, result.time_speedups))


@pytest.mark.parametrize(("greater_is_better", "expected_rate"), [(True, 0.04), (False, 0.0025)])
def test_metric_selects_from_the_rates_around_learning_rate(greater_is_better, expected_rate):
    result = compare(
        *(toy.make_model(), LOSS, toy.DATA, toy.INDEX),
        validation=toy.DATA,
        steps=5,
        learning_rate=0.01,
        metric=lambda logits, targets: -LOSS(logits, targets).mean(),
        greater_is_better=greater_is_better,
        **ONE_RUN,
    )
    assert result.samplers["stratified"].learning_rate == expected_rate
    np.testing.assert_allclose(result.metrics["stratified"], -result.samplers["stratified"].losses, rtol=1e-5)


CLASS_DATA = [{"input_ids": tokens, "labels": len(tokens) % 2} for tokens in text.TEXTS]
make_classifier = partial(text.make_bert, transformers.BertForSequenceClassification)


@pytest.mark.parametrize(
    ("make_model", "loss", "dataset"),
    [
        (text.make_language_model, None, text.WORD_DATA),
        (make_classifier, None, CLASS_DATA),
        (make_classifier, LOSS, CLASS_DATA),
    ],
)
def test_hugging_face_model_trains_as_with_its_own_loss(make_model, loss, dataset):
    model = make_model()
    metric_arguments = []
    result = compare(
        *(model, loss, dataset, text.INDEX),
        validation=dataset,
        steps=3,
        batch_size=text.BATCH_SIZE,
        optimizer=torch.optim.SGD,
        rates=[0.5],
        collate_fn=text.pad_batch,
        metric=lambda *arguments: metric_arguments.append(arguments) or 0,
        **ONE_RUN,
    )
    reference = copy.deepcopy(model).train()
    for step, rows in zip(range(3), StratifiedSampler(text.INDEX, text.BATCH_SIZE), strict=False):
        reference.zero_grad()
        reference(**text.pad_batch([dataset[row] for row in rows])).loss.backward()
        torch.optim.SGD(reference.parameters(), 0.5 * (1 - step / 3)).step()
    expected = reference(**text.pad_batch(dataset)).loss.item()
    assert result.samplers["stratified"].losses[0, -1] == pytest.approx(expected, rel=1e-5)
    logits, targets = metric_arguments[-1]
    actual = torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
    assert actual.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0.1, "rates": [0.1]}, "either learning_rate or rates"),
        ({"budgets": [0]}, "each of budgets"),
        ({"baseline": UniformSampler(toy.INDEX, 10)}, "baseline must be a sampler class"),
        ({"loss": None}, "needs a Hugging Face model"),
    ],
)
def test_invalid_arguments_raise(options, message):
    arguments = {"model": toy.make_model(), "loss": LOSS, "dataset": toy.DATA, "index": toy.INDEX}
    with pytest.raises(InputError, match=message):
        compare(**arguments | options, validation=toy.DATA, check=False)
