"""Inexpensive descriptors of a dataset's items, and distances between them."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from typicality.core.arrays import as_array
from typicality.core.types import Array
from typicality.torch.data.dataset_fields import LABEL_NAMES

MAX_VALUE_COUNT = 4096
MAX_IMAGE_SIDE = 64
QUANTILES = (0.1, 0.5, 0.9)


class View(NamedTuple):
    """One way to compare items: a field, how it is described, and for vectors their number of values."""

    field: str
    kind: Literal["tokens", "image", "vector", "standardized"]
    size: int = 0


Descriptors = dict[View, Any]  # a set for "tokens", and otherwise a 1-D array


def describe_item(item: Any) -> Descriptors:
    """Compute one item's descriptor for every view. Fields without text or numbers are skipped."""
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"input": item[0], "target": item[1]}
    elif isinstance(item, tuple | list) and not all(isinstance(part, Real) for part in item):
        item = dict(enumerate(item))
    fields = item if isinstance(item, Mapping) else {"": item}
    scalars = [value for name, value in fields.items() if isinstance(value, Real) and name not in LABEL_NAMES]
    descriptors = dict(_describe_array("scalars", np.array(scalars, float))) if len(scalars) > 1 else {}
    for name, value in fields.items():
        descriptors.update(_describe_field(str(name), value))
    return descriptors


def compute_distances(view: View, triplets: list[list[Any]]) -> Array:
    """For each triplet of descriptors, return the distances from the first to the other two."""
    if view.kind == "tokens":  # Jaccard
        return np.array([[1 - len(a & b) / (len(a | b) or 1) for b in others] for a, *others in triplets])
    vectors = np.nan_to_num(np.array(triplets, float), posinf=0, neginf=0)
    if view.kind != "vector":
        deviations = vectors.std(axis=(0, 1))
        vectors /= np.where(deviations > 0, deviations, 1)
    distances: Array = np.abs(vectors[:, 1:] - vectors[:, :1]).sum(axis=2)
    return distances


def _describe_field(name: str, value: Any) -> Iterator[tuple[View, Any]]:
    if not isinstance(value, torch.Tensor | np.ndarray) and not hasattr(value, "__array_interface__"):
        leaves = tree_leaves(value)
        if text := " ".join(leaf for leaf in leaves if isinstance(leaf, str)):  # also chat messages
            yield View(name, "tokens"), set(re.findall(r"\w{1,4}", text.casefold()))
            return
        if not all(isinstance(leaf, Real) for leaf in leaves):
            return
        value = leaves
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        return
    array = as_array(value, name)
    if array.dtype.kind in "biuf" and array.size > 1:
        yield from _describe_array(name, array)


def _describe_array(name: str, array: Array) -> Iterator[tuple[View, Any]]:
    if array.size == max(array.shape):
        if array.dtype.kind in "iu":
            yield View(name, "tokens"), set(array.ravel().tolist())
    elif array.ndim in (2, 3):
        yield View(name, "image"), _describe_image(array)
    step = -(-array.size // MAX_VALUE_COUNT)
    values = array.ravel()[::step].copy()
    yield View(name, "vector", array.size), values
    yield View(name, "standardized", array.size), values


def _describe_image(image: Array) -> Array:
    """Color and texture statistics, which change little under crops, flips and resizing."""
    is_channels_first = image.ndim == 3 and image.shape[0] < image.shape[2]
    image = np.atleast_3d(np.moveaxis(image, 0, 2) if is_channels_first else image)
    step = -(-min(image.shape[:2]) // MAX_IMAGE_SIDE)
    rgb_channels = np.arange(3) % image.shape[2]
    image = image[::step, ::step, rgb_channels].astype(np.float32)
    image = np.nan_to_num(image, copy=False, nan=0, posinf=0, neginf=0)
    gray = image.mean(axis=2)
    planes = [gray, *np.moveaxis(image - gray[..., None], 2, 0)]
    planes += [np.abs(gray - np.roll(gray, shift, axis)) for shift in (1, 3) for axis in (0, 1)]
    return np.quantile(np.reshape(planes, (len(planes), -1)), QUANTILES, axis=1).ravel()
