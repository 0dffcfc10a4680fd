"""Selects the devices of a build, and opens their kernels."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from typicality.errors import InputError, TooLargeError, TypicalityError
from typicality_service.kernels.base import DistributedMap, Kernels
from typicality_service.kernels.cpu.backend import THREAD_COUNT, CpuKernels
from typicality_service.kernels.cpu.flat import import_faiss
from typicality_service.kernels.gpu import assignment

_blas_limits_lock = threading.Lock()
_blas_limits: list[threadpool_limits] = []  # a stack, with one entry per running build


class DeviceSelection(NamedTuple):
    """`("cpu",)` or torch's names of GPUs, and the reason if `device="auto"` passed over a GPU."""

    devices: tuple[str, ...]
    note: str | None = None


def check_device(device: str) -> None:
    """Raise `InputError` if `device` is "cuda" and CUDA cannot be initialized. Allocates nothing."""
    if device == "cuda" and not assignment.has_gpu():
        reason = assignment.detect_gpus().failure or "no NVIDIA driver is installed"
        raise InputError(f'device="cuda" needs a CUDA GPU: {reason}')


def select_devices(device: str, required_bytes: int, max_count: int | None = 1) -> DeviceSelection:
    """Resolve the parameter `device` to at most `max_count` GPUs that work and have `required_bytes` free.

    Raises:
        InputError: If `device` is "cuda" and no GPU passes its self-test.
        TooLargeError: If `device` is "cuda" and less than `required_bytes` is free.
    """
    check_device(device)
    if device == "cpu":
        return DeviceSelection(("cpu",))
    if not assignment.has_gpu():
        return DeviceSelection(("cpu",), assignment.detect_gpus().failure)
    from typicality_service.kernels.gpu.self_test import check_gpu

    usable_gpus: list[str] = []
    errors: list[TypicalityError] = []
    for gpu in assignment.list_assigned_gpus():
        try:
            check_gpu(gpu, required_bytes)
        except (InputError, TooLargeError) as error:
            errors.append(error)
            continue
        usable_gpus.append(gpu)
        if len(usable_gpus) == max_count:
            break
    if usable_gpus:
        return DeviceSelection(tuple(usable_gpus))
    if device == "cuda":
        raise type(errors[0])(f'{errors[0]}; device="auto" would use the CPU') from errors[0]
    logging.getLogger("typicality.gpu").warning("using the CPU: %s", errors[0])
    return DeviceSelection(("cpu",), str(errors[0]))


@contextmanager
def open_kernels(device: str, distributed_map: DistributedMap | None = None) -> Iterator[Kernels]:
    """Yield the kernels for a selected device. The CPU's NUMBA_NUM_THREADS threads are joined on exit."""
    if device == "cpu":
        with _limit_blas_threads(), ThreadPoolExecutor(THREAD_COUNT) as executor:
            yield CpuKernels(executor, distributed_map)
    else:
        from typicality_service.kernels.gpu.self_test import open_gpu

        with open_gpu(device) as kernels:
            yield kernels


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Run BLAS serially. Its threads would compete with the executor's, and their count affects results."""
    import_faiss()  # threadpoolctl limits only the libraries that are loaded
    with _blas_limits_lock:
        _blas_limits.append(threadpool_limits(1, "blas").__enter__())
    try:
        yield
    finally:
        with _blas_limits_lock:
            # The last build to exit restores the user's limits. `__exit__` also lets other threads set them.
            _blas_limits.pop().__exit__(None, None, None)
