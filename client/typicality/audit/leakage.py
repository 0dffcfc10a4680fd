"""Test rows that repeat, or nearly repeat, a row of the index."""

from typing import NamedTuple

import numpy as np

from typicality.audit.radii import DuplicateRadii
from typicality.core.types import Array
from typicality.index import Index
from typicality.index.duplicates import compare_texts, is_text_only, iter_band_keys
from typicality.index.placement import Placement


class Leakage(NamedTuple):
    """The test rows that duplicate a training row.

    Attributes:
        test_rows: Their indices in the test data, ascending.
        train_rows: For each, the index's row that it duplicates.
        test_row_count: The number of rows in the test data.

    Example:
        ```python
        clean_test_features = numpy.delete(X_test, report.leakage.test_rows, axis=0)
        ```
    """

    test_rows: Array
    train_rows: Array
    test_row_count: int


def find_leakage(index: Index, radii: DuplicateRadii, placement: Placement) -> Leakage:
    """Apply the rule that groups the index's own rows to the placed test rows."""
    matches = placement.neighbours[:, 0].astype(np.int64)
    signatures, test_signatures = index.arrays.get("text_signatures"), placement.text_signatures
    is_leaked = placement.nearest <= radii.compute_radii(matches, placement.nearest)[matches]
    if signatures is not None and test_signatures is not None:
        has_similar_text = compare_texts(signatures, matches, test_signatures, np.arange(len(matches)))
        is_leaked &= has_similar_text
        if is_text_only(index.arrays, index.info):
            is_leaked = has_similar_text
            for keys, test_keys in zip(
                iter_band_keys(signatures), iter_band_keys(test_signatures), strict=True
            ):
                order = np.argsort(keys, kind="stable")
                candidates = order[np.minimum(np.searchsorted(keys[order], test_keys), len(keys) - 1)]
                rows = np.flatnonzero(~is_leaked & (keys[candidates] == test_keys))
                rows = rows[compare_texts(signatures, candidates[rows], test_signatures, rows)]
                matches[rows] = candidates[rows]
                is_leaked[rows] = True
    test_rows = np.flatnonzero(is_leaked)
    return Leakage(test_rows, matches[test_rows], len(matches))
