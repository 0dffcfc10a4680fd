"""torchvision's random flips and crops, made antithetic over the successive draws of each row.

Each class takes the arguments of its namesake in `torchvision.transforms.v2`, and gives every draw the same
distribution. In a dataset that `typicality.torch.Loader` reads, a row's flips alternate and its crops follow
a low-discrepancy sequence. Anywhere else, the class behaves as its namesake.

Example:
    from typicality.torch import transforms

    augment = v2.Compose([transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()])
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2

from typicality.torch.data.current_draws import take_next_entry

__all__ = ["RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop", "RandomVerticalFlip"]


class _AlternatingTransform(v2.Transform):  # type: ignore[misc]
    def forward(self, *inputs: Any) -> Any:
        value = take_next_entry(self, lambda draws, stream: draws.generate_alternating(stream, self.p))
        if value is None:
            return super().forward(*inputs)
        if value < self.p:
            return v2.Transform.forward(self, *inputs)
        return inputs if len(inputs) > 1 else inputs[0]


class _LowDiscrepancyTransform(v2.Transform):  # type: ignore[misc]
    _dimension_count: int

    def make_params(self, flat_inputs: list[Any]) -> Any:
        point = take_next_entry(
            self, lambda draws, stream: draws.generate_points(stream, self._dimension_count)
        )
        with _SuppliedUniforms(point or []):
            return super().make_params(flat_inputs)


class _SuppliedUniforms(TorchFunctionMode):
    """Takes the first random scalars from `values`, so that torchvision's own code maps them to a crop."""

    def __init__(self, values: list[float]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._values and func is torch.randint and len(args) == 2 and kwargs:
            low, high = args
            return torch.full(kwargs["size"], low + int(self._values.pop() * (high - low)))
        if self._values and func is torch.Tensor.uniform_ and len(args) == 3:
            tensor, low, high = args
            return tensor.fill_(low + self._values.pop() * (high - low))
        return func(*args, **(kwargs or {}))


class RandomHorizontalFlip(_AlternatingTransform, v2.RandomHorizontalFlip):  # type: ignore[misc]
    """Flips each row at evenly spaced draws: with `p=0.5`, at every other one."""


class RandomVerticalFlip(_AlternatingTransform, v2.RandomVerticalFlip):  # type: ignore[misc]
    """Flips each row at evenly spaced draws: with `p=0.5`, at every other one."""


class RandomCrop(_LowDiscrepancyTransform, v2.RandomCrop):  # type: ignore[misc]
    """Spreads each row's crops evenly over the positions."""

    _dimension_count = 2


class RandomResizedCrop(_LowDiscrepancyTransform, v2.RandomResizedCrop):  # type: ignore[misc]
    """Spreads each row's crops evenly over the areas, aspect ratios and positions."""

    _dimension_count = 4
