"""Observe the Mixup and CutMix of timm and torchvision, which return neither partners nor coefficients.

Each library has one function that mixes labels. `observe_mixing` wraps it, without changing its result, so
that each call is attributed to the batch that is being collated, or else to the batch with those labels.
"""

import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from typicality.core.arrays import as_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.torch.data.mixing import Mixing


class MixingRecord:
    """What was observed of one batch's mixing.

    Attributes:
        batch: The batch, while it may yet be mixed.
        mixings: The calls that mixed this batch.
        candidates: The calls on as many rows, whose labels identify no single batch.
        is_consumed: Whether a loss has been computed since the last call.
        were_weights_read: Whether the training loop has read the batch's weights.
    """

    def __init__(self, batch: Any, mixings: list[Mixing], row_count: int) -> None:
        self.batch = batch
        self.mixings = mixings
        self.candidates: list[Mixing] = []
        self.row_count = row_count
        self.is_consumed = False
        self.were_weights_read = False

    def get_mixing(self, *, accept_candidate: bool = False) -> Mixing | None:
        """Return the batch's mixing, if any. Raise InputError if it is unknown."""
        if accept_candidate:
            if not self.mixings and not self.candidates:
                raise InputError(
                    "mixup=True, but no Mixup or CutMix of timm or torchvision ran on this batch"
                )
            return (self.mixings or self.candidates)[-1]
        if len(self.mixings) > 1 or (self.mixings and self.candidates):
            raise InputError(
                "Mixup or CutMix ran more than once before this batch's loss, so the rows in each input are "
                "unknown: apply one per batch, as RandomChoice does, or pass rows.loss(..., mixup=True) if "
                "the others mixed other data"
            )
        if self.candidates:
            raise InputError(
                "Mixup or CutMix ran on labels that do not identify this batch: pass "
                "rows.loss(..., mixup=True) if it mixed this batch's rows in order, or mixup=False if not"
            )
        return self.mixings[0] if self.mixings else None

    def add_mixing(self, mixing: Mixing, *, is_certain: bool) -> None:
        if self.is_consumed:  # the batch is mixed anew for another loss
            self.mixings, self.candidates, self.is_consumed = [], [], False
        elif is_certain and self.were_weights_read:
            raise InputError(
                "rows.weights was read before Mixup or CutMix, which changes the weights: "
                "read it after mixing, or use rows.loss"
            )
        (self.mixings if is_certain else self.candidates).append(mixing)


class CollatedBatch(NamedTuple):
    """A batch, and the calls that mixed it in `collate_fn`."""

    batch: Any
    mixings: list[Mixing]


