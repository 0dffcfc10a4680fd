"""Select an index's rows by a search string, or by a polygon in the embedding."""

import numpy as np

from typicality.core.hashing import to_canonical_layout
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index

SEARCH_CHUNK_ROWS = 2**16
MAX_POLYGON_VERTICES = 1000


def search_rows(index: Index, text_previews: Array | None, query: str) -> Array:
    """Return the rows whose id or row index equals `query`, then those whose id or text contains it."""
    is_exact = np.zeros(len(index), bool)
    is_partial = np.zeros(len(index), bool)
    if query.isdecimal() and int(query) < len(index):
        is_exact[int(query)] = True
    for start in range(0, len(index), SEARCH_CHUNK_ROWS):
        chunk = slice(start, start + SEARCH_CHUNK_ROWS)
        if index.ids is not None:
            ids = index.ids[chunk].astype(np.dtypes.StringDType())
            is_exact[chunk] |= ids == query
            is_partial[chunk] = _match_substring(ids.astype(object), query)
        if text_previews is not None and len(packed := text_previews[chunk]):
            texts = to_canonical_layout(packed).view(f"S{packed.shape[1]}")[:, 0]
            is_partial[start : start + len(texts)] |= _match_substring(texts.astype(object), query)
    return np.concatenate([np.flatnonzero(is_exact), np.flatnonzero(is_partial & ~is_exact)])


def parse_polygon(text: str) -> Array:
    """Parse "x,y,x,y,..." into an array of shape (vertex_count, 2)."""
    error = InputError(f"polygon must be 3 to {MAX_POLYGON_VERTICES} pairs of finite numbers: x,y,x,y,...")
    try:
        vertices = np.array(text.split(","), float).reshape(-1, 2)
    except ValueError:
        raise error from None
    is_in_range = np.abs(vertices) <= np.finfo(np.float32).max  # False for NaN
    if not 3 <= len(vertices) <= MAX_POLYGON_VERTICES or not is_in_range.all():
        raise error
    return vertices


def find_points_in_polygon(points: Array, vertices: Array) -> Array:
    """Return the indices of the `points` inside the polygon by the even-odd rule, ascending."""
    is_in_bounds = (points >= vertices.min(axis=0)) & (points <= vertices.max(axis=0))
    candidates = np.flatnonzero(is_in_bounds.all(axis=1))
    # Sorted by y, the points whose horizontal ray can cross an edge are one slice.
    candidates = candidates[np.argsort(points[candidates, 1])]
    x, y = np.ascontiguousarray(points[candidates].T, float)
    is_inside = np.zeros(len(candidates), bool)
    for (x0, y0), (x1, y1) in zip(vertices, np.roll(vertices, 1, axis=0), strict=True):
        span = slice(*np.searchsorted(y, sorted([y0, y1])))  # empty for a horizontal edge
        is_inside[span] ^= x[span] < x0 + (y[span] - y0) / (y1 - y0) * (x1 - x0)
    rows: Array = np.sort(candidates[is_inside])
    return rows


def _match_substring(strings: Array, query: str) -> Array:
    """Return whether each `str` or UTF-8 `bytes` object contains `query`, ignoring case."""
    import pyarrow as pa
    import pyarrow.compute as pc

    return np.asarray(pc.match_substring(pa.array(strings, pa.large_string()), query, ignore_case=True))
