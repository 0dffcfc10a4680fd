"""Per-row gradients, their norms and their low-dimensional sketches."""

import warnings
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from typicality.core.types import Array
from typicality.core.validation import check_finite, check_integer
from typicality.torch.diagnostics.objective import (
    CHUNK_ROWS,
    DatasetLike,
    Examples,
    LossFunction,
    Objective,
    compute_row_losses,
    eval_mode,
)

MAX_CHUNK_VALUES = 1 << 22  # rows times parameters, in the per-row gradients of one chunk


class GradientStatistics(NamedTuple):
    """Each row's gradient norm and sketch, and the full gradient as a flat float64 tensor on the CPU."""

    norms: Array
    sketches: Array
    full_gradient: Tensor


def compute_row_gradients(
    model: nn.Module, loss: LossFunction, parameters: Mapping[str, Tensor], examples: Examples
) -> Tensor:
    """Return one flat gradient per row of `examples`, of shape (rows, parameters)."""

    def compute_loss(values: dict[str, Tensor], example: Examples) -> Tensor:
        outputs = functional_call(model, values, example.args, example.kwargs)
        return compute_row_losses(loss, outputs, example.targets)[0]

    values = {name: parameter.detach() for name, parameter in parameters.items()}
    row_count = len(examples.targets)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            compute_gradients = vmap(grad(compute_loss), in_dims=(None, 0), randomness="different")
            # Under vmap, the model sees each row as a batch of size 1.
            gradients = compute_gradients(values, examples.apply(lambda tensor: tensor[:, None]))
        return torch.cat([gradient.reshape(row_count, -1) for gradient in gradients.values()], dim=1)
    except RuntimeError:  # vmap supports neither recurrent layers nor data-dependent control flow
        values = {name: value.requires_grad_() for name, value in values.items()}
    row_gradients = []
    # The backward pass of cuDNN's RNNs requires training mode.
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        for row in range(row_count):
            row_loss = compute_loss(values, examples.apply(itemgetter(slice(row, row + 1))))
            gradients = torch.autograd.grad(row_loss, list(values.values()), materialize_grads=True)
            row_gradients.append(torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients]))
    return torch.stack(row_gradients)


def compute_gradient_statistics(objective: Objective, sketch_width: int, seed: int = 0) -> GradientStatistics:
    """Compute all per-row gradients once, in evaluation mode. `sketch_width=0` gives empty sketches."""
    row_count = len(objective)
    parameter_count = sum(parameter.numel() for parameter in objective.parameters.values())
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    # A count sketch: each gradient component is added, with a random sign, to one random bucket.
    buckets = torch.from_numpy(rng.integers(max(sketch_width, 1), size=parameter_count)).to(objective.device)
    signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), parameter_count)).to(objective.device)
    norms = np.empty(row_count)
    sketches = np.empty((row_count, min(sketch_width, parameter_count)), np.float32)
    gradient_sum = torch.zeros(parameter_count, dtype=torch.float64)
    chunk_size = min(max(MAX_CHUNK_VALUES // parameter_count, 1), CHUNK_ROWS)
    with eval_mode(objective.model):
        for rows in objective.iter_chunks(chunk_size):
            examples = objective.load_examples(rows)
            gradients = compute_row_gradients(objective.model, objective.loss, objective.parameters, examples)
            gradients = gradients.detach().to(torch.promote_types(gradients.dtype, torch.float32))
            norms[rows] = torch.linalg.vector_norm(gradients, dim=1).cpu().numpy()
            gradient_sum += gradients.sum(dim=0).cpu()
            if 0 < sketch_width < parameter_count:
                projected = gradients.new_zeros(len(rows), sketch_width)
                gradients = projected.scatter_add_(1, buckets.expand_as(gradients), gradients * signs)
            sketches[rows] = gradients[:, :sketch_width].cpu().numpy()
    check_finite("the gradient is", np.isfinite(norms))
    return GradientStatistics(norms, sketches, gradient_sum / row_count)


def gradient_norms(model: nn.Module, loss: LossFunction, dataset: DatasetLike) -> Array:
    """Compute the norm of each row's gradient: the scores that minimize `ImportanceSampler`'s variance.

    The norms become stale as the model trains.

    Args:
        model: Runs in evaluation mode. Its parameters, `.grad` attributes and mode are preserved.
        loss: Maps the model's outputs and the targets to one loss per row.
        dataset: A tuple of tensors, or a dataset of (inputs..., target) tuples or of dicts with "labels".

    Returns:
        One Euclidean norm per row, over all trainable parameters.

    Raises:
        InputError: If `loss` returns a reduced value, `dataset` has another form, or a gradient is not
            finite.

    Example:
        ```python
        scores = gradient_norms(model, torch.nn.CrossEntropyLoss(reduction="none"), (X, y))
        sampler = typicality.ImportanceSampler(index, 50, scores=scores)
        ```
    """
    return compute_gradient_statistics(Objective(model, loss, dataset), sketch_width=0).norms


def gradient_sketches(
    model: nn.Module, loss: LossFunction, dataset: DatasetLike, width: int = 128, seed: int = 0
) -> Array:
    """Compute a random linear projection (a count sketch) of each row's gradient.

    The projection preserves sums exactly and inner products in expectation, so the sketches can replace
    the gradients in `opposite_pairs`, `representative_rows` and Neyman allocation.

    Args:
        model: Runs in evaluation mode. Its parameters, `.grad` attributes and mode are preserved.
        loss: Maps the model's outputs and the targets to one loss per row.
        dataset: A tuple of tensors, or a dataset of (inputs..., target) tuples or of dicts with "labels".
        width: The number of values per sketch. With at most `width` trainable parameters, the sketches
            are the exact gradients.
        seed: The seed of the projection.

    Returns:
        A float32 array of shape (rows, min(width, parameters)).

    Raises:
        InputError: If `width` is not a positive integer, or for the same reasons as `gradient_norms`.

    Example:
        ```python
        partners = typicality.opposite_pairs(gradient_sketches(model, loss_fn, (X, y)))
        ```
    """
    objective = Objective(model, loss, dataset)
    return compute_gradient_statistics(objective, check_integer("width", width, 1), seed).sketches
