"""A control variate with an online estimate of its coefficient."""

from collections.abc import Mapping

import torch
from torch import Tensor

from typicality.core.validation import check_number
from typicality.errors import InputError


class ControlVariate:
    """Reduces the variance of an estimate X by returning X + c (Y - E Y), for a control Y of known mean.

    The variance is minimal at c = -Cov(X, Y) / Var(Y), with both summed over the tensor's elements. They
    are estimated by moving averages over previous calls only, so the result is unbiased for any c.

    Args:
        decay: The decay factor of the moving averages per call, above 0 and below 1.
        initial_coefficient: The value of c until Var(Y) has a positive estimate.

    Raises:
        InputError: If an argument is out of range.

    Example:
        ```python
        control = ControlVariate()
        weight.grad = control(weight.grad, cheap_batch_gradient, cheap_full_gradient)
        ```
    """

    def __init__(self, decay: float = 0.99, initial_coefficient: float = 0.0) -> None:
        self.decay = check_number("decay", decay, 0, 1, inclusive=False)
        self.initial_coefficient = check_number("initial_coefficient", initial_coefficient, -1e6, 1e6)
        # The keys are part of saved states: "centre" (the mean of X), "covariance", "variance" and "count".
        self._averages: dict[str, Tensor] = {}

    @property
    def coefficient(self) -> float:
        """The coefficient c that the next call will use."""
        return float(self._compute_coefficient())

    def __call__(self, estimate: Tensor, control: Tensor, mean: Tensor | float) -> Tensor:
        """Correct one sample of X, and update the coefficient.

        Args:
            estimate: A sample of X.
            control: The corresponding sample of Y.
            mean: The exact mean of Y.

        Returns:
            `estimate + c * (control - mean)`.

        Raises:
            InputError: If `estimate` and `control - mean` differ in shape.
        """
        deviation = control - mean
        if deviation.shape != estimate.shape:
            raise InputError(
                "estimate and control - mean must have the same shape, "
                f"not {tuple(estimate.shape)} and {tuple(deviation.shape)}"
            )
        corrected: Tensor = estimate + self._compute_coefficient() * deviation
        self._update_averages(estimate.detach(), deviation.detach(), corrected.detach())
        return corrected

    def state_dict(self) -> dict[str, Tensor]:
        """Return the moving averages, for `load_state_dict`."""
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the moving averages.

        Args:
            state: A result of `state_dict`.
        """
        self._averages = dict(state)

    def _compute_coefficient(self) -> Tensor | float:
        if not self._averages:
            return self.initial_coefficient
        covariance, variance = self._averages["covariance"], self._averages["variance"]
        return torch.where(variance > 0, -covariance / variance, self.initial_coefficient)

    def _update_averages(self, estimate: Tensor, deviation: Tensor, corrected: Tensor) -> None:
        previous = self._averages
        if not previous:  # the first call only initializes the mean of X, which the covariance needs
            zero = deviation.new_zeros((), dtype=torch.promote_types(deviation.dtype, torch.float32))
            self._averages = {
                "centre": corrected.clone(),
                "covariance": zero,
                "variance": zero,
                "count": zero,
            }
            return
        deviation = deviation.to(previous["variance"].dtype)
        samples = {
            "centre": corrected,
            "covariance": ((estimate - previous["centre"]) * deviation).sum(),
            "variance": deviation.square().sum(),
        }
        count = previous["count"] + 1
        # Cumulative averages at first, so that the first sample's weight falls quickly.
        sample_weight = (1 / (count + 1)).clamp(min=1 - self.decay)
        # Samples that overflow are skipped with `where`, as an `if` would synchronize with the device.
        is_finite = (samples["covariance"] + samples["variance"]).isfinite()
        self._averages = {"count": count}
        for name, sample in samples.items():
            updated = previous[name] + sample_weight * (sample - previous[name])
            self._averages[name] = updated.where(is_finite, previous[name])
