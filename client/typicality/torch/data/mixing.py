"""The weights and the feedback of a batch whose rows were mixed in pairs.

The formulas take numpy arrays or tensors. On the CPU they use numpy, whose operations on a batch take a
fraction of torch's time. On another device they use tensors, so that nothing synchronizes with it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from typicality.core.types import Array
from typicality.errors import InputError

type Mixup = tuple[Tensor | Array | Sequence[int], Tensor | Array | float]  # (partner, lam)


class Mixing(NamedTuple):
    """Input i is `lam[i] * x[i] + (1 - lam[i]) * x[partner[i]]`.

    Both fields are arrays, or both are tensors. If `partner` is a permutation, `lam` may be one float.
    """

    partner: Any
    lam: Any

    def mix_weights(self, weights: Array) -> Any:
        """Return each input's weight. A pair is drawn in proportion to the product of its rows' rates."""
        partner, lam = self
        inverse_mean = len(weights) / (sum(weights.tolist()) or 1)  # faster than a numpy reduction
        own_weights: Any = weights if isinstance(partner, np.ndarray) else _copy_to_device(weights, partner)
        partner_factors = own_weights.take(partner) * inverse_mean
        if isinstance(lam, float):
            return own_weights if lam == 1 else own_weights * partner_factors
        return own_weights * partner_factors ** (lam != 1)

    @np.errstate(invalid="ignore")  # the sampler ignores the NaN of a row that is in no input
    def attribute_losses(self, losses: Any) -> Any:
        """Return each row's mean loss over the inputs, weighted by its coefficient in each."""
        partner, lam = self
        loss_sums = lam * losses
        if isinstance(lam, float):  # each row's coefficients sum to 1
            loss_sums[partner] += (1 - lam) * losses
            return loss_sums
        _scatter_add(loss_sums, partner, (1 - lam) * losses)
        return loss_sums / _scatter_add(1 * lam, partner, 1 - lam)


def validate_mixup(mixup: Mixup, reference: Tensor) -> Mixing:
    """Return `mixup` for `reference`, which has one value per row. See `convert_for_device` for its types."""
    if isinstance(mixup, Mixing):  # observed, so only its length can be wrong
        partner, lam = mixup.partner, mixup.lam
        if len(partner) == reference.numel():
            if reference.is_cpu:
                return mixup
            lam = lam if isinstance(lam, float) else convert_for_device(lam, reference)
            return Mixing(convert_for_device(partner, reference), lam)
    elif isinstance(mixup, tuple | list) and len(mixup) == 2:
        partner, lam = (torch.as_tensor(part).flatten() for part in mixup)
        row_count = reference.numel()
        if len(partner) == row_count and not partner.is_floating_point() and len(lam) in (1, row_count):
            parts = partner.long(), lam.to(reference.dtype).expand(row_count)
            return Mixing(*(convert_for_device(part, reference) for part in parts))
    raise InputError(
        "mixup must be (partner, lam): the position in the batch of each row's partner, and the mixing "
        "coefficient as a scalar or per row"
    )


def convert_for_device(values: Tensor | Array, reference: Tensor) -> Any:
    """Return `values` as an array if `reference` is on the CPU, or else as a tensor on its device."""
    if reference.is_cpu:
        return values if isinstance(values, np.ndarray) else values.numpy(force=True)
    return _copy_to_device(values, reference)


def _copy_to_device(values: Tensor | Array, reference: Tensor) -> Tensor:
    return torch.as_tensor(values).detach().to(reference.device, non_blocking=True)


def _scatter_add(target: Any, positions: Any, values: Any) -> Any:
    """Add `values` to `target` at `positions`, in place, and return `target`."""
    if isinstance(target, np.ndarray):
        np.add.at(target, positions, values)
        return target
    return target.index_add_(0, positions, values)
