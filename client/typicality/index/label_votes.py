"""Compare each row's label with those of its neighbours. Absent and unlabelled neighbours cast no vote."""

from collections.abc import Callable

import numpy as np

from typicality.core.labels import encode_classes, find_labelled_rows, get_task
from typicality.core.types import Array

CHUNK_BYTES = 1 << 22  # of the rows' own labels
# Maps row indices of shape (m, 1) and their neighbours of shape (m, k) to similarities from 0 to 1.
type SimilarityFunction = Callable[[Array, Array], Array]


def select_labelled_graph(neighbours: Array, is_labelled: Array) -> Array:
    """Return the neighbours of the labelled rows, numbered among those rows.

    As in any index, a row's own number marks an absent neighbour.
    """
    if is_labelled.all():
        return neighbours
    numbers = np.cumsum(is_labelled, dtype=np.int32) - 1
    selected = neighbours[is_labelled]
    return np.where(is_labelled[selected], numbers[selected], numbers[is_labelled, None])


def compute_agreement(neighbours: Array, labels: Array) -> Array:
    """Return the mean similarity of each row's label to its neighbours', or 1 if it has no neighbour.

    An unlabelled row gets the mean of the labelled rows, so that a sampler neither favours nor avoids it.
    """
    is_labelled = find_labelled_rows(labels)
    agreement = np.ones(len(labels), np.float32)
    if not is_labelled.any():
        return agreement
    compute_similarity = _create_similarity_function(labels)
    chunk_rows = max(1, CHUNK_BYTES // max(labels[:1].nbytes, 64))
    for start in range(0, len(labels), chunk_rows):
        chunk = neighbours[start : start + chunk_rows]
        rows = np.arange(start, start + len(chunk))[:, None]
        has_vote = (chunk != rows) & is_labelled[chunk]
        vote_counts = has_vote.sum(axis=1)
        totals = (compute_similarity(rows, chunk) * has_vote).sum(axis=1)
        np.divide(totals, vote_counts, out=agreement[start : start + chunk_rows], where=vote_counts > 0)
    agreement[~is_labelled] = agreement[is_labelled].mean()
    return agreement


def _create_similarity_function(labels: Array) -> SimilarityFunction:
    """Classes agree if they are equal, and targets if they are within half a standard deviation.

    The similarity of two label sets is their Jaccard index.
    """
    classes = encode_classes(labels)
    if classes is not None:
        return lambda rows, neighbours: classes[neighbours] == classes[rows]
    if get_task(labels) == "multilabel":
        bits = np.packbits(labels > 0, axis=1)

        def compute_jaccard(rows: Array, neighbours: Array) -> Array:
            first, second = bits[rows], bits[neighbours]
            union = np.bitwise_count(first | second).sum(axis=2)
            return np.where(union > 0, np.bitwise_count(first & second).sum(axis=2) / union.clip(min=1), 1)

        return compute_jaccard
    targets = get_target_columns(labels)
    tolerances = np.nanstd(targets, axis=0) / 2

    def compare_targets(rows: Array, neighbours: Array) -> Array:
        differences = np.abs(targets[neighbours] - targets[rows])
        counts = np.count_nonzero(~np.isnan(differences), axis=2)
        return np.where(counts > 0, (differences <= tolerances).sum(axis=2) / counts.clip(min=1), 1)

    return compare_targets


def get_target_columns(labels: Array) -> Array:
    """Return regression targets as a matrix, without the columns that have no value."""
    targets = labels.reshape(len(labels), -1)
    return targets[:, ~np.isnan(targets).all(axis=0)]
