"""A mixture's fractions hold in the draws and in the weights, and the rows of a source count equally."""

import numpy as np
import pytest

from samplers.factories import make_index
from typicality import AdaptiveSampler, InputError, StratifiedSampler

ROW_COUNT = 603
INDEX = make_index(ROW_COUNT, labels=np.arange(ROW_COUNT) % 4)
SOURCES = np.random.default_rng(0).choice(["books", "code", "web"], ROW_COUNT, p=[0.05, 0.15, 0.8])
FRACTIONS = {"web": 0.5, "books": 0.2, "code": 0.3}
MIXTURE = {"sources": SOURCES, "fractions": FRACTIONS}
LENGTHS = np.where(SOURCES == "books", 30, 5) + np.arange(ROW_COUNT) % 7
# They differ both between and within the sources.
LOSSES = np.where(SOURCES == "code", 9.0, 1.0) * (1 + 8 * (np.arange(ROW_COUNT) % 2))
LENGTH_OPTIONS = [{}, {"lengths": LENGTHS}, {"lengths": LENGTHS, "max_tokens": 200}]


def measure_row_shares(sampler, epochs):
    """Return each row's share of the draws, and its mean coefficient in a step's loss."""
    draws, coefficients = np.zeros((2, ROW_COUNT))
    for epoch in range(epochs):
        for rows, weights in sampler.batches(epoch):
            if isinstance(sampler, AdaptiveSampler):
                sampler.update(rows, LOSSES[rows])
            np.add.at(draws, rows, 1)
            np.add.at(coefficients, rows, weights / len(rows))
    return draws / draws.sum(), coefficients / (epochs * len(sampler))


def sum_by_source(shares):
    return {name: shares[name == SOURCES].sum() for name in FRACTIONS}


@pytest.mark.parametrize("options", LENGTH_OPTIONS, ids=["plain", "lengths", "budget"])
@pytest.mark.parametrize("sampler_class", [StratifiedSampler, AdaptiveSampler])
def test_draws_and_objective_have_the_fractions(sampler_class, options):
    if sampler_class is AdaptiveSampler:
        options = options | {"epochs": 30, "delay": 2}
    draws, coefficients = measure_row_shares(sampler_class(INDEX, 20, **MIXTURE, **options), 30)
    assert sum_by_source(draws) == pytest.approx(FRACTIONS, abs=0.02)
    assert sum_by_source(coefficients) == pytest.approx(FRACTIONS, abs=0.015)
    is_web = SOURCES == "web"
    is_hard = LOSSES[is_web] > 1
    assert coefficients[is_web][is_hard].mean() == pytest.approx(coefficients[is_web].mean(), rel=0.06)
    if sampler_class is AdaptiveSampler:
        assert draws[is_web][is_hard].mean() > 1.25 * draws[is_web][~is_hard].mean()


@pytest.mark.parametrize("strata", ["clusters", "classes"])
def test_every_stratified_batch_has_the_fractions_and_needs_no_weights(strata):
    relative_shares = {name: 10 * fraction for name, fraction in FRACTIONS.items()}
    batches = np.array(
        list(StratifiedSampler(INDEX, 20, strata=strata, sources=SOURCES, fractions=relative_shares))
    )
    assert batches.shape == (31, 20)
    draw_counts = np.bincount(batches.ravel(), minlength=ROW_COUNT)
    for name, fraction in FRACTIONS.items():
        assert np.abs((SOURCES[batches] == name).sum(axis=1) - 20 * fraction).max() <= 2
        assert np.ptp(draw_counts[name == SOURCES]) <= 1


@pytest.mark.parametrize("options", [{}, {"epochs": 2}], ids=["stratified", "adaptive"])
def test_state_loads_only_with_the_same_mixture(options):
    sampler_class = AdaptiveSampler if options else StratifiedSampler
    sampler = sampler_class(INDEX, 20, **MIXTURE, **options)
    batches = sampler.batches(0)
    next(batches)
    state = sampler.state_dict()
    resumed = sampler_class(INDEX, 20, **MIXTURE, **options)
    resumed.load_state_dict(state)
    np.testing.assert_array_equal(next(resumed.batches()), next(batches))
    for other in ({}, {"sources": SOURCES, "fractions": FRACTIONS | {"web": 0.6}}):
        with pytest.raises(InputError, match="another mixture"):
            sampler_class(INDEX, 20, **other, **options).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": None}, "needs both sources"),
        ({"sources": SOURCES[1:]}, "source of every row"),
        ({"fractions": {"web": 1}}, "one key for each of the 3 sources"),
        ({"fractions": FRACTIONS | {"web": 0}}, r"fractions\['web'\] must be a number above 0"),
        ({"fractions": FRACTIONS | {"books": 1e-6}}, "less than one of an epoch's 620 draws"),
        ({"allocation": "neyman"}, "pass only one"),
    ],
)
def test_invalid_mixture_raises(options, message):
    with pytest.raises(InputError, match=message):
        StratifiedSampler(INDEX, 20, **MIXTURE | options)
