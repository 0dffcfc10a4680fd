"""The checks of a .npy upload that can fail before a job is queued."""

import math
from pathlib import Path

import numpy as np

from typicality.core.arrays import ChunkedArray, read_npy
from typicality.core.label_arrays import FLOAT_FIELDS, SET_FIELDS
from typicality.core.strings import WIRE_DTYPE, find_terminators
from typicality.errors import InputError
from typicality_service.limits import Limits


def validate_array(path: Path, limits: Limits) -> list[int]:
    """Return the shape of the .npy file. Raises if it exceeds `limits` or has a non-finite value."""
    array = read_npy(path)
    if array.dtype == WIRE_DTYPE and array.ndim == 1:
        row_count = len(find_terminators(array))
        limits.check_limit("rows", row_count)
        return [row_count]
    limits.check_shape(array.shape)
    is_label_record = array.dtype.names in (SET_FIELDS, FLOAT_FIELDS)
    if array.dtype.kind != "U" and not is_label_record:  # strings are valid labels and ids
        ChunkedArray(array).check_finite()
    return list(array.shape)


def validate_array_header(path: Path, file_size: int, limits: Limits) -> list[int] | None:
    """Return the shape of the .npy file of `file_size` bytes whose first part is at `path`.

    The shape of terminated strings is None, because the header does not give their count. The job checks
    that count, and the values of any array.
    """
    npy = np.lib.format
    with path.open("rb") as file:
        try:
            is_version_1 = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
        except Exception as error:  # numpy's header parser raises several exception types
            raise InputError(f"the file does not start with a .npy header: {error}") from error
        expected_size = file.tell() + math.prod(shape) * dtype.itemsize
    if dtype.hasobject or min(shape, default=0) < 0 or file_size < expected_size:
        raise InputError(
            f"the file is not a complete .npy array without pickled objects: it has {file_size:,} bytes, "
            f"the dtype {dtype} and the shape {shape}"
        )
    if dtype == WIRE_DTYPE and len(shape) == 1:
        return None
    limits.check_shape(shape)
    return list(shape)
