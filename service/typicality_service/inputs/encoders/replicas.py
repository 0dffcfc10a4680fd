"""Copies of a torch model on several devices, each of which runs one batch at a time."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

# Torch device names of one type, such as ("cpu",) or ("cuda:1", "cuda:3").
type Devices = tuple[str, ...]

CPU_ONLY: Devices = ("cpu",)

_condition = threading.Condition()
_busy_devices: set[str] = set()
_replicas: dict[str, tuple[Any, Any]] = {}  # by device: the original model, and its copy on that device


def get_device_type(devices: Devices) -> str:
    return devices[0].partition(":")[0]


@contextmanager
def claim_replica[Model: nn.Module](model: Model, devices: Devices) -> Iterator[tuple[Model, str]]:
    """Wait until one of `devices` is idle, and yield its copy of the CPU model `model`, and its name.

    A claim is exclusive, because torch uses a whole device and tokenizers are stateful.
    """
    with _claim_device(devices) as device:
        if device == "cpu":
            yield model, device
            return
        if device not in _replicas or _replicas[device][0] is not model:
            _replicas.pop(device, None)  # frees the previous model before this one is allocated
            _replicas[device] = model, copy.deepcopy(model).to(device)
        yield _replicas[device][1], device


def release_replicas(devices: Devices) -> None:
    """Free the copies on `devices`, whose memory the stages and then the user's training need."""
    for device in _replicas.keys() & set(devices):
        import torch

        with _claim_device([device]):
            if device in _replicas:
                _replicas.pop(device)[1].to("meta")  # reference cycles would delay freeing the parameters
            torch.cuda.empty_cache()


@contextmanager
def _claim_device(devices: Sequence[str]) -> Iterator[str]:
    with _condition:
        [device, *_] = _condition.wait_for(lambda: [name for name in devices if name not in _busy_devices])
        _busy_devices.add(device)
    try:
        yield device
    finally:
        with _condition:
            _busy_devices.remove(device)
            _condition.notify_all()