class ObservingCollate:
    """Wraps a collate function so that it returns a `CollatedBatch`. It runs in the worker processes."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, items: Any) -> CollatedBatch:
        observe_mixing()
        mixings: list[Mixing] = []
        with _collate_mixings.set(mixings):
            return CollatedBatch(self._collate_fn(items), mixings)


class _Library(NamedTuple):
    module: str
    owner: str | None  # the class that has the function, if it is a method
    function: str
    read_arguments: Callable[..., tuple[Tensor, Any]]  # takes its arguments, and returns the labels and lam
    get_partners: Callable[[int], Array]  # takes the number of rows


_unobserved_libraries = [
    _Library(
        "timm.data.mixup",
        None,
        "mixup_target",
        lambda target, num_classes, lam=1.0, *_, **__: (target, lam),
        lambda row_count: np.arange(row_count)[::-1].copy(),
    ),
    _Library(
        "torchvision.transforms.v2._augment",
        "_BaseMixUpCutMix",
        "_mixup_label",
        lambda _, label, *, lam: (label, lam),
        lambda row_count: np.roll(np.arange(row_count), 1),
    ),
]
_collate_mixings: ContextVar[list[Mixing] | None] = ContextVar("collate_mixings", default=None)
# The batches that may yet be mixed, oldest first. An entry lives as long as the batch's `Rows`.
# The dict is an ordered set: iterating over a WeakKeyDictionary is measurable in a small model's step.
_open_records: dict[weakref.ref[MixingRecord], None] = {}


def observe_mixing() -> None:
    """Wrap the label-mixing function of each library that has been imported since the last call."""
    for library in tuple(_unobserved_libraries):
        if module := sys.modules.get(library.module):
            _unobserved_libraries.remove(library)
            owner = module if library.owner is None else getattr(module, library.owner, None)
            if function := getattr(owner, library.function, None):
                setattr(owner, library.function, _wrap_function(function, library))
            else:
                warnings.warn(
                    f"this version of {library.module} has no {library.function}, so its Mixup and CutMix "
                    "are not detected: if you use them, pass rows.loss(..., mixup=(partner, lam))",
                    stacklevel=2,
                )


def track_batch(batch: Any, mixings: list[Mixing], row_count: int) -> MixingRecord:
    """Return the record of a batch that is about to be yielded, which its later mixings are added to."""
    observe_mixing()
    record = MixingRecord(batch, mixings, row_count)
    for ref in tuple(_open_records):
        if (other := ref()) and other.is_consumed:
            other.batch = None
            _discard_record(ref)
    _open_records[weakref.ref(record, _discard_record)] = None
    return record


def _discard_record(ref: weakref.ref[MixingRecord]) -> None:
    _open_records.pop(ref, None)


def _wrap_function(function: Callable[..., Any], library: _Library) -> Callable[..., Any]:
    get_partners = lru_cache(library.get_partners)

    @wraps(function)
    def mix_labels(*args: Any, **kwargs: Any) -> Any:
        mixed_labels = function(*args, **kwargs)
        collate_mixings = _collate_mixings.get()
        if collate_mixings is not None or _open_records:
            labels, lam = library.read_arguments(*args, **kwargs)
            # Numpy's float64 is a subclass of float, but would promote the float32 losses.
            lam = float(lam) if isinstance(lam, float | int) else as_array(lam, "lam").ravel()
            mixing = Mixing(get_partners(labels.size(0)), lam)
            if collate_mixings is None:
                _attribute_mixing(mixing, labels)
            else:
                collate_mixings.append(mixing)
        return mixed_labels

    return mix_labels


def _attribute_mixing(mixing: Mixing, labels: Tensor) -> None:
    """Add `mixing` to the batch that has `labels` itself or, failing that, equal labels."""
    row_count = len(mixing.partner)
    records = [record for ref in tuple(_open_records) if (record := ref()) and record.row_count == row_count]
    for is_match in (operator.is_, _has_equal_labels):
        if matches := [record for record in records if _contains_labels(record.batch, labels, is_match)]:
            # Batches with equal labels are taken to be mixed in order.
            unmixed = [record for record in matches if not record.mixings and not record.is_consumed]
            (unmixed[0] if unmixed else matches[-1]).add_mixing(mixing, is_certain=True)
            return
    for record in records:
        record.add_mixing(mixing, is_certain=False)


def _has_equal_labels(labels: Tensor, other: Tensor) -> bool:
    """Whether `labels` equals `other`, apart from its device, its dtype and one-hot encoding."""
    if labels.ndim == 2 and labels.numel() > other.numel() == len(labels):
        labels = labels.argmax(1)
    return labels.numel() == other.numel() and torch.equal(labels.to(other).flatten(), other.flatten())


def _contains_labels(batch: Any, labels: Tensor, is_match: Callable[[Tensor, Tensor], bool]) -> bool:
    """Whether `is_match(labels, tensor)` holds for a tensor at any depth of `batch`."""
    if isinstance(batch, Tensor):
        return is_match(labels, batch)
    if isinstance(batch, list | tuple):
        return any(_contains_labels(value, labels, is_match) for value in batch)
    return isinstance(batch, Mapping) and _contains_labels(list(batch.values()), labels, is_match)
