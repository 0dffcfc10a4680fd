"""Checks for mistakes that would otherwise silently train on the wrong rows."""

from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.label_alignment import ALIGNMENT_HINT, find_label_mismatch, select_alignment_rows
from typicality.samplers import Sampler
from typicality.samplers.cursor import Position
from typicality.torch.data.content_alignment import find_content_mismatch
from typicality.torch.data.dataset_fields import get_row_keys, get_row_labels
from typicality.torch.data.seeding import fork_random_state


def check_dataset(dataset: Any, index: Index, *, check_sample: bool = True) -> None:
    """Raise InputError unless `dataset` has the index's length and a sample matches its rows."""
    type_name = type(dataset).__name__
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_map_style:
        raise InputError(f"a sampler needs a map-style dataset with __len__ and __getitem__, not {type_name}")
    is_pandas = hasattr(dataset, "iloc")
    if is_pandas and (dataset.ndim > 1 or not np.array_equal(dataset.index, range(len(dataset)))):
        raise InputError(f"dataset[i] is not row i of this pandas {type_name}: pass its values")
    if len(dataset) != len(index):
        raise InputError(
            f"the dataset has {len(dataset)} rows and the index has {len(index)}: {ALIGNMENT_HINT}"
        )
    if not check_sample:
        return
    with fork_random_state():  # loading an item may apply random augmentation
        mismatch = _find_mismatch(dataset, index)
    if mismatch:
        raise InputError(
            f"the dataset does not line up with the index: {mismatch}. If the rows differ, {ALIGNMENT_HINT}; "
            "if they are the same, pass check=False"
        )


def check_world_size(sampler: Sampler, replica_count: int) -> None:
    """Raise InputError unless the sampler makes one shard per data-parallel replica of the model."""
    if sampler.ranks.world_size != replica_count:
        raise InputError(
            f"the sampler splits each batch between {sampler.ranks.world_size} ranks, "
            f"but the model has {replica_count} data-parallel replicas: "
            "pass their process group to sampler.shard(group=...)"
        )


def check_ranks_agree(sampler: Sampler, start: Position) -> None:
    """Raise InputError on every rank unless all have the same sampler config and `start`."""
    if sampler.ranks.world_size == 1:
        return
    first, *others = sampler.ranks.all_gather_object({**sampler.get_config(), "epoch and step": start})
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if other.get(name) != (value := first.get(name)):
                raise InputError(
                    f"every rank needs the same {name}, but rank 0 has {value!r} and rank {rank} has "
                    f"{other.get(name)!r}. The sampler already gives each rank different rows"
                )


def _find_mismatch(dataset: Any, index: Index) -> str | None:
    """Matching keys are conclusive. Matching labels are not, since rows may be permuted within a class."""
    rows = select_alignment_rows(index)
    ids = getattr(index, "ids", None)
    if ids is not None and (keys := get_row_keys(dataset, rows.tolist())) is not None:
        return _find_key_mismatch(rows, ids[rows], keys)
    labels = get_row_labels(dataset, rows.tolist()) if "labels" in index.arrays else None
    mismatch = None if labels is None else find_label_mismatch(rows, index, labels)
    return mismatch or find_content_mismatch(dataset, index)


def _find_key_mismatch(rows: Array, index_keys: Array, dataset_keys: Array) -> str | None:
    for row, index_key, dataset_key in zip(rows, index_keys.tolist(), dataset_keys.tolist(), strict=True):
        shorter, longer = sorted((f"/{index_key}", f"/{dataset_key}"), key=len)
        if not longer.endswith(shorter):  # either path may have a root that the other lacks
            return f"row {row} is {dataset_key!r} in the dataset and {index_key!r} in the index"
    return None
