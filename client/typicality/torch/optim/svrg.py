"""Stochastic variance-reduced gradient (Johnson and Zhang, 2013)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from typicality.core.validation import check_flag
from typicality.errors import InputError
from typicality.torch.optim.base import FlatGradientOptimizer
from typicality.torch.optim.control_variate import ControlVariate


class SVRG(FlatGradientOptimizer):
    """Steps along g_B(w) - g_B(s) + g(s): the batch gradient, corrected by its error at a snapshot s.

    The variance vanishes as w and s approach the optimum, so a constant learning rate converges linearly on
    smooth, strongly convex losses. A step costs two batch gradients. The closures must call `backward`, and
    the optimizer resets `.grad` before it calls them.

    Args:
        params: The parameters to optimize, or parameter groups.
        lr: The learning rate.
        weight_decay: The coefficient of the L2 penalty.
        adapt: Scale the correction by an estimate of its optimal coefficient, which approaches plain SGD
            as the snapshot becomes stale. Intended for non-convex losses.
        model: Pass it if it has batch normalization, so that the gradient at the snapshot does not update
            its buffers.

    Raises:
        InputError: If `lr` or `weight_decay` is negative.

    Example:
        ```python
        optimizer = SVRG(model.parameters(), lr=0.1)
        for epoch in range(epochs):
            optimizer.snapshot(lambda: loss_fn(model(X), y).mean().backward())
            for rows in sampler:
                optimizer.step(lambda: loss_fn(model(X[rows]), y[rows]).mean().backward())
        ```
    """

    _pickled_attributes = ("_control", "_model")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0.0,
        *,
        adapt: bool = False,
        model: nn.Module | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self._control = (
            ControlVariate(decay=0.9, initial_coefficient=-1) if check_flag("adapt", adapt) else None
        )
        self._model = model

    def snapshot[Result](self, closure: Callable[[], Result]) -> Result:
        """Store the current parameters as s, with their full gradient. Call this about once per epoch.

        Args:
            closure: Computes the mean gradient over all rows into `.grad`. It may accumulate many batches.

        Returns:
            The result of `closure`.

        Raises:
            InputError: If `closure` computes no gradient.
        """
        result, full_gradient = self._compute_gradient(closure)
        self._shared_state.update(snapshot=self._flatten_parameters(), full=full_gradient)
        return result

    def step[Result](self, closure: Callable[[], Result] | None = None) -> Result:
        """Take one step.

        Args:
            closure: Computes a batch's gradient into `.grad`. It is called twice, at the snapshot and at the
                current parameters, and must use the same rows both times.

        Returns:
            The result of `closure` at the current parameters.

        Raises:
            InputError: If `closure` is missing or computes no gradient, or if `snapshot` has not been called
                for the current set of trainable parameters.
        """
        if closure is None:
            raise InputError("SVRG.step requires a closure, as it computes each batch's gradient twice")
        state = self._shared_state
        current_parameters = self._flatten_parameters()
        if "snapshot" not in state or state["snapshot"].shape != current_parameters.shape:
            raise InputError("call snapshot before the first step, and after adding or freezing parameters")
        snapshot_gradient = self._compute_snapshot_gradient(closure, current_parameters)
        result, gradient = self._compute_gradient(closure)
        if self._control is None:
            self._apply_step(gradient.sub_(snapshot_gradient).add_(state["full"]))
        else:
            self._control.load_state_dict(state.get("control", {}))
            self._apply_step(self._control(gradient, snapshot_gradient, state["full"]))
            state["control"] = self._control.state_dict()
        return result

    def _compute_snapshot_gradient(self, closure: Callable[[], object], current_parameters: Tensor) -> Tensor:
        """Return the batch gradient at the snapshot, and restore the parameters, buffers and RNG state."""
        buffers = [] if self._model is None else self._model.buffers()
        saved_buffers = [(buffer, buffer.clone()) for buffer in buffers]
        devices = [current_parameters.device] if current_parameters.is_cuda else []
        try:
            # Both gradients must use the same dropout masks, or their noise would not cancel.
            with torch.random.fork_rng(devices):
                self._assign_parameters(self._shared_state["snapshot"])
                return self._compute_gradient(closure)[1]
        finally:
            self._assign_parameters(current_parameters)
            for buffer, saved_value in saved_buffers:
                buffer.copy_(saved_value)

    def _compute_gradient[Result](self, closure: Callable[[], Result]) -> tuple[Result, Tensor]:
        """Return the result of `closure`, and the gradient that it computes as a flat vector."""
        parameters = self._get_trainable_parameters()
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad():
            result = closure()
        if all(parameter.grad is None for parameter in parameters):
            raise InputError("closure computed no gradient: it must call backward on the loss")
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for parameter in parameters
        ]
        return result, torch.cat([gradient.detach().reshape(-1) for gradient in gradients])

    def _flatten_parameters(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self._get_trainable_parameters()])

    @torch.no_grad()
    def _assign_parameters(self, vector: Tensor) -> None:
        for parameter, segment in self._split_by_parameter(vector):
            parameter.copy_(segment)
