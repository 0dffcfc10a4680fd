"""Rank the rows by how likely their label is wrong, and suggest a better one.

Every task reduces to a surprise per row: the negative log-likelihood of its label under the reference model.
Each column of a multi-label or multi-target matrix is a task of its own, and a row has its highest surprise.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from typicality.core.labels import encode_classes, find_labelled_rows, get_class_values, get_task
from typicality.core.types import Array
from typicality.index.label_noise import MIN_PROBABILITY, compute_class_cohesion
from typicality.index.reference import (
    CLASS_ARRAYS,
    NeighbourGraph,
    compute_reference_arrays,
    split_rows,
)

# The weights of a user's model against the reference model. They stop short of 1, because predictions for
# a model's own training rows repeat the labels.
MODEL_WEIGHTS = np.linspace(0.2, 0.8, 7)
# Whatever the estimated noise, a label is listed if another class has at least this probability,
# and the label at most this multiple of its class's fraction of the rows.
MIN_CERTAIN_PROBABILITY = 0.9
MAX_CERTAIN_LIFT = 0.06
# A target is contradicted, or listed, if its residual exceeds this many local standard deviations.
CONTRADICTED_DEVIATIONS = 3
LISTED_DEVIATIONS = 5
MAD_TO_STD = 1.4826


class LabelErrors(NamedTuple):
    """The assessment of every row's label.

    Attributes:
        surprises: At least 0, and 0 for an unlabelled row.
        suggestions: The predicted labels, in the form of `arrays["labels"]`; classes for probabilities.
        is_contradicted: Whether the prediction differs from the label.
        error_count: The estimated number of rows with a wrong label.
    """

    surprises: Array
    suggestions: Array
    is_contradicted: Array
    error_count: float

    def rank_contradicted_rows(self) -> Array:
        rows = np.flatnonzero(self.is_contradicted)
        return rows[np.argsort(-self.surprises[rows], kind="stable")]


def find_label_errors(
    arrays: Mapping[str, Array], predictions: Array | None = None, losses: Array | None = None
) -> LabelErrors:
    """Assess `arrays["labels"]`.

    Args:
        predictions: A model's output, with one column per class code, label or target.
        losses: A model's loss on each row, or NaN.
    """
    labels = arrays["labels"]
    graph = NeighbourGraph(arrays["neighbours"], arrays["distances"])
    task = get_task(labels)
    if task == "classification":
        errors = _assess_classes(labels, graph, arrays, predictions)
    else:
        errors = _assess_columns(labels, graph, arrays, predictions)
    if losses is None:
        return errors
    rows = np.flatnonzero(~np.isnan(losses) & find_labelled_rows(labels))
    surprises = errors.surprises.copy()
    if losses[rows].any():
        surprises[rows] = (surprises[rows] + losses[rows] * (surprises[rows].sum() / losses[rows].sum())) / 2
    return errors._replace(surprises=surprises)


def _assess_columns(
    labels: Array, graph: NeighbourGraph, stored: Mapping[str, Array], predictions: Array | None
) -> LabelErrors:
    row_count = len(labels)
    suggestions = labels.reshape(row_count, -1).copy()
    surprises = np.zeros(row_count, np.float32)
    is_contradicted = np.zeros(row_count, bool)
    correct_fraction = 1.0
    for position, column in enumerate(suggestions.T):
        outputs = None if predictions is None else predictions[:, position]
        if labels.dtype.kind == "f":
            errors = _assess_targets(column, graph, stored, outputs)
        elif (column == 0).any() and (column == 1).any():
            probabilities = None if outputs is None else np.column_stack([1 - outputs, outputs])
            errors = _assess_classes(np.where(column < 0, np.nan, column), graph, {}, probabilities)
        else:
            continue
        column[:] = errors.suggestions
        np.maximum(surprises, errors.surprises, out=surprises)
        is_contradicted |= errors.is_contradicted
        correct_fraction *= 1 - errors.error_count / row_count
    error_count = row_count * (1 - correct_fraction)
    return LabelErrors(surprises, suggestions.reshape(labels.shape), is_contradicted, error_count)


def _assess_classes(
    labels: Array, graph: NeighbourGraph, stored: Mapping[str, Array], model_probabilities: Array | None
) -> LabelErrors:
    classes = encode_classes(labels)
    assert classes is not None
    values = get_class_values(labels)
    surprises = np.zeros(len(classes), np.float32)
    is_labelled = classes >= 0
    if classes.max() < 1:
        return LabelErrors(surprises, values, surprises > 0, 0)
    reference = stored if "rival_classes" in stored else compute_reference_arrays(labels, graph)
    if model_probabilities is not None:
        reference = _pool_with_model(labels, graph, reference, model_probabilities, is_labelled)
    probabilities, rivals, rival_probabilities, doubt = (reference[name] for name in CLASS_ARRAYS)

    cohesion = compute_class_cohesion(classes[is_labelled], probabilities[is_labelled])[classes] * is_labelled
    surprises[:] = -np.log(np.clip(probabilities, MIN_PROBABILITY, 1)) * cohesion
    is_contradicted = (rival_probabilities[:, 0] > probabilities) & (cohesion > 0)
    class_fractions = np.bincount(classes[is_labelled]) / is_labelled.sum()
    is_certain = (cohesion == 1) & (rival_probabilities[:, 0] >= MIN_CERTAIN_PROBABILITY)
    is_certain &= probabilities <= MAX_CERTAIN_LIFT * class_fractions[classes]
    class_values = np.unique(values[is_labelled])
    suggestions = np.where(is_contradicted | ~is_labelled, class_values[rivals[:, 0]], values)
    error_count = max(doubt.sum(dtype=np.float64), is_certain.sum())
    return LabelErrors(surprises, suggestions, is_contradicted, float(error_count))


def _pool_with_model(
    labels: Array, graph: NeighbourGraph, reference: Mapping[str, Array], outputs: Array, is_labelled: Array
) -> dict[str, Array]:
    """Calibrate a model's `outputs`, and average them with `reference` by the weight that predicts best."""

    def score_rows(rows: Array, classes: Array | None) -> Array:
        return outputs[rows] if classes is None else outputs[rows[:, None], classes] * (classes >= 0)

    model = compute_reference_arrays(labels, graph, [score_rows])
    old, new = reference["reference_probability"], model["reference_probability"]
    weight = max(MODEL_WEIGHTS, key=lambda w: np.log((old + w * (new - old))[is_labelled] + 1e-9).sum())
    candidates = np.hstack([reference["rival_classes"], model["rival_classes"]])
    parts = [(1 - weight) * reference["rival_probabilities"], weight * model["rival_probabilities"]]
    shares = np.hstack(parts, dtype=np.float32, casting="same_kind")
    totals = np.column_stack(
        [(shares * (candidates == rival[:, None])).sum(axis=1) for rival in candidates.T]
    )
    best = totals.argmax(axis=1)[:, None]
    return {
        "reference_probability": old + np.float32(weight) * (new - old),
        "rival_classes": np.take_along_axis(candidates, best, axis=1),
        "rival_probabilities": np.take_along_axis(totals, best, axis=1),
        # A model that has memorized the labels reports no noise, so the higher estimate is used.
        "doubt": max(reference["doubt"], model["doubt"], key=np.sum),
    }


