"""Content hashes, shared by the client and the service."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from typicality.core.types import Array

STRING_BATCH_SIZE = 256  # rows padded at a time


def to_canonical_layout(array: Array) -> Array:
    """Return the same values, C-ordered and little-endian."""
    return np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("<"))


def digest_json(value: Any) -> str:
    """Hash a JSON value to 32 hex digits, regardless of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def digest_array(array: Array) -> str:
    """Hash an array's dtype, shape and values to 32 hex digits, regardless of its memory layout."""
    if array.dtype == object:
        return _digest_strings(array)
    array = to_canonical_layout(array)
    values_digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    return digest_json([array.dtype.str, array.shape, values_digest])


def digest_arrays(arrays: Mapping[str, Array]) -> str:
    """Hash a set of named arrays to 32 hex digits."""
    return digest_json({name: digest_array(array) for name, array in arrays.items()})


def _digest_strings(strings: Array) -> str:
    """Return the digest of the equivalent fixed-width array, without allocating that array.

    The two must be equal, because a stored name record may hold a digest of the fixed-width form.
    """
    width = max(map(len, strings), default=0) or 1
    dtype = f"<U{width}"
    hasher = hashlib.sha256()
    for start in range(0, len(strings), STRING_BATCH_SIZE):
        hasher.update(strings[start : start + STRING_BATCH_SIZE].astype(dtype).tobytes())
    return digest_json([dtype, strings.shape, hasher.hexdigest()])
