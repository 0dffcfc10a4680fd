"""`ImportanceSampler`: its probabilities, weights and variance, and the bounds that supply its scores."""

import numpy as np
import pytest
from scipy import special, stats

from samplers.factories import collect_batches, make_index
from typicality import InputError
from typicality.samplers import ImportanceSampler
from typicality.variance.bounds import lipschitz_bounds, smoothness_bounds

INDEX = make_index(200)
SCORES = np.random.default_rng(1).lognormal(size=200) + 0.1


@pytest.mark.parametrize("stratify", [False, True])
def test_every_batch_position_follows_the_scores(stratify):
    indices, weights = collect_batches(
        ImportanceSampler(INDEX, 4, scores=SCORES, stratify=stratify), range(300)
    )
    probabilities = SCORES / SCORES.sum()
    for column in indices.T:
        assert stats.chisquare(np.bincount(column, minlength=200), probabilities * len(column)).pvalue > 1e-3
    np.testing.assert_allclose(weights, 1 / (200 * probabilities[indices]), rtol=1e-6)


def test_interval_search_matches_searchsorted_on_skewed_scores():
    scores = np.random.default_rng(0).random(200) ** 60
    sampler = ImportanceSampler(INDEX, 10, scores=scores, floor=1e-6)
    ends = np.cumsum(sampler.probabilities[INDEX.order] * 200)
    points = np.concatenate([np.linspace(0, 199.999, 5000), (ends[1:] + ends[:-1]) / 2])
    np.testing.assert_array_equal(
        sampler._find_intervals(points), np.searchsorted(ends, points, side="right")
    )
    assert sampler._find_intervals(np.array([200.0])) == 199


def test_rows_with_zero_score_remain_unbiased():
    scores = np.where(np.arange(200) < 100, 0, SCORES)
    indices, weights = collect_batches(ImportanceSampler(INDEX, 50, scores=scores, floor=0.1), range(500))
    assert weights.max() <= 11
    assert np.mean(weights * (indices < 100)) == pytest.approx(0.5, abs=0.015)


def test_gradient_norms_minimize_variance_and_stratification_reduces_it():
    angle = 3 * INDEX.embedding[:, :1]  # varies smoothly along the order
    gradients = SCORES[:, None] * np.hstack([np.cos(angle), np.sin(angle)])
    full_gradient = gradients.mean(axis=0)

    def measure_error(scores, stratify):
        indices, weights = collect_batches(
            ImportanceSampler(INDEX, 10, scores=scores, stratify=stratify), range(300)
        )
        return np.mean(
            np.sum(((gradients[indices] * weights[..., None]).mean(axis=1) - full_gradient) ** 2, axis=1)
        )

    min_error = (SCORES.mean() ** 2 - full_gradient @ full_gradient) / 10
    assert measure_error(SCORES, False) == pytest.approx(min_error, rel=0.05)
    assert measure_error(np.ones(200), False) > 2 * min_error
    assert measure_error(SCORES, True) < min_error / 5


def test_probabilities_are_invariant_to_score_scale():
    scaled, unscaled = (ImportanceSampler(INDEX, 10, scores=SCORES * scale) for scale in (1e306, 1))
    np.testing.assert_allclose(scaled.probabilities, unscaled.probabilities)


def test_plain_iteration_and_state_with_other_scores_raise():
    sampler = ImportanceSampler(INDEX, batch_size=10, scores=SCORES, seed=0)
    with pytest.raises(InputError, match="weights"):
        iter(sampler)
    with pytest.raises(InputError, match="another scores"):
        ImportanceSampler(INDEX, 10, scores=SCORES[::-1]).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (SCORES[1:], "each of 200 rows"),
        (np.zeros(200), "all zero"),
        (np.r_[SCORES[1:], -1], "row 199"),
        (np.r_[np.nan, SCORES[1:]], "row 0"),
        (["a"] * 200, "one number"),
    ],
)
def test_invalid_scores_raise(scores, message):
    with pytest.raises(InputError, match=message):
        ImportanceSampler(INDEX, 10, scores=scores)


def test_bounds_hold_and_are_tight():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 1)), rng.normal(size=6)
    padded = np.c_[x, np.ones(6)]
    w = rng.normal(size=(2, 4000))
    norms = np.linalg.norm(padded, axis=1)
    outputs = padded @ (3 * w / np.linalg.norm(w, axis=0))
    softmax = special.softmax(9 * rng.normal(size=(4000, 3)), axis=1)
    slopes = {
        "logistic": special.expit(9 * outputs).max(axis=1),
        "softmax": np.linalg.norm(softmax - [1, 0, 0], axis=1).max(),
        "squared": np.abs(outputs - y[:, None]).max(axis=1),
    }
    for loss, slope in slopes.items():
        ratios = slope * norms / lipschitz_bounds(x, loss, targets=y, radius=3)
        assert 0.99 < ratios.min() <= ratios.max() <= 1 + 1e-12
    grid = np.linspace(-1, 1, 2001)
    max_slope = np.gradient(special.expit(grid), grid).max()
    np.testing.assert_allclose(smoothness_bounds(x), max_slope * norms**2, rtol=1e-5)


def test_undefined_bound_raises():
    with pytest.raises(InputError, match="radius"):
        lipschitz_bounds(np.eye(3), "squared")
    with pytest.raises(InputError, match="not 'hinge'"):
        smoothness_bounds(np.eye(3), "hinge")
