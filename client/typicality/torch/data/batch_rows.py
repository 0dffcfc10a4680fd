"""A batch's row indices and weights, and the reduction of its per-row losses to a weighted mean."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.samplers.batch import BatchShard
from typicality.samplers.draws import Draws
from typicality.torch.data.mixing import Mixup, convert_for_device, validate_mixup
from typicality.torch.data.mixup import MixingRecord

type FeedbackCallback = Callable[[BatchShard, Tensor | Array, Tensor | None], None]


class Rows:
    """The row indices and weights of a batch, as `Loader` yields them. It unpacks as `indices, weights`.

    Attributes:
        epoch: The batch's epoch.
        step: The batch's step within that epoch.

    Example:
        for (x, y), rows in loader:
            loss = rows.loss(F.cross_entropy(model(x), y, reduction="none"))
    """

    def __init__(
        self, shard: BatchShard, on_feedback: FeedbackCallback, mixing_record: MixingRecord | None = None
    ) -> None:
        self._mixing_record = mixing_record
        self.epoch = shard.epoch
        self.step = shard.step
        self._shard = shard
        self._on_feedback: FeedbackCallback | None = on_feedback

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.indices, self.weights))

    @property
    def indices(self) -> Tensor:
        """The row indices, on the CPU."""
        return torch.tensor(self._shard.batch.indices)

    @property
    def weights(self) -> Tensor:
        """The factor by which to multiply each row's loss before taking the mean, on the CPU.

        If timm or torchvision mixes the batch, these are the weights of the mixed inputs: read them after.
        """
        weights = torch.tensor(self._shard.batch.weights)
        if (record := self._mixing_record) is None:
            return weights
        record.were_weights_read = True
        if (mixing := record.get_mixing()) is None:
            return weights
        return torch.from_numpy(validate_mixup(mixing, weights).mix_weights(weights.numpy()))

    @property
    def draws(self) -> Draws | None:
        """For augmenting the batch antithetically, or None if the sampler does not count each row's draws."""
        return self._shard.draws

    @property
    def shard_scale(self) -> float:
        """The factor in `weights` that corrects for unequal shard sizes, from ranks or `max_tokens`."""
        return self._shard.scale or 1  # a shard of padding has scale 0, and weights of 0

    def loss(
        self,
        losses: Tensor,
        *,
        logits: Tensor | None = None,
        counts: Tensor | None = None,
        total: Tensor | float | None = None,
        mixup: Mixup | bool | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        """Reduce `losses` to their weighted mean. The first call per batch also reports them to the sampler.

        Args:
            losses: Unreduced losses, whose first axis is the batch's rows.
            logits: The model's outputs, for an adaptive sampler: see `AdaptiveSampler.update`. They are
                ignored with `mixup`, since they belong to no single row.
            counts: Each row's contribution to the divisor: its class weight, or its mask of unpadded tokens.
            total: The divisor itself, such as the sum of `count` over accumulated batches.
            mixup: `(partner, lam)`, if input i is `lam * x[i] + (1 - lam) * x[partner[i]]`. Loss i is then
                weighted by the product of both rows' weights, and the sampler attributes it to the two rows
                in proportions `lam` and `1 - lam`. By default, both are observed from the Mixup and CutMix of
                timm and torchvision. True or False states whether those mixed this batch, if that is unclear.
            scores: One value per row, to report to an adaptive sampler in place of `losses`.

        Returns:
            A scalar of at least 32 bits. With unit weights it is `losses.mean()`,
            `losses.sum() / counts.sum()` or `losses.sum() / total`.

        Raises:
            InputError: If a tensor's first axis is not the batch's rows, `mixup` is malformed or cannot be
                observed, or both `counts` and `total` are given.

        Example:
            losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            rows.loss(losses, counts=labels != -100).backward()
        """
        if counts is not None and total is not None:
            raise InputError("pass either counts or total, since each sets the divisor")
        shard = self._shard
        row_count = len(shard.normalized_weights)
        row_losses = sum_per_row("losses", losses, row_count)
        feedback = row_losses if scores is None else sum_per_row("scores", scores, row_count)
        # The common case takes one operation, in both the forward and the backward pass.
        is_plain_mean = counts is None and total is None and losses.ndim == 1
        row_weights = shard.normalized_weights if is_plain_mean else shard.batch.weights
        if (mixup := self._resolve_mixup(mixup)) is not None:
            mixing = validate_mixup(mixup, row_losses)
            row_weights = mixing.mix_weights(row_weights)
            logits = None
            if scores is None:
                feedback = mixing.attribute_losses(convert_for_device(row_losses, row_losses))
        if self._on_feedback is not None:
            self._on_feedback(shard, feedback, logits)
            self._on_feedback = None
        weights = _to_tensor_like(row_weights, row_losses)
        if is_plain_mean:
            return row_losses.dot(weights)

        divisor: Tensor | float = losses.numel()
        if total is not None:  # a sum over a shared divisor needs no correction for this shard's size
            divisor = _replace_zero(total) * self.shard_scale
        elif counts is not None:  # normalize the weights to mean 1, so that counts of 1 give the common case
            weighted_count = sum_per_row("counts", counts, row_count).to(row_losses).dot(weights)
            divisor = _replace_zero(weighted_count / _replace_zero(weights.mean()))
        return row_losses.dot(weights) / divisor

    def count(self, counts: Tensor) -> Tensor:
        """Compute this batch's contribution to the `total` of `loss`.

        Args:
            counts: A count or a mask, whose first axis is the batch's rows.

        Returns:
            The weighted sum of `counts`, as a scalar.

        Raises:
            InputError: If the first axis of `counts` is not the batch's rows.

        Example:
            total = sum(rows.count(batch["labels"] != -100) for batch, rows in accumulated_batches)
        """
        weights = self._shard.batch.weights
        row_counts = sum_per_row("counts", counts, len(weights))
        return row_counts.dot(_to_tensor_like(weights, row_counts)) / self.shard_scale

    def _resolve_mixup(self, mixup: Mixup | bool | None) -> Mixup | None:
        """Return the `(partner, lam)` that was passed or observed, if any."""
        resolved = None if isinstance(mixup, bool) else mixup
        if (record := self._mixing_record) is not None:
            if mixup is None or mixup is True:
                resolved = record.get_mixing(accept_candidate=mixup is True)
            record.is_consumed = True
        return resolved


def sum_per_row(name: str, values: Tensor, row_count: int) -> Tensor:
    """Sum all axes but the first, in at least 32 bits: half precision would overflow or round the weights."""
    # A tuple, since slicing a torch.Size takes as long as the dot product that follows.
    shape = tuple(values.shape) if isinstance(values, Tensor) else None
    if not shape or shape[0] != row_count:
        actual = type(values).__name__ if shape is None else f"shape {shape}"
        raise InputError(
            f"{name} must be a tensor whose first axis is the batch's {row_count} rows, not {actual}: "
            'compute the loss with reduction="none", and do not flatten, drop or pack rows'
        )
    if values.dtype not in (torch.float32, torch.float64):
        values = values.float()
    return values if len(shape) == 1 else values.flatten(1).sum(1)


def _to_tensor_like(values: Array | Tensor, reference: Tensor) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if reference.is_cpu and reference.dtype == tensor.dtype:  # this test is faster than a no-op `to`
        return tensor
    return tensor.to(reference.device, reference.dtype, non_blocking=True)


def _replace_zero(divisor: Any) -> Any:
    """Replace a divisor of 0, whose numerator is also 0, with 1. A branch would synchronize the device."""
    return divisor + (divisor == 0)
