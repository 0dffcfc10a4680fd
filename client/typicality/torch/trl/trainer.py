"""A subclass of TRL's SFTTrainer that uses a sampler."""

import copy
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import trl

from typicality.errors import InputError
from typicality.torch.transformers.layout import Collator
from typicality.torch.transformers.losses import IGNORE_INDEX
from typicality.torch.transformers.trainer import Trainer
from typicality.torch.trl.packing import PackingCollator

ROW_COLUMN = "typicality_row"
PACKING_STRATEGIES = {"bfd": False, "bfd_split": True, "wrapped": True}  # whether each splits a long row


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """A `trl.SFTTrainer` that trains on a sampler's batches and applies their weights.

    Row i of `train_dataset` must be row i of the sampler's index. With `packing=True`, the trainer gives the
    sampler a budget of `per_device_train_batch_size * max_length` tokens per process in place of its
    `batch_size`, and packs each batch after it is drawn.

    Args:
        *args: Passed to `trl.SFTTrainer`.
        **kwargs: `sampler` and `check`, as for `typicality.torch.transformers.Trainer`. The others are passed
            to `trl.SFTTrainer`.

    Raises:
        InputError: For the same reasons as `Trainer`. With `packing=True`, also if the sampler cannot group
            rows by length, or a row that is to be split exceeds one process's token budget.

    Example:
        sampler = AdaptiveSampler(index, args.train_batch_size * args.world_size)
        SFTTrainer(model, args, train_dataset=dataset, sampler=sampler).train()
    """

    args: trl.SFTConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._source_dataset = None  # train_dataset as it was passed
        self._prepared_dataset = None  # None if TRL skips preparation
        super().__init__(*args, **kwargs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *other_args: Any
    ) -> Any:
        # TRL prepares the training dataset first. An IterableDataset is rejected by `train`.
        if self._prepared_dataset is not None or not isinstance(dataset, datasets.Dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *other_args)
        if packing and (args.max_length is None or args.packing_strategy not in PACKING_STRATEGIES):
            raise InputError(
                f"packing=True needs a max_length, and a packing_strategy in {list(PACKING_STRATEGIES)}"
            )
        args = copy.copy(args)
        args.shuffle_dataset = False
        if packing:
            args.max_length = None  # the collator truncates or splits
        numbered = dataset.add_column(ROW_COLUMN, np.arange(len(dataset)))
        prepared = super()._prepare_dataset(numbered, processing_class, args, False, *other_args)
        self._source_dataset = dataset
        self._prepared_dataset = _restore_dropped_rows(prepared, len(dataset))
        return self._prepared_dataset

    def _get_indexed_dataset(self) -> Any:
        return self._source_dataset if self.train_dataset is self._prepared_dataset else self.train_dataset

    def _configure_batches(self) -> None:
        if not self._is_packing():
            super()._configure_batches()
            return
        max_length = self.args.max_length
        device_budget = self._train_batch_size * max_length
        lengths = pc.list_value_length(self.train_dataset.with_format("arrow")["input_ids"]).to_numpy()
        if not PACKING_STRATEGIES[self.args.packing_strategy]:
            lengths = np.minimum(lengths, max_length)
        if lengths.max() > device_budget:
            raise InputError(
                f"row {lengths.argmax()} has {lengths.max()} tokens, and a row must fit in one batch of "
                f"per_device_train_batch_size * max_length = {device_budget}: split long rows before "
                'building the index, or truncate them with packing_strategy="bfd"'
            )
        self._group_by_length("packing=True", lengths, device_budget * self.args.world_size, fill_budget=True)

    def _wrap_collator(self, collate: Collator) -> Collator:
        if not self._is_packing():
            return super()._wrap_collator(collate)
        splits_rows = PACKING_STRATEGIES[self.args.packing_strategy]
        return PackingCollator(collate, self.args.max_length, splits_rows, self._has_row_weights)

    def _is_packing(self) -> bool:
        return self.args.packing and self._prepared_dataset is not None


def _restore_dropped_rows(dataset: Any, row_count: int) -> Any:
    """Insert a row without targets for each one that TRL dropped, so that row i is still row i."""
    kept_rows = dataset.with_format("arrow")[ROW_COLUMN].to_numpy()
    dataset = dataset.remove_columns(ROW_COLUMN)
    if len(kept_rows) == row_count:
        return dataset
    if not len(kept_rows):
        raise InputError("no row of train_dataset has a target within max_length tokens: increase max_length")
    placeholder = dataset.select([0]).map(
        lambda item: {"input_ids": [item["input_ids"][0]] * 2, "labels": [IGNORE_INDEX] * 2},
        features=dataset.features,
    )
    positions = np.full(row_count, len(kept_rows))
    positions[kept_rows] = np.arange(len(kept_rows))
    return datasets.concatenate_datasets([dataset, placeholder]).select(positions)
