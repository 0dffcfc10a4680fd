"""Temporary files and arrays in a build's scratch directory, which is deleted when the build ends."""

import math
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from typicality.core.types import Array
from typicality.errors import TooLargeError

if TYPE_CHECKING:  # importing limits loads SciPy
    from typicality_service.limits import Limits

MAX_IN_MEMORY_BYTES = 2**29


def make_scratch_path(scratch_directory: Path, suffix: str = "") -> Path:
    """Return an unused path in `scratch_directory`."""
    return scratch_directory / f"{uuid.uuid4().hex}{suffix}"


def allocate_array(
    shape: tuple[int, ...], dtype: DTypeLike, limits: Limits, scratch_directory: Path
) -> Array:
    """Return an array of zeros, which is memory-mapped if it exceeds `MAX_IN_MEMORY_BYTES`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    limits.check_shape(shape)
    limits.check_limit("unpacked_bytes", byte_count)
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    free_bytes = shutil.disk_usage(scratch_directory).free
    if byte_count > free_bytes:  # writing to a mapped file on a full disk raises SIGBUS
        raise TooLargeError(
            f"the features need {byte_count:,} bytes of scratch disk, and {free_bytes:,} are free"
        )
    return np.memmap(make_scratch_path(scratch_directory), dtype, "w+", shape=shape)
