"""Readers for containers of named arrays: .npz files, .safetensors files and zarr directories."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from typicality.core.arrays import CHUNK_VALUES, read_npy
from typicality.core.types import Array
from typicality.errors import InputError
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.readers.archive import extract_archive
from typicality_service.inputs.scratch import allocate_array
from typicality_service.limits import Limits

if TYPE_CHECKING:
    import zarr

type LazyArray = Array | zarr.Array[Any]


def open_array_container(
    path: Path, format: str, limits: Limits, scratch_directory: Path
) -> Mapping[str, LazyArray]:
    """Return the arrays in `path` by name. `format` is "npz", "safetensors" or "zarr"."""
    with translate_read_errors("the zarr directory" if format == "zarr" else f"the {format} file"):
        if format == "zarr":
            return _open_zarr(path)
        if format == "safetensors":
            return _read_safetensors(path)
        directory = extract_archive(path, "zip", limits, scratch_directory)
        return {file.stem: read_npy(file) for file in sorted(directory.glob("*.npy"))}


def load_array(array: LazyArray, limits: Limits, scratch_directory: Path) -> Array:
    """Return `array` as a NumPy array. A zarr array is copied, so that later passes need not decode it."""
    limits.check_shape(array.shape)
    if isinstance(array, np.ndarray):
        return array
    with translate_read_errors("the zarr array"):
        if array.dtype.kind not in "biuf" or not array.size:
            limits.check_limit("unpacked_bytes", array.nbytes)
            return np.asarray(array[...])
        copy = allocate_array(array.shape, array.dtype, limits, scratch_directory)
        rows_per_chunk = array.chunks[0]
        chunks_per_read = max(1, 4 * CHUNK_VALUES * len(copy) // (copy.size * rows_per_chunk))
        rows_per_read = rows_per_chunk * chunks_per_read
        for start in range(0, len(copy), rows_per_read):
            copy[start : start + rows_per_read] = array[start : start + rows_per_read]
    return copy


def _read_safetensors(path: Path) -> dict[str, Array]:
    import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy, as a dtype of kind "V")
    from safetensors.numpy import load_file

    return {
        name: array.astype(np.float32) if array.dtype.kind == "V" else array
        for name, array in load_file(path).items()
    }


def _open_zarr(path: Path) -> Mapping[str, LazyArray]:
    import zarr

    node = zarr.open(path, mode="r")
    arrays = {"data": node} if isinstance(node, zarr.Array) else dict(sorted(node.arrays()))
    for name, array in arrays.items():
        metadata = array.metadata.to_dict()
        codecs = [metadata.get(key) for key in ("codecs", "filters", "compressor")]
        if "pickle" in str(codecs).lower():
            raise InputError(f"the zarr array {name} is pickled, and inputs are never unpickled")
    return arrays
