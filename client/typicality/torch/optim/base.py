"""The base class of SVRG and SAGA: a gradient descent step along a flat, corrected direction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from typicality.core.validation import check_number


class FlatGradientOptimizer(Optimizer):
    """Treats the trainable parameters as one flat vector. Each group has its own `lr` and `weight_decay`."""

    _pickled_attributes: tuple[str, ...] = ()

    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        weight_decay = check_number("weight_decay", weight_decay, 0)
        super().__init__(params, {"lr": check_number("lr", lr, 0), "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        """Add `_pickled_attributes`, as `Optimizer` copies and pickles only its own attributes."""
        return super().__getstate__() | {name: vars(self)[name] for name in self._pickled_attributes}

    @property
    def _shared_state(self) -> dict[str, Any]:
        """The state of all parameters. It is stored as the first one's, so that `state_dict` includes it."""
        state: dict[str, Any] = self.state[self.param_groups[0]["params"][0]]
        return state

    def _get_trainable_parameters(self) -> list[Tensor]:
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return [parameter for parameter in parameters if parameter.requires_grad]

    def _split_by_parameter(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each trainable parameter with its segment of the flat `vector`, viewed in its shape."""
        parameters = self._get_trainable_parameters()
        segments = torch.split(vector, [parameter.numel() for parameter in parameters])
        for parameter, segment in zip(parameters, segments, strict=True):
            yield parameter, segment.view(parameter.shape)

    @torch.no_grad()
    def _apply_step(self, direction: Tensor) -> None:
        directions = dict(self._split_by_parameter(direction))
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    update = directions[parameter].add(parameter, alpha=group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])
