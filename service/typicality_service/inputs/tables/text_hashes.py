"""Hashes of a table's texts, by which `ContrastiveSampler` finds rows that share one side of a pair."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from typicality.core.types import Array


def hash_text_columns(columns: Sequence[Iterable[str]]) -> Array:
    """Return int64 hashes of shape (row_count, column_count). Blank text has the hash 0."""
    return np.column_stack([np.fromiter(map(_hash_text, texts), np.int64) for texts in columns])


def _hash_text(text: str) -> int:
    text = text.strip()
    if not text:
        return 0
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
