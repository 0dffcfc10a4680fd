"""Inclusion probabilities, and the unbiasedness of every weighted estimator, over independent seeds."""

import numpy as np
import pytest
from scipy import stats

from samplers.factories import make_index
from typicality import AdaptiveSampler, Index, StratifiedSampler, TypicalitySampler

ROW_COUNT = 43
BATCH_SIZE = 10
SEED_COUNT = 600
CLASSES = np.repeat([0, 1, 2], [25, 13, 5])
BASE_INDEX = make_index(ROW_COUNT, gamma=0.4, labels=CLASSES)
INDEX = Index(
    "high leverage", BASE_INDEX.arrays | {"leverage": np.where(np.arange(ROW_COUNT) % 9, 0.5, 20)}, {}
)
LOSSES = np.random.default_rng(1).exponential(size=ROW_COUNT) ** 3


def get_first_epoch(sampler):
    return list(sampler.batches(0))


def make_trained_sampler(seed):
    sampler = AdaptiveSampler(INDEX, BATCH_SIZE, seed, epochs=2, delay=1, unbiased=True)
    for batch in sampler.batches(0):
        sampler.update(batch.indices, LOSSES[batch.indices])
    return sampler


def draw_adaptive_batch(seed):
    return [next(make_trained_sampler(seed).batches(1))]


def draw_screened_batch(seed):
    sampler = AdaptiveSampler(INDEX, 3 * BATCH_SIZE, seed, epochs=1)
    batch = next(sampler.batches(0))
    positions, weights = sampler.screen(batch, LOSSES[batch.indices], BATCH_SIZE)
    return [(batch.indices[positions], weights)]


def make_neyman_sampler(seed):
    return StratifiedSampler(INDEX, BATCH_SIZE, seed, strata="classes", allocation="neyman", spread=[1, 2, 9])


ESTIMATORS = {
    "typical": lambda seed: get_first_epoch(TypicalitySampler(INDEX, BATCH_SIZE, seed, unbiased=True)),
    "fading": lambda seed: get_first_epoch(TypicalitySampler(INDEX, BATCH_SIZE, seed, unbiased=True, fade=7)),
    "neyman": lambda seed: get_first_epoch(make_neyman_sampler(seed)),
    "one neyman step": lambda seed: get_first_epoch(make_neyman_sampler(seed))[2:3],
    "adaptive": draw_adaptive_batch,
    "screened": draw_screened_batch,
}


def sum_row_weights(batches, power=1.0):
    """Return each row's total weight in the mean over `batches`. An unbiased estimator gives 1 on average."""
    rows, weights = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    return np.bincount(rows, weights.astype(float) ** power, ROW_COUNT) * ROW_COUNT / len(rows)


def compute_min_p_value(samples, expected):
    """Return the minimum Bonferroni-corrected p-value for the means of single rows and of sets of rows."""
    row_sets = [
        *np.eye(ROW_COUNT),
        *(np.eye(3)[CLASSES].T),
        np.isin(np.arange(ROW_COUNT), INDEX.high),
        np.median(LOSSES) < LOSSES,
    ]
    deviations = (np.array(samples) - expected) @ np.array(row_sets, float).T
    standard_errors = np.maximum(
        deviations.std(axis=0) / np.sqrt(len(deviations)), 1e-5
    )  # a stratum's total may be constant
    return 2 * stats.norm.sf(np.abs(deviations.mean(axis=0) / standard_errors).max()) * len(row_sets)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_weighted_means_are_unbiased_and_perturbed_weights_are_detected(name):
    draws = [ESTIMATORS[name](seed) for seed in range(SEED_COUNT)]
    assert compute_min_p_value([sum_row_weights(batches) for batches in draws], 1) > 1e-3
    assert compute_min_p_value([sum_row_weights(batches, power=0.7) for batches in draws], 1) < 1e-4


def test_any_step_of_the_default_stratified_stream_is_uniform():
    batches = [get_first_epoch(StratifiedSampler(INDEX, BATCH_SIZE, seed))[1] for seed in range(SEED_COUNT)]
    assert compute_min_p_value([sum_row_weights([batch]) for batch in batches], 1) > 1e-3


def test_neyman_draws_in_proportion_to_size_times_deviation():
    counts = [
        sum_row_weights(get_first_epoch(make_neyman_sampler(seed)), power=0) for seed in range(SEED_COUNT)
    ]
    draws = np.array([13, 14, 23])  # 25 : 26 : 45, of 50
    assert compute_min_p_value(counts, (draws / np.bincount(CLASSES))[CLASSES] * ROW_COUNT / 50) > 1e-3


def test_independent_rounds_draw_at_the_rates():
    counts, rates = [], []
    for seed in range(SEED_COUNT):
        sampler = make_trained_sampler(seed)
        batch = next(sampler.batches(1))
        np.testing.assert_allclose(batch.weights, 1 / sampler.rates[batch.indices], rtol=1e-5)
        counts.append(sum_row_weights([batch], power=0))
        rates.append(sampler.rates)
    assert compute_min_p_value(counts, np.array(rates)) > 1e-3
    assert compute_min_p_value(counts, 1) < 1e-4
