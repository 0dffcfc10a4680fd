"""A model, a loss function and a dataset, with per-row losses and gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from typicality.core.types import Array
from typicality.core.validation import check_flag
from typicality.errors import InputError
from typicality.index import Index
from typicality.torch.data.tensor_dataset import fetch_items
from typicality.torch.data.validation import check_dataset

CHUNK_ROWS = 256
TARGET_KEYS = ("labels", "label")  # in order of precedence

# Maps the model's outputs, of any type, and the targets to one loss per row.
LossFunction = Callable[[Any, Tensor], Tensor]
CollateFunction = Callable[[list[Any]], Any]


class MapStyleDataset(Protocol):
    """A dataset that has a length and returns an item by its index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


type DatasetLike = tuple[Tensor | Array, ...] | MapStyleDataset


class Examples(NamedTuple):
    """A batch, as the model's positional and keyword arguments and the targets."""

    args: tuple[Tensor, ...]
    kwargs: dict[str, Tensor]
    targets: Tensor

    def apply(self, function: Callable[[Tensor], Tensor]) -> Examples:
        """Return the batch with `function` applied to each tensor."""
        kwargs = {name: function(tensor) for name, tensor in self.kwargs.items()}
        return Examples(tuple(map(function, self.args)), kwargs, function(self.targets))


def compute_row_losses(loss: LossFunction, outputs: object, targets: Tensor) -> Tensor:
    """Return losses of shape (rows,). Several losses per row, as for a vector target, are averaged."""
    if type(loss).__module__ == nn.CrossEntropyLoss.__module__:  # torch's losses take only tensors
        outputs = getattr(outputs, "logits", outputs)
    losses = loss(outputs, targets)
    if not isinstance(losses, Tensor) or losses.shape[:1] != targets.shape[:1]:
        raise InputError('loss must return one value per row: create it with reduction="none"')
    return losses.reshape(len(targets), -1).mean(dim=1)


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name. Raise InputError if there are none."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not parameters:
        raise InputError("model has no parameters that require a gradient")
    return parameters


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and batch statistics in the block, so that a row's loss depends only on that row."""
    training_flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in training_flags:
            module.training = was_training


class Objective:
    """Computes the losses and gradients of rows selected by index.

    Args:
        model: Examples are moved to the device of its first trainable parameter.
        loss: Maps the model's outputs and the targets to one loss per row.
        dataset: A tuple of tensors, or a map-style dataset. An item is a tuple of the model's inputs
            followed by the target, or a dict of its keyword arguments and "labels" or "label".
        collate_fn: Makes a batch in one of those forms from a list of items of any form.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        dataset: DatasetLike,
        collate_fn: CollateFunction | None = None,
    ) -> None:
        self._collate_fn = collate_fn
        self.model = model
        self.loss = loss
        self.parameters = get_trainable_parameters(model)
        self.device = next(iter(self.parameters.values())).device
        if isinstance(dataset, tuple) and dataset and isinstance(dataset[0], Tensor | np.ndarray):
            lengths = [len(column) for column in dataset]
            if len(set(lengths)) > 1:
                raise InputError(f"the dataset's tensors differ in length: {lengths}")
            dataset = TensorDataset(*map(_to_tensor, dataset))
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise InputError("dataset must be a non-empty tuple of tensors or map-style dataset")
        self.dataset: MapStyleDataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def check_index(self, index: Index, *, check_sample: bool) -> None:
        """Raise InputError unless `index` is aligned with the dataset."""
        if not isinstance(index, Index):
            raise InputError(f"index must be an Index from typicality.build, not {type(index).__name__}")
        check_dataset(self.dataset, index, check_sample=check_flag("check", check_sample))

    def iter_chunks(self, chunk_size: int = CHUNK_ROWS) -> Iterator[Array]:
        """Yield all row indices, in consecutive chunks."""
        for start in range(0, len(self), chunk_size):
            yield np.arange(start, min(start + chunk_size, len(self)))

    def load_examples(self, rows: Array) -> Examples:
        """Return `rows` as one batch on the model's device."""
        if type(self.dataset) is TensorDataset and self._collate_fn is None:
            batch = [column[torch.tensor(rows)] for column in self.dataset.tensors]
        else:
            batch = (self._collate_fn or default_collate)(fetch_items(self.dataset, rows.tolist()))
        return split_batch(batch, self.device)

    def compute_losses(self, rows: Array) -> Tensor:
        """Return the loss of each of `rows`, in the model's current mode."""
        args, kwargs, targets = self.load_examples(rows)
        return compute_row_losses(self.loss, self.model(*args, **kwargs), targets)

    def compute_all_losses(self) -> Array:
        """Return the loss of every row, in evaluation mode."""
        with eval_mode(self.model), torch.no_grad():
            losses = torch.cat([self.compute_losses(rows) for rows in self.iter_chunks()])
        return losses.double().cpu().numpy()

    def compute_gradient(self, rows: Array, weights: Array) -> Tensor:
        """Return the weighted sum of the gradients of `rows` as a flat vector, without modifying `.grad`."""
        with torch.enable_grad():
            losses = self.compute_losses(rows)
            gradients = torch.autograd.grad(
                losses,
                list(self.parameters.values()),
                grad_outputs=torch.from_numpy(weights).to(losses),
                materialize_grads=True,
            )
        return torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients])


def split_batch(batch: object, device: torch.device) -> Examples:
    """Split a collated batch into the model's arguments and the targets. A dict's non-tensors are dropped."""
    if isinstance(batch, Mapping):
        tensors = {name: value.to(device) for name, value in batch.items() if torch.is_tensor(value)}
        targets = [tensors.pop(key) for key in TARGET_KEYS if key in tensors]
        if targets:
            return Examples((), tensors, targets[0])
    elif isinstance(batch, list | tuple) and len(batch) > 1 and all(map(torch.is_tensor, batch)):
        return Examples(tuple(batch[:-1]), {}, batch[-1]).apply(lambda tensor: tensor.to(device))
    raise InputError(
        'a dataset item must be a tuple of inputs and a target, or a dict with numeric "labels" or "label"'
    )


def _to_tensor(column: Tensor | Array) -> Tensor:
    """Share the memory of `column`, or copy it if it is a read-only array, which torch cannot share."""
    is_read_only = isinstance(column, np.ndarray) and not column.flags.writeable
    return torch.tensor(column) if is_read_only else torch.as_tensor(column)