def _assess_targets(
    targets: Array, graph: NeighbourGraph, stored: Mapping[str, Array], model_predictions: Array | None
) -> LabelErrors:
    is_labelled = ~np.isnan(targets)
    if not is_labelled.any():
        return LabelErrors(np.zeros(len(targets), np.float32), targets, is_labelled, 0)
    reference = (
        stored if "reference_prediction" in stored else compute_reference_arrays(targets[:, None], graph)
    )
    stored_predictions = reference["reference_prediction"]
    predictions = stored_predictions.astype(np.float64)
    if model_predictions is not None:
        offsets = model_predictions - predictions
        predictions += offsets * min(
            MODEL_WEIGHTS, key=lambda weight: np.nanmean(np.abs(targets - predictions - weight * offsets))
        )
    residuals = np.abs(targets - predictions)
    typical_residual = np.nanmedian(residuals)
    known_residuals = np.where(is_labelled, residuals, typical_residual)
    blocks = split_rows(graph.neighbours)
    local_residuals = np.concatenate([np.median(known_residuals[block], axis=1) for block in blocks])
    # The floor covers the rounding of the predictions, and targets that are mostly constant.
    floors = np.abs(np.spacing(stored_predictions)) + np.nanmean(residuals) / 4
    scales = np.maximum(MAD_TO_STD * (local_residuals + typical_residual) / 2, floors)
    deviations = np.where(is_labelled, residuals / scales, 0)
    surprises = (np.minimum(deviations, 1e9) ** 2 / 2).astype(np.float32)
    error_count = np.count_nonzero(deviations > LISTED_DEVIATIONS)
    return LabelErrors(surprises, predictions, deviations > CONTRADICTED_DEVIATIONS, float(error_count))
