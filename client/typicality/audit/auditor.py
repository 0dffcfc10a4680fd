"""Run an audit. Only the test rows and the text previews need the store that holds the index."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, Unpack

import numpy as np

from typicality.audit.leakage import find_leakage
from typicality.audit.model_outputs import as_losses, as_predictions
from typicality.audit.radii import DuplicateRadii, compute_mean_distances
from typicality.audit.report import AuditReport
from typicality.core.labels import encode_classes, find_labelled_rows
from typicality.core.progress import ProgressOption
from typicality.core.types import Array
from typicality.errors import CorruptError, InputError, NotFoundError, ServiceNotInstalledError
from typicality.index import Index
from typicality.index.duplicates import is_text_only, label_duplicates, split_groups
from typicality.index.label_errors import find_label_errors
from typicality.index.label_votes import get_target_columns
from typicality.index.placement import Placement
from typicality.request.backend import Backend
from typicality.request.options import PlaceOptions

# An outlier's log score exceeds the median by this many times the distance to the upper quartile, which is
# 4 standard deviations of a normal distribution.
OUTLIER_QUARTILE_RANGES = 6
MIN_OUTLIER_SCORE = 1.5


class AuditBackend(Backend, Protocol):
    """A backend that can audit its indexes: `Client` or `LocalBackend`."""

    def audit_index(
        self,
        index: Index,
        test_data: Any = None,
        probabilities: Any = None,
        *,
        losses: Any = None,
        progress: ProgressOption = None,
        **options: Unpack[PlaceOptions],
    ) -> AuditReport: ...

    def _load_text_previews(self, index_id: str) -> Array:
        """Return the start of each row's text as a `pack_text` array, or raise `NotFoundError`."""


def run_audit(
    open_backend: Callable[[], AuditBackend],
    index: Index,
    test_data: Any,
    probabilities: Any,
    losses: Any,
    progress: ProgressOption,
    options: PlaceOptions,
) -> AuditReport:
    """Implement `typicality.audit_index` and `Client.audit_index`."""
    if not isinstance(index, Index):
        raise InputError(f"index must be an Index, not {type(index).__name__}")
    if options and test_data is None:
        raise InputError(f"unexpected parameter {', '.join(options)}: read options apply only to test_data")
    placement = None
    if test_data is not None:
        placement = open_backend().place(index, test_data, progress=progress, **options)
    text_previews = None
    has_text = any(field["kind"] == "text" for field in index.info["input"].get("fields", ()))
    if has_text and "subset_of" not in index.info:
        # The previews are optional: an index that was loaded from a file may be in no store.
        with suppress(CorruptError, NotFoundError, ServiceNotInstalledError):
            text_previews = open_backend()._load_text_previews(index.id)
    return create_report(index, placement, probabilities, losses, text_previews)


def create_report(
    index: Index, placement: Placement | None, probabilities: Any, losses: Any, text_previews: Array | None
) -> AuditReport:
    """Audit `index`. `placement` is that of the test rows."""
    arrays = index.arrays
    row_count = len(index)
    predictions = None if probabilities is None else as_predictions(probabilities, index)
    losses = None if losses is None else as_losses(losses, index)
    scores, label_errors, suggestions = np.zeros(row_count), np.zeros(0, np.int64), None
    if "labels" in arrays:
        errors = find_label_errors(arrays, predictions, losses)
        scores = 1 - 1 / (1 + errors.surprises.astype(np.float64))
        label_errors = errors.rank_contradicted_rows()[: round(errors.error_count)]
        suggestions = errors.suggestions

    radii = DuplicateRadii(index)
    if is_text_only(arrays, index.info):
        roots = label_duplicates(arrays, None)
    else:
        roots = label_duplicates(arrays, radii.compute_radii(np.arange(row_count), arrays["distances"][:, 0]))
    groups = split_groups(roots)
    is_labelled = find_labelled_rows(arrays["labels"]) if "labels" in arrays else np.zeros(row_count, bool)
    penalties = np.where(is_labelled, scores, 3)
    penalties[label_errors] += 1
    representatives = _choose_representatives(roots, penalties)
    has_conflict = np.zeros(row_count, bool)
    if is_labelled.any():
        has_conflict[roots[_compare_labels(arrays["labels"], representatives) & is_labelled]] = True

    is_kept = representatives == np.arange(row_count)
    is_kept[label_errors] = False
    leakage = None if placement is None else find_leakage(index, radii, placement)
    if leakage is not None:
        is_kept[representatives[leakage.train_rows]] = False
    outlier_scores = compute_mean_distances(arrays)
    return AuditReport(
        index=index,
        label_error_scores=scores,
        label_errors=label_errors,
        duplicate_groups=groups,
        conflicting_groups=[group for group in groups if has_conflict[group[0]]],
        outlier_scores=outlier_scores,
        outliers=_select_outliers(outlier_scores, representatives),
        leakage=leakage,
        rows_to_keep=np.flatnonzero(is_kept),
        _suggestions=suggestions,
        _text_previews=text_previews,
    )


def _choose_representatives(roots: Array, penalties: Array) -> Array:
    """Return for each row the row of its group that has the lowest penalty. Ties go to the first row."""
    representatives = np.arange(len(roots))
    members = np.flatnonzero(np.bincount(roots)[roots] > 1)
    members = members[np.argsort(penalties[members], kind="stable")]
    _, first_positions, inverse = np.unique(roots[members], return_index=True, return_inverse=True)
    representatives[members] = members[first_positions][inverse]
    return representatives


def _compare_labels(labels: Array, other_rows: Array) -> Array:
    """Return whether each label differs from that of `other_rows`: a target by half a standard deviation."""
    classes = encode_classes(labels)
    if classes is not None:
        return np.asarray(classes != classes[other_rows])
    if labels.dtype.kind != "f":
        return np.asarray((labels != labels[other_rows]).any(axis=1))
    targets = get_target_columns(labels)
    return np.asarray((np.abs(targets - targets[other_rows]) > np.nanstd(targets, axis=0) / 2).any(axis=1))


def _select_outliers(scores: Array, representatives: Array) -> Array:
    # Duplicates have low scores, which would shift the quartiles.
    is_single = np.bincount(representatives)[representatives] == 1
    threshold = MIN_OUTLIER_SCORE
    if is_single.any():
        median, upper_quartile = np.log(np.quantile(scores[is_single], [0.5, 0.75]) + 1e-9)
        threshold = max(threshold, np.exp(median + OUTLIER_QUARTILE_RANGES * (upper_quartile - median)))
    rows = np.flatnonzero(scores > threshold)
    return rows[np.argsort(-scores[rows], kind="stable")]
