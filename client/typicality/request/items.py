"""Load the items of a torch dataset, and assign a role to each field of an item that is a tuple."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from typicality.core.arrays import to_python_value
from typicality.core.label_arrays import as_label_array
from typicality.errors import InputError


class FieldRoles(NamedTuple):
    """The positions of the fields that are features, and of the field that is the label, if any."""

    inputs: list[int]
    label: int | None


def load_items(dataset: Any) -> list[Any]:
    """Return every item of a map-style or iterable dataset."""
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return list(iter(dataset))
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"a {type(dataset).__name__} is not a dataset; pass the dataset itself")
    return [dataset[row] for row in range(len(dataset))]


def split_fields(items: Sequence[Any]) -> list[list[Any]] | None:
    """Return one list per field if the items are tuples or lists of fields, and otherwise None."""
    if not items or not isinstance(first := items[0], tuple | list) or not first:
        return None
    if isinstance(first, list) and len(first) > 2 and all(isinstance(value, int | float) for value in first):
        return None  # a vector
    for row, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) != len(first):
            raise InputError(f"item 0 of the dataset has {len(first)} fields, and item {row} does not")
    return [list(field) for field in zip(*items, strict=True)]


def assign_roles(fields: Sequence[list[Any]]) -> FieldRoles:
    """The label is the first field after the input that can be one, and the fields before it are inputs."""
    if len(fields) == 2:
        return FieldRoles([0], 1 if _get_rank(fields[1]) == 0 or _are_vector_labels(fields[1]) else None)
    positions = [position for position in range(1, len(fields)) if not _are_row_numbers(fields[position])]
    candidates = [position for position in positions if _are_scalar_labels(fields[position])]
    if not candidates and len(positions) == 1 and _are_vector_labels(fields[positions[0]]):
        candidates = positions
    if not candidates:
        return FieldRoles([0], None)
    return FieldRoles([0, *(position for position in positions if position < candidates[0])], candidates[0])


def flatten_labels(field: list[Any]) -> list[Any]:
    """Remove the axes of length 1 from labels that are arrays or tensors."""
    return [value.reshape(-1) if getattr(value, "ndim", 0) > 1 else value for value in field]


def describe_roles(roles: FieldRoles, field_count: int) -> list[str]:
    """Return a warning, unless the items are a single input or an (input, label) pair."""
    if field_count == 1 or (field_count == 2 and roles.label is not None):
        return []
    unused = [position for position in range(field_count) if position not in (*roles.inputs, roles.label)]
    parts = [f"the features are {_format_fields(roles.inputs)}"]
    parts.append("there are no labels" if roles.label is None else f"the label is field {roles.label}")
    if unused:
        parts.append(f"{_format_fields(unused)} {'are' if len(unused) > 1 else 'is'} not used")
    return [
        f"the dataset's items have {field_count} fields, counting from 0: {', '.join(parts)}; to choose, "
        "pass their positions in columns= and labels="
    ]


def _format_fields(positions: list[int]) -> str:
    return f"field{'s' * (len(positions) > 1)} {' and '.join(map(str, positions))}"


def _get_rank(values: Iterable[Any]) -> int:
    """Return the most axes that a value has, apart from those of length 1. Other objects count as 2."""
    rank = 0
    for value in values:
        if hasattr(value, "shape"):
            rank = max(rank, sum(length != 1 for length in value.shape))
        elif isinstance(value, list | tuple | set):
            rank = max(rank, 1 + _get_rank(value))
        elif not isinstance(to_python_value(value), int | float | str | None):
            return 2
    return rank


def _are_vector_labels(field: list[Any]) -> bool:
    """Whether the values are vectors of one length or label sets, rather than masks, boxes or sequences."""
    if _get_rank(field) != 1:
        return False
    try:
        as_label_array(flatten_labels(field))
    except InputError:
        return False
    return True


def _are_scalar_labels(field: list[Any]) -> bool:
    """Strings that rarely repeat are texts or paths."""
    if _get_rank(field) != 0:
        return False
    return not all(isinstance(value, str | os.PathLike) for value in field) or 2 * len(set(field)) <= len(
        field
    )


def _are_row_numbers(field: list[Any]) -> bool:
    if _get_rank(field) != 0 or isinstance(field[0], str):
        return False
    values = np.array(to_python_value(field)).reshape(-1)
    if values.dtype.kind != "i":
        return False
    return bool((np.diff(values) > 0).all() or np.array_equal(np.sort(values), np.arange(len(values))))
