"""The default `AdaptiveSampler` converges to the minimizer of the user's own objective."""

from itertools import chain, islice

import numpy as np
import pytest
from scipy.special import expit

from samplers.factories import make_index
from typicality import AdaptiveSampler

ROW_COUNT = 8000
POSITIONS = np.arange(ROW_COUNT) / ROW_COUNT
SEGMENTS = (POSITIONS >= 0.5).astype(np.int64)
SEED_COUNT = 5


def fit_segment_means(labels, seed, epochs_run):
    """Fit one mean per segment by weighted SGD on the squared error, with a rate of 1 / step."""
    index = make_index(ROW_COUNT, labels=labels, line=POSITIONS)
    sampler = AdaptiveSampler(index, 40, seed, epochs=4, delay=1)
    batches = chain.from_iterable(sampler.batches(epoch) for epoch in range(4))
    sums, total_weights, means = np.zeros((3, 2))
    for rows, weights in islice(batches, round(epochs_run * len(sampler))):
        sampler.update(rows, (labels[rows] - means[SEGMENTS[rows]]) ** 2)
        sums += np.bincount(SEGMENTS[rows], weights * labels[rows])
        total_weights += np.bincount(SEGMENTS[rows], weights)
        means = sums / total_weights
    return means


def generate_conversions(rng):
    return (rng.random(ROW_COUNT) < np.where(SEGMENTS, 0.8, 0.2)).astype(np.int64)


def generate_counts(rng):
    return rng.poisson(np.where(SEGMENTS, 3.0, 0.3))


@pytest.mark.parametrize("epochs_run", [0.5, 1, 4])
@pytest.mark.parametrize("generate_labels", [generate_conversions, generate_counts])
def test_segment_means_match_the_data_also_when_training_stops_early(generate_labels, epochs_run):
    ratios = []
    for seed in range(SEED_COUNT):
        labels = generate_labels(np.random.default_rng(seed))
        expected = np.bincount(SEGMENTS, labels) / np.bincount(SEGMENTS)
        ratios.append(fit_segment_means(labels, seed, epochs_run) / expected)
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, atol=0.02)


def test_misspecified_model_reaches_the_minimizer_of_the_plain_mean():
    """A constant logit cannot fit both segments, so any reweighting of regions would move it."""
    labels = (np.random.default_rng(0).random(ROW_COUNT) < np.where(SEGMENTS, 0.5, 0.01)).astype(np.int64)
    sampler = AdaptiveSampler(make_index(ROW_COUNT, labels=labels, line=POSITIONS), 40, epochs=4)
    logit = 0.0
    for step, (rows, weights) in enumerate(chain.from_iterable(map(sampler.batches, range(4)))):
        sampler.update(rows, np.logaddexp(0, logit) - labels[rows] * logit)
        logit -= 0.3 * (1 - step / sampler.steps) * np.mean(weights * (expit(logit) - labels[rows]))
    assert expit(logit) == pytest.approx(labels.mean(), abs=0.005)


@pytest.mark.parametrize(("delay", "lengths"), [(1, None), (7, None), (1, np.arange(ROW_COUNT) % 50)])
def test_each_round_weights_hard_and_easy_rows_equally(delay, lengths):
    """A row's own loss changes its rate, which must not make its weight depend on that loss."""
    losses = np.random.default_rng(0).exponential(size=ROW_COUNT) ** 3
    is_hard = losses > np.median(losses)
    hard_shares = np.zeros(16)
    for seed in range(SEED_COUNT):
        sampler = AdaptiveSampler(make_index(ROW_COUNT), 200, seed, delay=delay, lengths=lengths)
        for step, (rows, weights) in enumerate(chain.from_iterable(map(sampler.batches, range(4)))):
            sampler.update(rows, losses[rows])
            hard_shares[step // 10] += weights[is_hard[rows]].sum() / weights.sum() / 10 / SEED_COUNT
    assert sampler.rates[is_hard].mean() > 1.2
    np.testing.assert_allclose(hard_shares, 0.5, atol=0.02)
