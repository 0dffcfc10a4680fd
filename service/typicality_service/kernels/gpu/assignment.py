"""Detects the GPUs, and assigns them to processes. torch is imported only if there is an NVIDIA driver."""

import ctypes
import os
import sys
from functools import cache
from itertools import count
from pathlib import Path
from typing import ClassVar, NamedTuple

from filelock import FileLock, Timeout

from typicality.core.hashing import digest_json


class DetectedGpus(NamedTuple):
    """The visible GPUs' UUIDs, or the reason why a machine with an NVIDIA driver has none."""

    uuids: tuple[str, ...] = ()
    failure: str | None = None


def detect_gpus() -> DetectedGpus:
    """Initialize CUDA, without creating a context on any GPU."""
    return _detect_gpus(os.getpid())  # a forked process cannot use its parent's GPUs


@cache
def _detect_gpus(process_id: int) -> DetectedGpus:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return DetectedGpus()
    try:
        import torch

        torch.cuda.init()  # unlike `is_available`, this raises an error that names the cause
        properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return DetectedGpus(tuple(str(gpu.uuid) for gpu in properties))
    except ImportError as error:
        return DetectedGpus(failure=f"torch cannot be imported ({error}); install the gpu extra")
    except Exception as error:  # such as an old driver, or a build of torch without CUDA
        return DetectedGpus(failure=f"torch cannot initialize CUDA: {error}")


def has_gpu() -> bool:
    return bool(detect_gpus().uuids)


def list_assigned_gpus() -> list[str]:
    """Return torch's names of the GPUs that a build in this process may use, the preferred one first.

    Other processes may be training on the machine's other GPUs. So a process that is not a worker uses
    several only if `CUDA_VISIBLE_DEVICES` grants them, and a rank of a distributed job uses only its own.
    """
    import torch

    gpu_count = len(detect_gpus().uuids)
    indices = [torch.cuda.current_device()]
    if WorkerRegistration.current:
        rank, worker_count = WorkerRegistration.current.get_rank_and_count()
        indices = list(range(rank % gpu_count, gpu_count, worker_count))
    elif "LOCAL_RANK" in os.environ:
        indices = [indices[0] or int(os.environ["LOCAL_RANK"]) % gpu_count]  # 0 until the script sets it
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        indices += [index for index in range(gpu_count) if index != indices[0]]
    return [f"cuda:{index}" for index in indices]


class WorkerRegistration:
    """A lock file that a worker holds for its lifetime, in a directory for the set of GPUs that it sees.

    The workers in one directory divide those GPUs. The lock is released if its process dies, and is visible
    to other containers that mount the directory.
    """

    current: ClassVar[WorkerRegistration | None] = None

    def __init__(self, root: Path) -> None:
        self.directory = root / digest_json(detect_gpus().uuids)
        self._directory_lock = FileLock(self.directory / "directory.lock")
        with self._directory_lock:
            # A restarted worker takes the slot that it had, and so the same GPUs.
            self.slot = next(slot for slot in count() if not self._is_taken(slot))
            self.lock = FileLock(self.directory / f"{self.slot}.slot", thread_local=False)
            self.lock.acquire()

    def get_rank_and_count(self) -> tuple[int, int]:
        """Return this worker's rank among the live workers, and their count."""
        with self._directory_lock:
            slots = {int(path.stem) for path in self.directory.glob("*.slot")}
            live_slots = sorted({self.slot, *filter(self._is_taken, slots)})
        return live_slots.index(self.slot), len(live_slots)

    def _is_taken(self, slot: int) -> bool:
        try:
            with FileLock(self.directory / f"{slot}.slot", blocking=False):
                return False
        except Timeout:
            return True
