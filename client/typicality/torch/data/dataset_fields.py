"""Read the keys and labels of selected rows from common dataset types."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from typicality.core.types import Array

KEY_NAMES = ("ids", "id", "paths", "path")
LABEL_NAMES = ("targets", "target", "labels", "label")


def get_row_keys(dataset: Any, rows: list[int]) -> Array | None:
    """Return the rows' ids or paths, if the dataset has any."""
    dataset, rows = unwrap_subsets(dataset, rows)
    if hasattr(dataset, "reader") and hasattr(dataset, "filename"):  # timm's ImageDataset
        return np.array([Path(dataset.filename(row)).as_posix() for row in rows])
    if hasattr(dataset, "samples") and hasattr(dataset, "root"):  # laid out like an ImageFolder
        paths = [dataset.samples[row][0] for row in rows]
        if all(isinstance(path, str | Path) for path in paths):
            return np.array([Path(os.path.relpath(path, dataset.root)).as_posix() for path in paths])
    return _read_column(dataset, rows, KEY_NAMES, pair_index=None)


def get_row_labels(dataset: Any, rows: list[int]) -> Array | None:
    """Return the rows' labels, if the dataset has one scalar label per row."""
    return _read_column(*unwrap_subsets(dataset, rows), LABEL_NAMES, pair_index=1)


def unwrap_subsets(dataset: Any, rows: list[int]) -> tuple[Any, list[int]]:
    """Return the dataset inside any nested Subsets, and the indices of `rows` in it."""
    while isinstance(dataset, Subset):
        rows = [int(dataset.indices[row]) for row in rows]
        dataset = dataset.dataset
    return dataset, rows


def get_source_rows(dataset: Any) -> Array | None:
    """Return each item's row index before a shuffle, if a Subset or a `datasets.Dataset` has recorded one."""
    source: Any
    if isinstance(dataset, Subset):
        source, rows = dataset.dataset, np.asarray(dataset.indices)
    elif hasattr(table := getattr(dataset, "_indices", None), "column"):
        source, rows = dataset.data, table.column(0).to_numpy()  # type: ignore[union-attr]
    else:
        return None
    is_shuffled = len(source) == len(rows) and (rows[1:] < rows[:-1]).any()
    return rows if is_shuffled else None


def _read_column(
    dataset: Any, rows: list[int], names: tuple[str, ...], pair_index: int | None
) -> Array | None:
    """Prefer an attribute, which loads no items. Otherwise read dict items, or pairs at `pair_index`."""
    for name in names:
        column = getattr(dataset, name, None)
        if isinstance(column, list | tuple | np.ndarray | torch.Tensor) and len(column) == len(dataset):
            return _stack_scalars([column[row] for row in rows])
    first_item = dataset[rows[0]]
    field: str | int | None = None
    if isinstance(first_item, Mapping):
        field = next((name for name in names if name in first_item), None)
    elif isinstance(first_item, tuple | list) and len(first_item) == 2:
        field = pair_index
    if field is None or _stack_scalars([first_item[field]]) is None:
        return None
    return _stack_scalars([dataset[row][field] for row in rows])


def _stack_scalars(items: list[Any]) -> Array | None:
    """Return an array of one number or string per item, or None if any item is of another kind."""
    values = []
    for item in items:
        if isinstance(item, torch.Tensor | np.ndarray | np.generic) and np.prod(item.shape) == 1:
            item = item.item()
        if not isinstance(item, int | float | str | Path):
            return None
        values.append(item.as_posix() if isinstance(item, Path) else item)
    return np.array(values)
