"""SAGA (Defazio, Bach and Lacoste-Julien, 2014)."""

import os

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from typicality.core.arrays import as_array
from typicality.core.resources import apply_memory_limits
from typicality.core.types import Array
from typicality.core.validation import check_integer
from typicality.errors import InputError, TooLargeError
from typicality.torch.diagnostics.gradients import compute_row_gradients
from typicality.torch.diagnostics.objective import (
    Examples,
    LossFunction,
    compute_row_losses,
    get_trainable_parameters,
)
from typicality.torch.optim.base import FlatGradientOptimizer

DEFAULT_HOST_BYTES = 1 << 33  # assumed on platforms without `os.sysconf`


class SAGA(FlatGradientOptimizer):
    """Steps along the batch gradient, minus its rows' stored gradients, plus the mean of all stored ones.

    A constant learning rate converges linearly on smooth, strongly convex losses, at one batch gradient per
    step. The cost is a table of each row's last gradient. For an `nn.Linear` model, it stores only the
    loss's derivative with respect to each output. For any other model, it stores the whole gradient.

    Args:
        params: The model's parameters to optimize, or parameter groups.
        lr: The learning rate.
        weight_decay: The coefficient of the L2 penalty.
        model: The model, which `step` calls with one input tensor.
        loss: Maps the model's outputs and the targets to one loss per row.
        rows: The number of rows in the dataset.
        max_bytes: The maximum size of the table. By default half of the device's memory.

    Raises:
        InputError: If `params` are not trainable parameters of `model`, or a number is out of range.
        TooLargeError: If the table would exceed `max_bytes`.

    Example:
        ```python
        optimizer = SAGA(model.parameters(), lr=0.5, model=model, loss=loss_fn, rows=len(X))
        for rows, weights in sampler.batches(epoch):
            optimizer.step(rows, X[rows], y[rows], weights)
        ```
    """

    _pickled_attributes = ("_model", "_loss", "_named_parameters", "_is_linear", "_table_shape")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0.0,
        *,
        model: nn.Module,
        loss: LossFunction,
        rows: int,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        names: dict[Tensor, str] = {value: name for name, value in get_trainable_parameters(model).items()}
        parameters = self._get_trainable_parameters()
        if not parameters or not all(parameter in names for parameter in parameters):
            raise InputError("params must be trainable parameters of model")
        self._model = model
        self._loss = loss
        self._named_parameters = {names[parameter]: parameter for parameter in parameters}
        self._is_linear = type(model) is nn.Linear and self._named_parameters.keys() <= {"weight", "bias"}

        first_parameter = parameters[0]
        parameter_count = sum(parameter.numel() for parameter in parameters)
        row_count = check_integer("rows", rows, 1)
        # The first axis of a linear layer's weight and bias is its outputs.
        entry_size = len(first_parameter) if self._is_linear else parameter_count
        self._table_shape = row_count, entry_size
        table_bytes = row_count * entry_size * first_parameter.element_size()
        if max_bytes is None:
            max_bytes = _get_device_memory(first_parameter.device) // 2
        if table_bytes > check_integer("max_bytes", max_bytes, 1):
            raise TooLargeError(
                f"SAGA's table of {row_count:,} x {entry_size:,} values needs {table_bytes:,} bytes, and the "
                f"limit is {max_bytes:,}: use SVRG, which has no table, or increase max_bytes"
            )
        self._shared_state.update(
            table=first_parameter.new_zeros(self._table_shape),
            mean=first_parameter.new_zeros(parameter_count),
        )

    def step(  # type: ignore[override]
        self, indices: ArrayLike, inputs: Tensor, targets: Tensor, weights: ArrayLike | None = None
    ) -> Tensor:
        """Take one step on a batch, and store its gradients.

        Args:
            indices: The batch's row indices in the dataset.
            inputs: The model's input for those rows.
            targets: Their targets.
            weights: The sampler's weight for each row. By default 1.

        Returns:
            The unweighted loss of each row before the step, detached.

        Raises:
            InputError: If `indices` or `weights` has not one value per input, an index is out of range, or
                a loaded state's table has another shape.
        """
        table, mean_gradient = self._shared_state["table"], self._shared_state["mean"]
        if table.shape != self._table_shape:
            raise InputError(f"the loaded table has shape {tuple(table.shape)}, not {self._table_shape}")
        rows = _validate_indices(indices, len(inputs), len(table))
        # A row that is drawn twice updates the table once.
        unique_positions = np.unique(rows, return_index=True)[1]
        # Two weighted sums of the same differences: this step's correction, and the change of the mean.
        coefficients = np.zeros((2, len(rows)))
        coefficients[0] = _validate_weights(weights, len(rows)) / len(rows)
        coefficients[1, unique_positions] = 1 / len(table)

        device_rows = torch.from_numpy(rows).to(table.device)
        device_positions = torch.from_numpy(unique_positions).to(table.device)
        losses, entries = self._compute_table_entries(inputs, targets)
        correction, mean_change = self._sum_gradients(
            torch.from_numpy(coefficients).to(table), entries - table[device_rows], inputs
        )
        self._apply_step(correction + mean_gradient)
        mean_gradient += mean_change
        table[device_rows[device_positions]] = entries[device_positions]
        return losses

    def _compute_table_entries(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss and its new table entry."""
        if self._is_linear and inputs.ndim != 2:
            raise InputError(
                f"inputs of an nn.Linear model must have shape (rows, features), not {tuple(inputs.shape)}"
            )
        with torch.no_grad():
            outputs = self._model(inputs)
        if not self._is_linear:
            examples = Examples((inputs,), {}, targets)
            gradients = compute_row_gradients(self._model, self._loss, self._named_parameters, examples)
            return compute_row_losses(self._loss, outputs, targets).detach(), gradients.detach()
        with torch.enable_grad():
            losses = compute_row_losses(self._loss, outputs.requires_grad_(), targets)
            return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0]

    def _sum_gradients(self, coefficients: Tensor, entries: Tensor, inputs: Tensor) -> Tensor:
        """Return, per row of `coefficients`, the weighted sum of the gradients that `entries` represent."""
        if not self._is_linear:
            return coefficients @ entries
        output_gradients = coefficients[:, None, :] * entries.T  # shape (sums, outputs, rows)
        sums = {"weight": output_gradients @ inputs.detach(), "bias": output_gradients.sum(dim=2)}
        return torch.cat([sums[name].flatten(1) for name in self._named_parameters], dim=1)


def _validate_indices(indices: ArrayLike, batch_size: int, row_count: int) -> Array:
    rows = as_array(indices, "indices")
    if rows.shape != (batch_size,) or rows.dtype.kind not in "iu" or not batch_size:
        raise InputError(f"indices must have one integer for each of the {batch_size} inputs")
    if rows.min() < 0 or rows.max() >= row_count:
        raise InputError(f"indices must be from 0 to {row_count - 1}, as rows={row_count}")
    return rows.astype(np.int64)


def _validate_weights(weights: ArrayLike | None, batch_size: int) -> Array:
    values = np.ones(batch_size) if weights is None else as_array(weights, "weights")
    if values.shape != (batch_size,):
        raise InputError(f"weights must have one number for each of the {batch_size} inputs")
    return values.astype(np.float64)


def _get_device_memory(device: torch.device) -> int:
    """Return the total memory of `device` in bytes. For the CPU, the limits of cgroups and Slurm apply."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if not hasattr(os, "sysconf"):
        return DEFAULT_HOST_BYTES
    return apply_memory_limits(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
