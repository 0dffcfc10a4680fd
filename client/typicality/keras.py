"""Integration with Keras 3, for the samplers that need no feedback."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.validation import check_flag
from typicality.core.versions import check_version
from typicality.errors import InputError
from typicality.index.label_alignment import check_targets
from typicality.samplers import AdaptiveSampler, Sampler
from typicality.samplers.metrics import prefix_metrics

check_version("keras", minimum="3.16", below="4")

import keras  # noqa: E402


class PyDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """A sampler's batches, for `model.fit`. The sampler's weights, if it has any, become sample weights.

    Args:
        x: The inputs: an array, a tensor, or a dict, tuple or list of them. Row i is row i of the index.
        y: The targets, in the same forms, or None.
        sampler: Any sampler but `AdaptiveSampler`, since `fit` reports no per-row losses.
        sample_weight: Your own weights, whose first axis is the rows. They multiply the sampler's.
        check: Compare a sample of scalar targets with the index's labels. Lengths are always compared.

    Raises:
        InputError: If the data does not match the index, the sampler is adaptive, or both the sampler and
            a `keras.distribution` would shard the batches.

    Example:
        model.fit(PyDataset(x, y, StratifiedSampler(index, batch_size=64)), epochs=3)
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        sampler: Sampler,
        *,
        sample_weight: ArrayLike | None = None,
        check: bool = True,
    ) -> None:
        # No workers: Keras would train on the batches that they prefetch while it builds the model, twice.
        super().__init__()
        if not isinstance(sampler, Sampler):
            raise InputError(f"sampler must be a typicality.Sampler, not {type(sampler).__name__}")
        if isinstance(sampler, AdaptiveSampler):
            raise InputError(
                "AdaptiveSampler needs per-row losses, which Keras's fit does not report: "
                "use StratifiedSampler, or loop over sampler.batches(epoch) and call sampler.update"
            )
        is_sharded_by_keras = getattr(keras.distribution.distribution(), "auto_shard_dataset", False)
        if is_sharded_by_keras and sampler.ranks.world_size > 1:
            raise InputError(
                "the sampler splits each batch between the ranks, and keras.distribution would split the "
                "batches again: pass auto_shard_dataset=False to the distribution"
            )
        self.sampler = sampler
        self._x = _convert_columns(x, "x", len(sampler.index))
        self._y = None if y is None else _convert_columns(y, "y", len(sampler.index))
        self._sample_weight = None
        if sample_weight is not None:
            sample_weight = as_array(sample_weight, "sample_weight")
            self._sample_weight = _convert_columns(sample_weight, "sample_weight", len(sampler.index))
        targets = self._y
        if check_flag("check", check) and isinstance(targets, np.ndarray) and targets.size == len(targets):
            check_targets(sampler.index, targets.ravel())
        self._has_ended_epoch = False
        self.set_epoch(sampler.epoch)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, step: int) -> tuple[Any, ...]:
        rows, weights = self._batches[step]
        self._loaded_steps.add(step)
        x = keras.tree.map_structure(lambda column: column[rows], self._x)
        y = None if self._y is None else keras.tree.map_structure(lambda column: column[rows], self._y)
        if self._sample_weight is not None:
            return x, y, (self._sample_weight[rows].T * weights).T
        if self.sampler.needs_weights or self.sampler.ranks.world_size > 1:
            return x, y, weights
        return (x,) if y is None else (x, y)  # Keras accepts class_weight only without sample weights

    def set_epoch(self, epoch: int) -> None:
        """Draw the batches of an epoch. Without this call, each of Keras's epochs takes the next one.

        Args:
            epoch: The sampler's epoch.

        Raises:
            InputError: If `epoch` is negative.

        Example:
            dataset.set_epoch(3)
            model.fit(dataset, initial_epoch=3, epochs=5)
        """
        self.sampler.seek(epoch)
        self._batches = list(self.sampler.batches(epoch))
        self._loaded_steps: set[int] = set()
        self.epoch = epoch

    def on_epoch_end(self) -> None:
        """Advance to the next epoch. Keras calls this."""
        # `fit` also calls it before the first epoch, after it has built the model from a batch or two.
        if self._has_ended_epoch or len(self._loaded_steps) == len(self):
            self.set_epoch(self.epoch + 1)
        self._has_ended_epoch = True


class SamplerCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds `sampler.get_metrics()` to each epoch's logs, and keeps a dataset at Keras's epoch on resuming.

    Args:
        dataset: The dataset that `fit` receives. List this callback before those that write the logs.

    Example:
        model.fit(dataset, epochs=3, callbacks=[SamplerCallback(dataset), keras.callbacks.TensorBoard()])
    """

    def __init__(self, dataset: PyDataset) -> None:
        super().__init__()
        self._dataset = dataset
        self._metrics: dict[str, float] = {}

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._dataset.epoch != epoch:
            self._dataset.set_epoch(epoch)
        # By `on_epoch_end`, the dataset has drawn the next epoch.
        self._metrics = self._dataset.sampler.get_metrics()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        logs.update(prefix_metrics(self._metrics))


def _convert_columns(columns: Any, name: str, row_count: int) -> Any:
    """Return the structure `columns`, with each leaf as a numpy array of `row_count` rows."""

    def convert_column(column: Any) -> Any:
        array = as_array(column, name)
        if array.shape[:1] != (row_count,):
            raise InputError(
                f"{name} must be an array with the index's {row_count} rows, or a dict, tuple or list of "
                f"such arrays, but it has a {type(column).__name__} of shape {array.shape}"
            )
        return array

    return keras.tree.map_structure(convert_column, columns)
