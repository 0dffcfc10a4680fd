"""Algorithm 2: a set H that the user supplies, or that is selected from gradients."""

import numpy as np
import pytest

from samplers.factories import collect_batches, make_index
from typicality import InputError
from typicality.samplers import RepresentativeSampler, representative_rows
from typicality.theory import two_stratum_error

INDEX = make_index(200)
HIGH = np.arange(0, 200, 4)


def test_batches_have_the_exact_error_of_the_given_strata():
    gradients = np.random.default_rng(0).normal(size=(200, 3))
    gradients[HIGH] += 0.3
    indices, _ = collect_batches(RepresentativeSampler(INDEX, 10, high=HIGH), range(400))
    assert (np.isin(indices, HIGH).sum(axis=1) == 8).all()
    error = np.mean(np.sum((gradients[indices].mean(axis=1) - gradients.mean(axis=0)) ** 2, axis=1))
    assert error == pytest.approx(two_stratum_error(gradients, HIGH, 8, 2).error, rel=0.03)


def test_mask_and_row_indices_are_equivalent():
    by_mask = RepresentativeSampler(INDEX, 10, high=np.arange(200) % 4 == 0)
    assert list(by_mask) == list(RepresentativeSampler(INDEX, 10, high=HIGH[::-1]))
    with pytest.raises(InputError, match="another index"):
        RepresentativeSampler(INDEX, 10, high=HIGH + 1).load_state_dict(by_mask.state_dict())


@pytest.mark.parametrize(("match", "factor"), [("mean", 1), ("sum", 1 / 0.4)])
def test_selected_rows_satisfy_assumption_4(match, factor):
    gradients = np.random.default_rng(0).exponential(size=(1000, 10)) - 0.9
    high, full_gradient = representative_rows(gradients, 0.4, match=match), gradients.mean(axis=0)
    assert len(set(high)) == 400
    selected_error, baseline_error = (
        np.linalg.norm(gradients[rows].mean(axis=0) - factor * full_gradient)
        for rows in (high, np.arange(400))
    )
    assert selected_error < 0.02 * np.linalg.norm(full_gradient) < baseline_error / 10


@pytest.mark.parametrize(
    ("high", "message"),
    [([0, 200], "0 to 199"), ([-1], "0 to 199"), ([0.5], "row indices"), ([1, 1], "more than once")],
)
def test_invalid_high_raises(high, message):
    with pytest.raises(InputError, match=message):
        RepresentativeSampler(INDEX, 10, high=high)


def test_high_that_violates_condition_9_raises():
    with pytest.raises(InputError, match=r"condition \(9\)"):
        RepresentativeSampler(INDEX, 10, high=np.arange(190))
