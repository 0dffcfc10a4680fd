"""Lemmas 2 and 3, and `typicality.theory`, compared with an enumeration of all batches."""

import numpy as np
import pytest

from theory.paper_formulas import compute_exact_moments, enumerate_batches, evaluate_lemma_3
from typicality import InputError
from typicality.theory import simple_error, two_stratum_error

HIGH, LOW = range(4), range(4, 10)
GRADIENTS = np.random.default_rng(0).normal(size=(10, 3))
FULL_GRADIENT = np.array([1.0, -2.0, 0.5])


def make_gradients(high_sum):
    """Return the gradients of H and of L. Their mean is FULL_GRADIENT, and H's sum to `high_sum`."""
    high = GRADIENTS[:4] - GRADIENTS[:4].mean(axis=0)
    low = GRADIENTS[4:] - GRADIENTS[4:].mean(axis=0)
    return high + high_sum / 4, low + (10 * FULL_GRADIENT - high_sum) / 6


def compute_exact_error(high, low):
    return sum(compute_exact_moments(np.concatenate([high, low]), enumerate_batches((HIGH, 3), (LOW, 2))))


@pytest.mark.parametrize("batch_size", range(1, 11))
def test_simple_error_matches_enumeration_as_in_lemma_2(batch_size):
    bias, variance = compute_exact_moments(GRADIENTS, enumerate_batches((range(10), batch_size)))
    assert bias == pytest.approx(0)
    assert simple_error(GRADIENTS, batch_size) == pytest.approx(variance)


@pytest.mark.parametrize("high_size", [1, 4, 7])
@pytest.mark.parametrize("sample_sizes", [(1, 1), (1, 3), (4, 1), (3, 2), (4, 3)])
def test_two_stratum_error_matches_enumeration(high_size, sample_sizes):
    n1, n2 = min(sample_sizes[0], high_size), sample_sizes[1]
    expected = compute_exact_moments(
        GRADIENTS, enumerate_batches((range(high_size), n1), (range(high_size, 10), n2))
    )
    assert two_stratum_error(GRADIENTS, np.arange(high_size), n1, n2) == pytest.approx(expected)


def test_sample_larger_than_stratum_raises():
    with pytest.raises(InputError, match="from_high"):
        two_stratum_error(GRADIENTS, np.arange(4), 5, 1)


def test_lemma_3_overestimates_by_known_term_when_low_gradients_cancel():
    high, low = make_gradients(10 * FULL_GRADIENT)
    excess = (1 - 3 / 4) * 3 / 5**2 * 4 / (4 - 1) * (6 / 4) ** 2 * (FULL_GRADIENT @ FULL_GRADIENT)
    assert evaluate_lemma_3(high, low, 3, 2) - compute_exact_error(high, low) == pytest.approx(excess)


def test_lemma_3_has_wrong_bias_under_assumption_4_as_printed():
    high, low = make_gradients(FULL_GRADIENT)
    gradients = np.concatenate([high, low])
    bias, _ = compute_exact_moments(gradients, enumerate_batches((HIGH, 3), (LOW, 2)))
    # Lemma 3 has the factor (beta - 1)^2 = 1 / 4.
    assert bias == pytest.approx((0.6 / 4 + 0.4 * 9 / 6 - 1) ** 2 * (FULL_GRADIENT @ FULL_GRADIENT))
    assert evaluate_lemma_3(high, low, 3, 2) > 1.5 * compute_exact_error(high, low)


def test_lemma_3_has_spurious_bias_when_high_mean_equals_full_mean():
    high, low = make_gradients(4 * FULL_GRADIENT)
    assert two_stratum_error(np.concatenate([high, low]), HIGH, 3, 2).squared_bias == pytest.approx(0)
    assert (
        evaluate_lemma_3(high, low, 3, 2) - compute_exact_error(high, low)
        > (FULL_GRADIENT @ FULL_GRADIENT) / 4
    )
