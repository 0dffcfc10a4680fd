"""`Sampler.get_metrics`, against the batches that were drawn."""

from itertools import chain, islice

import numpy as np
import pytest

from samplers.factories import make_index
from typicality import AdaptiveSampler, Index, StratifiedSampler, TypicalitySampler, UniformSampler

ROW_COUNT = 1200
INDEX = make_index(ROW_COUNT)
LENGTHS = np.random.default_rng(0).integers(1, 60, ROW_COUNT)
LOSSES = np.random.default_rng(1).exponential(size=ROW_COUNT) ** 3


@pytest.mark.parametrize("step_count", [0, 1, 17, 45])
@pytest.mark.parametrize(
    "sampler_type", [UniformSampler, StratifiedSampler, TypicalitySampler, AdaptiveSampler]
)
def test_coverage_counts_only_the_batches_drawn(sampler_type, step_count):
    sampler = sampler_type(INDEX, 30)
    drawn_rows = set()
    for batch in islice(chain(sampler.batches(0), sampler.batches(1)), step_count):
        drawn_rows.update(batch.indices)
        if sampler_type is AdaptiveSampler:
            sampler.update(batch.indices, LOSSES[batch.indices])
    metrics = sampler.get_metrics()
    assert metrics["coverage"] == len(drawn_rows) / ROW_COUNT
    assert all(type(value) is float for value in metrics.values())


def test_metrics_do_not_depend_on_earlier_calls():
    polled, unpolled = (StratifiedSampler(INDEX, 5, lengths=LENGTHS) for _ in range(2))
    for _ in islice(zip(polled.batches(0), unpolled.batches(0), strict=True), 150):
        metrics = polled.get_metrics()
    assert metrics == unpolled.get_metrics()
    assert metrics["coverage"] == 150 * 5 / ROW_COUNT


def test_padding_and_effective_sample_size_match_the_batches():
    sampler = StratifiedSampler(INDEX, 64, lengths=LENGTHS, max_tokens=600)
    batches = list(islice(sampler.batches(0), 20))
    rows, weights = map(np.concatenate, zip(*batches, strict=True))
    padded_count = sum(len(batch.indices) * LENGTHS[batch.indices].max() for batch in batches)
    metrics = sampler.get_metrics()
    assert metrics["padding"] == pytest.approx(1 - LENGTHS[rows].sum() / padded_count)
    assert metrics["effective_sample_size"] == pytest.approx(weights.sum() ** 2 / (weights**2).sum() / 20)


def test_variance_reduction_is_near_that_of_the_true_losses():
    sampler = AdaptiveSampler(INDEX, 30, delay=1)
    for batch in chain.from_iterable(map(sampler.batches, range(4))):
        sampler.update(batch.indices, LOSSES[batch.indices])
    expected = LOSSES.sum() / (LOSSES / sampler.rates).sum()
    assert 1.1 < sampler.get_metrics()["variance_reduction"] < expected


@pytest.mark.parametrize(("noisy_labels", "expected"), [(False, 0), (True, 0.25)])
def test_discounted_fraction_counts_probably_wrong_labels(noisy_labels, expected):
    index = Index("doubted", INDEX.arrays | {"doubt": np.tile(np.float32([0, 0.1, 0.3, 0.9]), 300)}, {})
    assert (
        AdaptiveSampler(index, 30, noisy_labels=noisy_labels).get_metrics()["discounted_fraction"] == expected
    )
