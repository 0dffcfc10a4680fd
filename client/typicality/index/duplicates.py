"""Groups of near-duplicate rows, from the neighbour graph and from the signatures of whole texts.

An encoder reads only the start of a long text, and maps different texts on one topic close together. So texts
are compared by `arrays["text_signatures"]`, of shape (row_count, text_column_count, SIGNATURE_BYTES): MinHash
bytes of each text's character shingles, of which the last TAIL_BYTES cover only the end of the text.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from typicality.core.types import Array
from typicality.index.queries import Links, merge_components

SIGNATURE_BYTES = 128
TAIL_BYTES = 32
BAND_COUNT = 20  # of four bytes each
MIN_TEXT_SIMILARITY = 0.7  # the Jaccard index of two texts' shingles
MIN_TAIL_SIMILARITY = 0.4  # lower for texts that share a long prefix and then differ

CHUNK_ROWS = 1 << 11  # keeps the compared signatures in the CPU cache


def label_duplicates(arrays: Mapping[str, Array], radii: Array | None) -> Array:
    """Return the first row of each row's group of duplicates.

    Two neighbours are linked if they are within both of their `radii`, and their texts are similar. If
    `radii` is None, all rows with similar texts are linked.
    """
    signatures = arrays.get("text_signatures")
    roots = np.arange(len(arrays["neighbours"]))
    candidates = (
        _iter_band_links(arrays["text_signatures"]) if radii is None else _iter_close_links(arrays, radii)
    )
    for sources, targets in candidates:
        is_linked = roots[sources] != roots[targets]
        if signatures is not None:
            is_linked[is_linked] = compare_texts(
                signatures, sources[is_linked], signatures, targets[is_linked]
            )
        roots = merge_components(roots, [(sources[is_linked], targets[is_linked])])
    return roots


def split_groups(roots: Array) -> list[Array]:
    """Return the rows of each group of more than one equal value in `roots`, largest first."""
    members = np.flatnonzero(np.bincount(roots)[roots] > 1)
    if not len(members):
        return []
    members = members[np.argsort(roots[members], kind="stable")]
    groups = np.split(members, np.flatnonzero(np.diff(roots[members])) + 1)
    return sorted(groups, key=len, reverse=True)


def is_text_only(arrays: Mapping[str, Array], info: Mapping[str, Any]) -> bool:
    """Return whether the signatures cover every feature of the index."""
    fields = info.get("input", {}).get("fields", [])
    return "text_signatures" in arrays and all(f["kind"] == "text" or f.get("levels") == [] for f in fields)


def compare_texts(signatures: Array, rows: Array, other_signatures: Array, other_rows: Array) -> Array:
    """Return whether row `rows[i]` and row `other_rows[i]` have similar texts in every text column."""
    is_similar = np.empty(len(rows), bool)
    for start in range(0, len(rows), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        is_equal = signatures.take(rows[chunk], 0) == other_signatures.take(other_rows[chunk], 0)
        is_similar[chunk] = (
            (_compute_true_fraction(is_equal[..., :-TAIL_BYTES]) >= MIN_TEXT_SIMILARITY)
            & (_compute_true_fraction(is_equal[..., -TAIL_BYTES:]) >= MIN_TAIL_SIMILARITY)
        ).all(axis=1)
    return is_similar


def iter_band_keys(signatures: Array) -> Iterator[Array]:
    """Yield arrays of one key per row. Similar texts have equal keys in at least one, almost surely."""
    bands = np.ascontiguousarray(signatures).view(np.uint32)
    for band in range(BAND_COUNT):
        yield bands[:, :, band].sum(axis=1, dtype=np.uint32)


def _compute_true_fraction(mask: Array) -> Array:
    """Return `mask.mean(axis=-1)`, faster. The last axis has fewer than 256 entries."""
    fractions: Array = np.einsum("...i->...", mask.view(np.uint8)) / mask.shape[-1]
    return fractions


def _iter_close_links(arrays: Mapping[str, Array], radii: Array) -> Iterator[Links]:
    for targets, distances in zip(arrays["neighbours"].T, arrays["distances"].T, strict=True):
        sources = np.flatnonzero(distances <= radii)
        sources = sources[distances[sources] <= radii[targets[sources]]]
        yield sources, targets[sources]
    if "text_signatures" in arrays:
        # A row lists only a few of the rows with equal features, and those may all have other texts.
        graph = {name: arrays[name] for name in ("neighbours", "distances")}
        points = label_duplicates(graph, np.zeros_like(radii))
        for sources, targets in _iter_band_links(arrays["text_signatures"], points):
            is_same_point = points[sources] == points[targets]
            yield sources[is_same_point], targets[is_same_point]


def _iter_band_links(signatures: Array, salts: Array | int = 0) -> Iterator[Links]:
    for band_keys in iter_band_keys(signatures):
        # Sorting each key together with its row is several times faster than a stable argsort.
        keys = (band_keys + np.asarray(salts, np.uint32)).astype(np.uint64)
        sorted_keys, order = np.divmod(np.sort(keys << 32 | np.arange(len(keys), dtype=np.uint64)), 1 << 32)
        positions = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1])
        yield order[positions].astype(np.intp), order[positions + 1].astype(np.intp)
