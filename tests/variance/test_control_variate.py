"""ControlVariate's estimated coefficient, compared with its closed form."""

import pytest
import torch

from typicality import InputError
from typicality.torch import ControlVariate


def generate_samples(count, slope):
    """X has mean 50 and variance slope^2 + 1. Y has mean 3, variance 1 and covariance `slope` with X."""
    shared_noise, independent_noise = torch.randn(2, count, 8, generator=torch.Generator().manual_seed(0))
    return zip(50 + slope * shared_noise + independent_noise, 3 + shared_noise, strict=True)


@pytest.mark.parametrize("slope", [4.0, -0.5, 0.0])
def test_coefficient_converges_and_only_independent_noise_remains(slope):
    control = ControlVariate()
    corrected = torch.stack([control(x, y, 3.0) for x, y in generate_samples(600, slope)])[50:]
    assert control.coefficient == pytest.approx(-slope, abs=0.08)
    assert corrected.mean() == pytest.approx(50, abs=0.05)
    assert corrected.var() == pytest.approx(1, abs=0.07)


def test_coefficient_uses_previous_calls_only_and_is_restored_from_state():
    control = ControlVariate()
    restored = ControlVariate()
    for x, y in generate_samples(5, 2.0):
        restored.load_state_dict(control.state_dict())
        torch.testing.assert_close(control(x, y, 3.0), x + restored.coefficient * (y - 3))


def test_constant_control_and_overflow_keep_coefficient_finite():
    control = ControlVariate()
    ones = torch.ones(8)
    for _ in range(3):
        assert control(ones, ones, 1.0).equal(ones)
    control(ones * torch.inf, ones, 0.0)
    assert control(ones, ones, 0.0).equal(ones)


def test_shape_mismatch_raises():
    with pytest.raises(InputError, match="same shape"):
        ControlVariate()(torch.ones(3, 1), torch.ones(3), 0.0)
