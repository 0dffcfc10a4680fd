"""The arrays that the samplers use: a row order, strata along that order, and label agreement."""

from collections.abc import Mapping

import numpy as np

from typicality.core.labels import encode_classes, find_labelled_rows, get_task
from typicality.core.types import Array
from typicality.index.info import StratificationInfo
from typicality.index.label_votes import compute_agreement, get_target_columns, select_labelled_graph
from typicality.index.reference import NeighbourGraph, compute_reference_arrays

VERSION = 5

STRATUM_COUNT = 32  # approximate; each class gets at least one stratum
TARGET_BIN_COUNT = 8
RESIDUAL_BIN_COUNT = 3
MAX_PROJECTION_ROWS = 2048


def compute_sampling_arrays(
    feature_order: Array,
    neighbours: Array,
    labels: Array | None,
    reference_arrays: Mapping[str, Array] | None = None,
) -> tuple[dict[str, Array], StratificationInfo]:
    """Return the arrays "order", "strata" and, with labels, "agreement" and the reference arrays, and info.

    An entry of `neighbours` that equals its own row index marks an absent neighbour. By default,
    `reference_arrays` are computed from the votes of `neighbours`.
    """
    if labels is None:
        groups, order = np.zeros(len(feature_order), np.int64), feature_order
    else:
        groups, order = _group_by_label(feature_order, neighbours, labels)
    order = order[np.argsort(groups[order], kind="stable")].astype(np.int32)
    strata = np.empty(len(order), np.int32)
    strata[order] = _assign_strata(np.bincount(groups))
    arrays = {"order": order, "strata": strata}
    info: StratificationInfo = {"strata": int(strata.max()) + 1}
    if labels is not None:
        arrays["agreement"] = compute_agreement(neighbours, labels)
        info["agreement"] = float(arrays["agreement"].mean())
        if reference_arrays is None:
            reference_arrays = compute_reference_arrays(labels, NeighbourGraph(neighbours))
        arrays |= reference_arrays
    if "doubt" in arrays:
        info["wrong_labels"] = float(arrays["doubt"].mean())
    return arrays, info


def _group_by_label(feature_order: Array, neighbours: Array, labels: Array) -> tuple[Array, Array]:
    """Return each row's group, and the order of the rows within groups. Unlabelled rows come last."""
    is_labelled = find_labelled_rows(labels)
    groups = np.zeros(len(labels), np.int64)
    if not is_labelled.any():
        return groups, feature_order
    order = feature_order
    classes = encode_classes(labels)
    if classes is not None:
        groups = classes
    elif get_task(labels) == "multilabel":
        # A row's group is its rarest label. Within a group, the rows with equal label sets are adjacent.
        has_label = labels > 0
        label_counts = has_label.sum(axis=0)
        has_label = has_label[:, np.argsort(label_counts, kind="stable")]
        groups = np.where(has_label.any(axis=1), has_label.argmax(axis=1), has_label.shape[1])
        order = feature_order[np.lexsort(np.packbits(has_label[feature_order], axis=1).T[::-1])]
    else:
        targets = _project_targets(get_target_columns(labels[is_labelled]))
        groups[is_labelled] = _group_by_target(select_labelled_graph(neighbours, is_labelled), targets)
    groups[~is_labelled] = groups[is_labelled].max() + 1
    return groups, order


def _project_targets(targets: Array) -> Array:
    """Return the only column of `targets`, or the first principal component of its standardized columns."""
    if targets.shape[1] == 1:
        return targets[:, 0]
    deviations = np.nanstd(targets, axis=0)
    standardized = np.nan_to_num(
        (targets - np.nanmean(targets, axis=0)) / np.where(deviations, deviations, 1)
    )
    sample = standardized[:: 1 + len(targets) // MAX_PROJECTION_ROWS]
    scores: Array = standardized @ np.linalg.svd(sample, full_matrices=False)[2][0]
    return scores


def _group_by_target(neighbours: Array, targets: Array) -> Array:
    """Bin the rows by target, then by its residual against the neighbours'.

    The residual predicts the sign of the row's gradient.
    """
    groups = _assign_quantile_bins(targets, TARGET_BIN_COUNT)
    residuals = np.zeros(len(targets))
    for column in neighbours.T:
        residuals += targets - targets[column]
    # In descending order, so that a new group number never equals a target bin that is still to be split.
    for target_bin in np.unique(groups)[::-1]:
        mask = groups == target_bin
        residual_bins = _assign_quantile_bins(residuals[mask], RESIDUAL_BIN_COUNT)
        groups[mask] = target_bin * RESIDUAL_BIN_COUNT + residual_bins
    return groups


def _assign_quantile_bins(values: Array, bin_count: int) -> Array:
    edges = np.sort(values)[np.arange(1, bin_count) * len(values) // bin_count]
    return np.searchsorted(edges, values, side="right")


def _assign_strata(group_sizes: Array) -> Array:
    """Return the stratum of each position in the concatenation of groups with these sizes."""
    sizes = group_sizes[group_sizes > 0]
    stratum_counts = np.clip(np.round(sizes * STRATUM_COUNT / sizes.sum()).astype(np.int64), 1, sizes)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    offsets = np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups]
    first_strata = np.cumsum(stratum_counts) - stratum_counts
    strata: Array = first_strata[groups] + offsets * stratum_counts[groups] // sizes[groups]
    return strata
