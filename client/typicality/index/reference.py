"""The reference model's predictions: what each row's label should be, judged without that label.

The votes of a row's neighbours are blended with the out-of-fold scores of a model, if there is one, and
calibrated. A build has such a model, because it has the features. A subset has only the neighbours.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from typicality.core.labels import encode_classes, find_labelled_rows, get_task
from typicality.core.types import Array
from typicality.index.calibration import Evidence, fit_calibration
from typicality.index.label_noise import compute_doubt, estimate_noise

CLASS_ARRAYS = ("reference_probability", "rival_classes", "rival_probabilities", "doubt")
REFERENCE_ARRAYS = (*CLASS_ARRAYS, "reference_prediction")

RIVAL_COUNT = 3
# With more classes, a row's candidates are its label, its neighbours' labels and the largest classes.
MAX_DENSE_CLASSES = 128
BLOCK_ROWS = 4096
CALIBRATION_VALUES = 2**18  # rows times candidates
MIN_CALIBRATION_ROWS = 4096
MAX_DUPLICATE_DISTANCE = 0.1  # a nearer neighbour is a copy of the row, and does not vote
RANK_DECAY = 0.7  # the neighbour of rank i votes with weight i ** -RANK_DECAY
# Added before taking logarithms.
VOTE_SMOOTHING = 0.03
SCORE_SMOOTHING = 0.02
MAX_TARGET = 1e38  # within float32

# Takes ascending row indices, and class codes of shape (row_count, m), with -1 to skip, or None for all
# outputs. Returns out-of-fold estimates of the classes' 0/1 indicators, or of a target up to an affine map.
type ScoreFunction = Callable[[Array, Array | None], Array]
type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class NeighbourGraph(NamedTuple):
    """The index arrays "neighbours" and "distances". A row's own index marks an absent neighbour."""

    neighbours: Array
    distances: Array | None = None

    def compute_vote_weights(self, rows: Array, is_labelled: Array) -> Array:
        """Return the weights of the neighbours of `rows`, whose sum per row is 1, or 0 without any vote."""
        neighbours = self.neighbours[rows]
        has_vote = (neighbours != rows[:, None]) & is_labelled[neighbours]
        if self.distances is not None:
            has_vote &= self.distances[rows].astype(np.float32) > MAX_DUPLICATE_DISTANCE
        weights: Array = has_vote * np.arange(1, neighbours.shape[1] + 1, dtype=np.float32) ** -RANK_DECAY
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
        return weights


def has_reference(labels: Array) -> bool:
    """Whether a reference model can predict `labels`: classes or a single target, not all missing."""
    task = get_task(labels)
    is_supported = task == "classification" or (task == "regression" and labels[0].size == 1)
    return is_supported and bool(find_labelled_rows(labels).any())


def compute_reference_arrays(
    labels: Array,
    graph: NeighbourGraph,
    score_functions: Iterable[ScoreFunction] = (),
    map_blocks: MapFunction = map,
) -> dict[str, Array]:
    """Return `CLASS_ARRAYS` for classes, "reference_prediction" for one target, and otherwise no arrays."""
    if not has_reference(labels):
        return {}
    classes = encode_classes(labels)
    if classes is None:
        return {
            "reference_prediction": _predict_targets(labels.ravel(), graph, list(score_functions), map_blocks)
        }
    return _ClassPredictor(classes, graph, list(score_functions)).compute_arrays(map_blocks)


def recode_reference_arrays(
    arrays: Mapping[str, Array], parent_classes: Array | None, classes: Array | None
) -> dict[str, Array] | None:
    """Return the reference arrays among `arrays`, with the class codes `classes` for `parent_classes`.

    All arguments have one entry per row of a subset. The result is None if the kind of labels differs.
    """
    kept = {name: arrays[name] for name in REFERENCE_ARRAYS if name in arrays}
    if parent_classes is None or classes is None:
        return kept if parent_classes is classes else None
    if "rival_classes" in kept:
        rivals = kept["rival_classes"]
        new_codes = np.full(max(rivals.max(initial=0), parent_classes.max()) + 2, -1, np.int32)
        new_codes[parent_classes] = classes
        # A rival whose class has no row in the subset is replaced by another class, at probability 0.
        class_count = int(classes.max()) + 1
        substitutes = np.tile(np.arange(min(class_count, RIVAL_COUNT + 1), dtype=np.int32), (len(rivals), 1))
        candidates = np.hstack([new_codes[rivals], substitutes])
        probabilities = np.hstack([kept["rival_probabilities"], np.zeros(substitutes.shape, np.float32)])
        is_rival = (candidates >= 0) & (candidates != classes[:, None]) & _mark_first_occurrences(candidates)
        kept["rival_classes"], kept["rival_probabilities"] = _select_rivals(
            candidates, np.where(is_rival, probabilities, -1), class_count
        )
    return kept


