"""MinHash signatures of texts, in the layout that `typicality.index.duplicates` compares."""

from collections.abc import Iterable
from itertools import batched

import numpy as np

from typicality.core.types import Array
from typicality.index.duplicates import SIGNATURE_BYTES, TAIL_BYTES
from typicality_service.kernels.cpu.jit import compile_kernel

SHINGLE_LENGTH = 4  # characters
TAIL_LENGTH = 128  # characters
BATCH_SIZE = 4096
MULTIPLIERS = np.random.default_rng(0).integers(2**32, size=SIGNATURE_BYTES, dtype=np.uint32) | np.uint32(1)


def compute_text_signatures(texts: Iterable[str]) -> Array:
    """Return uint8 signatures of shape (text_count, SIGNATURE_BYTES), which ignore case and spacing."""
    parts = []
    for batch in batched(texts, BATCH_SIZE, strict=False):
        # The padding gives a text of any length a shingle, and its first and last word a boundary.
        padded = [f" {' '.join(text.casefold().split())} ".ljust(SHINGLE_LENGTH) for text in batch]
        characters = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
        parts.append(np.empty((len(batch), SIGNATURE_BYTES), np.uint8))
        _sign_texts(characters, np.cumsum([0, *map(len, padded)]), MULTIPLIERS, parts[-1])
    return np.concatenate(parts)


@compile_kernel
def _sign_texts(characters: Array, offsets: Array, multipliers: Array, out: Array) -> None:
    split = SIGNATURE_BYTES - TAIL_BYTES
    for i in range(len(out)):
        text = characters[offsets[i] : offsets[i + 1]]
        if len(text) <= TAIL_LENGTH:  # the tail is the whole text, so one pass gives both parts
            _sign_text(text, multipliers, out[i])
        else:
            _sign_text(text, multipliers[:split], out[i, :split])
            _sign_text(text[-TAIL_LENGTH:], multipliers[split:], out[i, split:])


@compile_kernel
def _sign_text(text: Array, multipliers: Array, out: Array) -> None:
    """Hash the shingles as a multiset: the k-th occurrence of a shingle is an element of its own."""
    shingles = np.zeros(len(text) - SHINGLE_LENGTH + 1, np.uint64)
    for i in range(len(shingles)):
        for j in range(SHINGLE_LENGTH):
            shingles[i] = _mix_bits(shingles[i] + text[i + j])
    shingles.sort()
    minima = np.full(len(out), 0xFFFFFFFF, np.uint32)
    occurrence = 0
    for i in range(len(shingles)):
        occurrence = occurrence + 1 if i and shingles[i] == shingles[i - 1] else 0
        element = np.uint32(_mix_bits(shingles[i] + np.uint64(occurrence)))
        for j in range(len(minima)):
            minima[j] = min(minima[j], np.uint32(element * multipliers[j]))
    for j in range(len(out)):
        out[j] = np.uint8(_mix_bits(np.uint64(minima[j])))


@compile_kernel
def _mix_bits(value: np.uint64) -> np.uint64:
    value *= np.uint64(0x9E3779B97F4A7C15)
    return value ^ (value >> np.uint64(32))
