"""The result of scoring new rows against an index."""

from typing import NamedTuple

from typicality.core.types import Array


class Placement(NamedTuple):
    """The result of `place`. The first axis of each array is the index of the new row.

    Attributes:
        density: The row's density, on the scale of `index.density`.
        is_high: Whether that density is at least the minimum density in H.
        neighbours: The indices of the nearest indexed rows, nearest first.
        nearest: The distance to the first of them, on the scale of `index.arrays["distances"]`. Use it to
            detect outliers: an outlier's embedding is interpolated from its neighbours', so it looks normal.
        embedding: The row's 2-D coordinates, or None if the index has no embedding.
        text_signatures: Hashes of the row's texts, by which an audit finds leakage, or None without texts.

    Example:
        ```python
        placement = typicality.place(index, X_new)
        outliers = X_new[placement.nearest > 3]
        ```
    """

    density: Array
    is_high: Array
    neighbours: Array
    nearest: Array
    embedding: Array | None = None
    text_signatures: Array | None = None