class _ClassPredictor:
    """Predicts the class codes `classes`, in which -1 marks an unlabelled row."""

    def __init__(self, classes: Array, graph: NeighbourGraph, score_functions: list[ScoreFunction]) -> None:
        self.classes = classes
        self.graph = graph
        self.score_functions = score_functions
        self.is_labelled = classes >= 0
        class_sizes = np.bincount(classes[self.is_labelled])
        self.class_count = len(class_sizes)
        self.is_dense = self.class_count <= MAX_DENSE_CLASSES
        self.log_sizes = np.log(np.maximum(class_sizes, 1) * self.class_count / max(class_sizes.sum(), 1))
        self.largest_classes = np.argsort(-class_sizes, kind="stable")[: RIVAL_COUNT + 1]

    def compute_arrays(self, map_blocks: MapFunction) -> dict[str, Array]:
        row_count = len(self.classes)
        rival_shape = row_count, int(np.clip(self.class_count - 1, 0, RIVAL_COUNT))
        label_probabilities = np.ones(row_count, np.float32)
        rivals = np.empty(rival_shape, np.int32)
        rival_probabilities = np.empty(rival_shape, np.float32)
        doubt = np.zeros(row_count, np.float32)
        if self.class_count > 1:
            candidate_count = self.class_count if self.is_dense else self.graph.neighbours.shape[1] + 1
            sample_size = max(MIN_CALIBRATION_ROWS, CALIBRATION_VALUES // max(candidate_count, 8))
            sample = sample_rows(self.is_labelled, sample_size)
            parts = [part for _, part in map_blocks(self._collect_evidence, split_rows(sample))]
            evidence = Evidence(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
            calibration, likelihood_ratio = fit_calibration(evidence, self.class_count)

            def predict_block(rows: Array) -> None:
                candidates, evidence = self._collect_evidence(rows)
                probabilities = np.where(evidence.multiplicities > 0, calibration.predict(evidence), -1).T
                labelled = np.flatnonzero(self.is_labelled[rows])
                label_positions = labelled, evidence.label_slots[labelled]
                label_probabilities[rows[labelled]] = probabilities[label_positions]
                probabilities[label_positions] = -1
                rivals[rows], rival_probabilities[rows] = _select_rivals(
                    candidates, probabilities[:, : candidates.shape[1]], self.class_count
                )

            list(map_blocks(predict_block, split_rows(np.arange(row_count))))
            rows = np.flatnonzero(self.is_labelled)
            noise = estimate_noise(
                self.classes[rows],
                label_probabilities[rows],
                rivals[rows, 0],
                rival_probabilities[rows, 0],
                calibration.noise_rate,
                likelihood_ratio,
            )
            doubt[rows] = compute_doubt(self.classes[rows], label_probabilities[rows], noise)
        return dict(zip(CLASS_ARRAYS, (label_probabilities, rivals, rival_probabilities, doubt), strict=True))

    def _collect_evidence(self, rows: Array) -> tuple[Array, Evidence]:
        """Return the candidate classes of `rows`, of shape (row_count, m), and the evidence for them."""
        labels = np.maximum(self.classes[rows], 0)
        vote_classes = np.maximum(self.classes[self.graph.neighbours[rows]], 0)
        vote_weights = self.graph.compute_vote_weights(rows, self.is_labelled)
        if self.is_dense:
            candidates = np.broadcast_to(np.arange(self.class_count), (len(rows), self.class_count))
            label_slots, vote_slots = labels, vote_classes
            multiplicities = np.ones(candidates.shape, np.float32)
        else:
            candidates = np.column_stack(
                [labels, vote_classes, np.tile(self.largest_classes, (len(rows), 1))]
            )
            label_slots = np.zeros_like(labels)
            vote_slots = (vote_classes[:, :, None] == candidates[:, None, :]).argmax(axis=2)
            is_first = _mark_first_occurrences(candidates)
            # A last candidate, with no votes and a score of 0, stands for all the other classes.
            multiplicities = np.column_stack([is_first, self.class_count - is_first.sum(axis=1)])
        slot_count = multiplicities.shape[1]
        positions = vote_slots * len(rows) + np.arange(len(rows))[:, None]
        votes = np.bincount(positions.ravel(), vote_weights.ravel(), slot_count * len(rows))

        features = np.zeros((3 + 2 * len(self.score_functions), slot_count, len(rows)), np.float32)
        candidate_count = candidates.shape[1]
        features[0, :candidate_count] = self.log_sizes[candidates.T]
        features[1] = votes.reshape(slot_count, -1)
        features[2] = np.log(features[1] + VOTE_SMOOTHING)
        for score_rows, scores, log_scores in zip(
            self.score_functions, features[3::2], features[4::2], strict=True
        ):
            requested = None if self.is_dense else np.where(multiplicities[:, :-1], candidates, -1)
            scores[:candidate_count] = np.clip(score_rows(rows, requested).T, -1, 2)
            log_scores[:] = np.log(np.maximum(scores, 0) + SCORE_SMOOTHING)
        return candidates, Evidence(features, np.ascontiguousarray(multiplicities.T, np.float32), label_slots)


def _predict_targets(
    targets: Array, graph: NeighbourGraph, score_functions: list[ScoreFunction], map_blocks: MapFunction
) -> Array:
    """Blend the neighbours' mean and the scores by least squares. A NaN target marks an unlabelled row."""
    is_labelled = np.isfinite(targets)
    values, center, scale = standardize_targets(targets)

    def collect_features(rows: Array) -> Array:
        means = (graph.compute_vote_weights(rows, is_labelled) * values[graph.neighbours[rows]]).sum(axis=1)
        scores = [score_rows(rows, None) for score_rows in score_functions]
        return np.column_stack([np.ones(len(rows)), means, *scores])

    sample = sample_rows(is_labelled, 4 * BLOCK_ROWS)
    sample_features = np.vstack(list(map_blocks(collect_features, split_rows(sample))))
    weights = np.linalg.lstsq(sample_features, values[sample])[0]
    blocks = split_rows(np.arange(len(targets)))
    predictions = np.concatenate(list(map_blocks(lambda rows: collect_features(rows) @ weights, blocks)))
    return np.asarray(np.clip(predictions, values.min(), values.max()) * scale + center, np.float32)


def standardize_targets(targets: Array) -> tuple[Array, float, float]:
    """Return `(targets - center) / scale` with the extremes clipped and 0 for NaN, `center` and `scale`."""
    is_labelled = np.isfinite(targets)
    values = np.clip(targets[is_labelled], -MAX_TARGET, MAX_TARGET).astype(np.float64)
    values = np.clip(values, *np.quantile(values, [0.005, 0.995], method="nearest"))
    center, scale = float(values.mean()), float(values.std()) or 1.0
    standardized = np.zeros(len(targets), np.float32)
    standardized[is_labelled] = (values - center) / scale
    return standardized, center, scale


def sample_rows(mask: Array, max_count: int) -> Array:
    """Return at most `max_count` of the rows in `mask`, ascending, and the same ones on every call."""
    rows = np.flatnonzero(mask)
    return np.sort(np.random.default_rng(0).choice(rows, min(len(rows), max_count), replace=False))


def split_rows(rows: Array, block_rows: int = BLOCK_ROWS) -> list[Array]:
    return [rows[start : start + block_rows] for start in range(0, len(rows), block_rows)]


def _mark_first_occurrences(candidates: Array) -> Array:
    first_slots = (candidates[:, :, None] == candidates[:, None, :]).argmax(axis=2)
    is_first: Array = first_slots == np.arange(candidates.shape[1])
    return is_first


def _select_rivals(candidates: Array, probabilities: Array, class_count: int) -> tuple[Array, Array]:
    """Return the most probable candidates of each row, and their probabilities."""
    slots = np.argsort(-probabilities, axis=1, kind="stable")[:, : np.clip(class_count - 1, 0, RIVAL_COUNT)]
    return np.take_along_axis(candidates, slots, axis=1), np.take_along_axis(probabilities, slots, axis=1)
