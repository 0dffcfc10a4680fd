"""Derive the index of a subset or a permutation of the rows, without a rebuild."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_array
from typicality.core.hashing import digest_array, digest_json
from typicality.core.labels import as_ids, encode_classes, find_labelled_rows, select_labels
from typicality.core.strings import is_text, pack_terminated, unpack_terminated
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index.info import IndexInfo
from typicality.index.label_votes import compute_agreement
from typicality.index.neighbour_noise import estimate_label_error_probability
from typicality.index.partition import partition_rows
from typicality.index.queries import describe_classes
from typicality.index.reference import (
    REFERENCE_ARRAYS,
    NeighbourGraph,
    compute_reference_arrays,
    recode_reference_arrays,
)
from typicality.index.stratification import compute_sampling_arrays

# The arrays whose first axis is not the row index.
NON_ROW_ARRAYS = ("high", "low", "order", "feature_order", "ids_utf8")


def create_subset(
    parent_id: str,
    parent_arrays: Mapping[str, Array],
    parent_info: IndexInfo,
    rows: ArrayLike,
    *,
    keep_reference: bool,
) -> tuple[str, dict[str, Array], IndexInfo]:
    """Return the id, arrays and info of the index whose row i is row `rows[i]` of the parent.

    Arrays that derive from features are reused. Those that derive from labels are recomputed from the
    labels of `rows` alone, except that a permutation or `keep_reference` keeps the reference arrays.
    """
    parent_row_count = len(parent_arrays["density"])
    rows = _as_row_indices(rows, parent_row_count)
    new_indices = np.full(parent_row_count, -1, np.int32)
    new_indices[rows] = np.arange(len(rows))

    arrays = {name: array[rows] for name, array in parent_arrays.items() if name not in NON_ROW_ARRAYS}
    if "ids_utf8" in parent_arrays:
        arrays["ids_utf8"] = pack_terminated(unpack_terminated(parent_arrays["ids_utf8"])[rows])
    arrays |= _compact_neighbours(new_indices[arrays["neighbours"]], arrays.get("distances"))
    feature_order = new_indices[parent_arrays["feature_order"]]
    arrays["feature_order"] = feature_order[feature_order >= 0]

    info = parent_info | {"rows": len(rows), "subset_of": parent_id}
    if "labels" in arrays:
        arrays["labels"] = select_labels(parent_arrays["labels"], rows)
        _update_label_info(arrays, info)
    labels = arrays.get("labels")
    reference_arrays = None
    if labels is not None and not parent_arrays.keys() & (set(REFERENCE_ARRAYS) - {"doubt"}):
        reference_arrays = _compute_doubt_from_neighbours(arrays["neighbours"], labels)
    elif labels is not None:
        if keep_reference or len(rows) == parent_row_count:
            parent_classes = encode_classes(parent_arrays["labels"])
            reference_arrays = recode_reference_arrays(
                arrays, None if parent_classes is None else parent_classes[rows], encode_classes(labels)
            )
        graph = NeighbourGraph(arrays["neighbours"], arrays.get("distances"))
        reference_arrays = reference_arrays or compute_reference_arrays(labels, graph)
    sampling_arrays, stratification_info = compute_sampling_arrays(
        arrays["feature_order"], arrays["neighbours"], labels, reference_arrays
    )
    arrays = {name: array for name, array in arrays.items() if name not in REFERENCE_ARRAYS} | sampling_arrays
    info["stages"] = info.get("stages", {}) | {"guide": stratification_info}

    if len(rows) == parent_row_count:  # a permutation keeps H, regardless of how density ties were broken
        high = np.sort(new_indices[parent_arrays["high"]])
        low = np.sort(new_indices[parent_arrays["low"]])
    else:
        params = info.get("params", {})
        gamma = params.get("gamma", len(parent_arrays["high"]) / parent_row_count)
        high, low = partition_rows(
            arrays["density"], gamma, arrays.get("labels"), per_class=params.get("per_class", False)
        )
    arrays |= {"high": high.astype(np.int64), "low": low.astype(np.int64)}
    info["high"] = len(high)
    info["classes"] = describe_classes(arrays.get("labels"), info.get("label_names"), high)
    identity = [parent_id, digest_array(rows), *(["keep_reference"] if keep_reference else [])]
    return digest_json(identity), arrays, info


def _compute_doubt_from_neighbours(neighbours: Array, labels: Array) -> dict[str, Array]:
    classes = encode_classes(labels)
    if classes is None or classes.min() < 0:
        return {}
    agreement = compute_agreement(neighbours, labels)
    return {"doubt": estimate_label_error_probability(neighbours, classes, agreement)}


def _update_label_info(arrays: dict[str, Array], info: IndexInfo) -> None:
    """Count the unlabelled rows, and drop the names of absent classes unless the dataset declares them."""
    labels = arrays["labels"]
    is_labelled = find_labelled_rows(labels)
    if "unlabelled" in info:
        info["unlabelled"] = int((~is_labelled).sum())
    has_class_codes = info.get("input", {}).get("read", {}).get("has_class_codes")
    if "label_names" in info and labels.ndim == 1 and not has_class_codes:
        present_codes, labels[is_labelled] = np.unique(labels[is_labelled], return_inverse=True)
        info["label_names"] = [info["label_names"][code] for code in present_codes]


def _compact_neighbours(neighbours: Array, distances: Array | None) -> dict[str, Array]:
    """Move each removed neighbour, given as -1, to the end of its row.

    Its entry becomes the row's own index, at infinite distance.
    """
    is_removed = neighbours < 0
    column_order = np.argsort(is_removed, axis=1, kind="stable")
    own_indices = np.arange(len(neighbours), dtype=np.int32)[:, None]
    arrays = {"neighbours": np.where(is_removed, own_indices, neighbours)}
    if distances is not None:
        arrays["distances"] = np.where(is_removed, np.inf, distances)
    return {name: np.take_along_axis(array, column_order, axis=1) for name, array in arrays.items()}


def find_rows_by_id(ids: Array | None, keys: ArrayLike) -> Array:
    """Return the index in `ids` of each of `keys`."""
    if ids is None:
        raise InputError("align requires an index with row ids: build it with ids=")
    keys = as_ids(keys)
    if is_text(ids) or is_text(keys):
        ids, keys = (values if is_text(values) else values.astype(str) for values in (ids, keys))
        # numpy would pad every id to the width of the keys.
        if object in (ids.dtype, keys.dtype) or keys.itemsize > ids.itemsize:
            ids, keys = ids.astype(object), keys.astype(object)
    _check_unique(ids, "the index's id")
    _check_unique(keys, "the key")
    order = np.argsort(ids)
    rows: Array = order[np.minimum(np.searchsorted(ids, keys, sorter=order), len(ids) - 1)]
    unknown_keys = keys[ids[rows] != keys]
    if len(unknown_keys):
        raise InputError(
            f"{len(unknown_keys)} of the keys, such as {unknown_keys.item(0)!r}, are not in the index, "
            f"whose ids look like {ids.item(0)!r}"
        )
    return rows


def _as_row_indices(rows: ArrayLike, row_count: int) -> Array:
    array = as_array(rows, "rows")
    if array.dtype == bool and array.shape == (row_count,):
        array = np.flatnonzero(array)
    if array.ndim == 1 and len(array) < 2:
        raise InputError(f"an index needs at least 2 rows, not {len(array)}")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError(f"rows must be a list of row indices, or a mask of all {row_count} rows")
    out_of_range = array[(array < 0) | (array >= row_count)]
    if len(out_of_range):
        raise InputError(f"rows must be from 0 to {row_count - 1}, not {out_of_range[0]}")
    _check_unique(array, "row")
    return array.astype(np.int64)


def _check_unique(values: Array, description: str) -> None:
    sorted_values = np.sort(values)
    duplicates = sorted_values[1:][sorted_values[1:] == sorted_values[:-1]]
    if len(duplicates):
        raise InputError(f"{description} {duplicates.item(0)!r} appears more than once")
