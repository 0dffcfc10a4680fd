"""Arrays of strings whose size is proportional to their total length, not to the longest string.

The canonical form depends only on the values: a fixed-width `str` array if the lengths are similar, and
otherwise an object array of `str`.
"""

import sys
from collections.abc import Sequence

import numpy as np

from typicality.core.types import Array
from typicality.errors import InputError

# A fixed-width array is used while its width is at most twice the mean length plus this many characters.
PADDING_ALLOWANCE = 32
TERMINATOR = b"\xff"  # never occurs in UTF-8
# Marks a .npy upload as terminated strings; plain uint8 would be read as integer labels.
WIRE_DTYPE = np.dtype([("utf8", "u1")])


def is_text(array: Array) -> bool:
    """Whether canonical labels or ids are strings."""
    return array.dtype.kind in "UO"


def get_lengths(strings: Array) -> Array:
    """Return the number of characters in each string."""
    if strings.dtype.kind == "U":
        return np.strings.str_len(strings)
    return np.fromiter(map(len, strings), np.int64, len(strings))


def choose_dtype(lengths: Array) -> np.dtype[np.generic]:
    """Return the canonical dtype of strings with these `lengths`."""
    width = int(lengths.max(initial=1))
    is_fixed_width = (width - PADDING_ALLOWANCE) * len(lengths) <= 2 * int(lengths.sum())
    return np.dtype(f"<U{width}" if is_fixed_width else object)


def make_string_array(strings: Sequence[str], codes: Array | None = None) -> Array:
    """Return the canonical array of `strings`, or of `strings[codes]`."""
    array = np.array(strings, object)
    rows = slice(None) if codes is None else codes
    return array.astype(choose_dtype(get_lengths(array)[rows]), copy=False)[rows]


def concatenate_values(first: Array, second: Array) -> Array:
    """Concatenate two canonical arrays of labels or ids. Either both are text or neither is."""
    if not is_text(first):
        return np.concatenate([first, second])
    dtype = choose_dtype(np.concatenate([get_lengths(first), get_lengths(second)]))
    return np.concatenate([first, second], dtype=dtype, casting="unsafe")


def count_bytes(array: Array) -> int:
    """Return the memory size of canonical labels or ids, including string objects."""
    return array.nbytes + (sum(map(sys.getsizeof, array)) if array.dtype == object else 0)


def pack_terminated(strings: Array, errors: str = "replace") -> Array:
    """Encode as one uint8 array, with TERMINATOR after each string. `errors` is as in `str.encode`."""
    packed = bytearray()
    for value in strings:
        packed += value.encode(errors=errors) + TERMINATOR
    return np.frombuffer(packed, np.uint8)


def unpack_terminated(packed: Array) -> Array:
    """Invert `pack_terminated`, and return a canonical array."""
    *encoded, remainder = packed.tobytes().split(TERMINATOR)
    if remainder:
        raise InputError("the last string of the utf8 array has no 0xFF terminator")
    try:
        return make_string_array([value.decode(errors="surrogatepass") for value in encoded])
    except UnicodeDecodeError as error:
        raise InputError(f"the utf8 array is not valid UTF-8: {error.reason}") from error


def find_terminators(packed: Array) -> Array:
    """Return the offset at which each string of a `pack_terminated` array ends."""
    return np.flatnonzero(packed.view(np.uint8) == TERMINATOR[0])


def read_terminated(packed: Array, row: int) -> str:
    """Decode only string `row` of a `pack_terminated` array."""
    ends = find_terminators(packed)
    start = ends[row - 1] + 1 if row else 0
    return packed[start : ends[row]].tobytes().decode()
