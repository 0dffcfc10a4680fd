"""The unreduced losses of the standard model heads in transformers."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from typicality.errors import InputError

IGNORE_INDEX = -100
OVERRIDE_HINT = "override the trainer's row_losses, or use a sampler without weights"


class UnknownHeadError(InputError):
    """The logits and labels are not those of a standard head."""


def get_aligned_targets(model: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """Return the labels aligned with the logits, which shifts them by one for a causal language model."""
    labels: Tensor | None = inputs.get("shift_labels", inputs.get("labels"))
    if labels is None or "shift_labels" in inputs or labels.ndim != 2:
        return labels
    is_causal = (
        hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    )
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if is_causal else labels


def has_token_targets(inputs: Mapping[str, Any]) -> bool:
    """Whether the loss has one term per token, rather than one per row."""
    labels = inputs.get("shift_labels", inputs.get("labels"))
    return isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point()


def get_class_logits(outputs: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """Return the logits, of shape (row_count, class_count), if each row has one class label."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    labels = inputs.get("labels")
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    return logits.detach() if logits.shape[:-1] == (labels.numel(),) and logits.shape[1] > 1 else None


def compute_head_losses(
    logits: Tensor | None, targets: Tensor | None, problem_type: str | None, label_smoothing: float
) -> Tensor:
    """Return one loss per target: cross-entropy, unless `problem_type` selects another."""
    if logits is None or targets is None:
        raise UnknownHeadError(
            f"per-row losses need the model's logits and the batch's labels: {OVERRIDE_HINT}"
        )
    logits = logits.float()
    if problem_type == "regression" and logits.numel() == targets.numel():
        return F.mse_loss(logits.view_as(targets), targets.float(), reduction="none")
    if problem_type == "multi_label_classification" and logits.shape == targets.shape:
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    if targets.is_floating_point() or targets.numel() * logits.shape[-1] != logits.numel():
        raise UnknownHeadError(
            f"logits of shape {tuple(logits.shape)} do not hold class scores for labels of shape "
            f"{tuple(targets.shape)}: {OVERRIDE_HINT}"
        )
    # A custom loss may have another ignore_index.
    targets = targets.long().where((targets >= 0) & (targets < logits.shape[-1]), IGNORE_INDEX)
    losses = F.cross_entropy(
        logits.flatten(0, -2), targets.flatten(), reduction="none", label_smoothing=label_smoothing
    )
    return losses.view_as(targets)
