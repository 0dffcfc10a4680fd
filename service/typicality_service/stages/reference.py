"""Each row's out-of-fold class probabilities or predicted target, from a kernel ridge model and the votes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from typicality.core.arrays import CHUNK_VALUES, ChunkedArray
from typicality.core.labels import encode_classes
from typicality.core.types import Array
from typicality.index.reference import (
    NeighbourGraph,
    compute_reference_arrays,
    sample_rows,
    split_rows,
    standardize_targets,
)
from typicality_service.kernels.base import Kernels, Scaling, Tensor
from typicality_service.stages import ridge
from typicality_service.stages.reduce import compute_outlier_norm

VERSION = 1
MAX_FITTED_ROWS = 32_768
GRAM_BUDGET = 12 * 10**9  # the fitted rows times the squared width of the design matrix
MAX_FITTED_CLASSES = 4096  # the largest ones; the others are predicted by the neighbours' votes alone


class FeatureSource(NamedTuple):
    """The model's input: `rows` under `scaling`, or the points alone if `rows` is None."""

    points: Tensor
    row_to_point: Array
    rows: ChunkedArray | None
    scaling: Scaling


def compute_reference(
    kernels: Kernels,
    source: FeatureSource,
    labels: Array,
    graph: NeighbourGraph,
    progress: Callable[[float], None],
) -> dict[str, Array]:
    """Return the index arrays that `compute_reference_arrays` describes."""
    classes = encode_classes(labels)
    has_targets = classes is None or classes.max() > 0
    score_functions = (
        [_OutOfFoldScorer(kernels, source, labels.ravel(), classes).score_rows] if has_targets else []
    )
    completed_rows = 0

    def map_blocks(function: Callable[[Array], Any], blocks: Iterable[Array]) -> Iterator[Any]:
        nonlocal completed_rows
        blocks = list(blocks)
        for block, result in zip(blocks, kernels.map(function, blocks), strict=True):
            completed_rows += len(block)
            progress(min(completed_rows / len(labels), 1))
            yield result

    return compute_reference_arrays(labels, graph, score_functions, map_blocks)


class _OutOfFoldScorer:
    """A model that is fitted on at most one row per point, so that duplicates do not vouch for each other."""

    def __init__(self, kernels: Kernels, source: FeatureSource, labels: Array, classes: Array | None) -> None:
        self.kernels = kernels
        self.source = source
        width = source.points.shape[1] if source.rows is None else source.rows.feature_count
        self.block_rows = int(np.clip(CHUNK_VALUES // width, 1, ridge.BLOCK_ROWS))
        point_sample = source.points[:: max(1, len(source.points) // 4096)]
        self.max_norm = compute_outlier_norm(kernels.to_host(point_sample))

        design_width = min(width, ridge.MAX_LINEAR_WIDTH) + ridge.CENTER_COUNT
        fitted_rows = self._select_fitted_rows(
            np.isfinite(labels) if classes is None else classes >= 0,
            min(MAX_FITTED_ROWS, GRAM_BUDGET // design_width**2),
        )
        if classes is None:
            self.targets = scipy.sparse.csr_array(standardize_targets(labels)[0][fitted_rows, None])
        else:
            self._encode_targets(classes[fitted_rows], int(classes.max()) + 1)
        blocks = list(kernels.map(self._read_features, split_rows(fitted_rows, self.block_rows)))
        linear, points = (kernels.xp.concatenate(parts) for parts in zip(*blocks, strict=True))
        del blocks
        self.model = ridge.fit_ridge(kernels, linear, points, self.targets)
        self.point_to_fitted = np.full(len(source.points), -1, np.int32)
        self.point_to_fitted[source.row_to_point[fitted_rows]] = np.arange(len(fitted_rows))

    def score_rows(self, rows: Array, classes: Array | None) -> Array:
        """A `ScoreFunction`."""
        blocks = split_rows(np.arange(len(rows)), self.block_rows)
        return np.concatenate(
            [self._score_block(rows[block], None if classes is None else classes[block]) for block in blocks]
        )

    def _score_block(self, rows: Array, classes: Array | None) -> Array:
        features = self._read_features(rows)
        fitted = self.point_to_fitted[self.source.row_to_point[rows]]
        leverages = np.where(fitted >= 0, self.model.leverages[fitted], 0)[:, None]
        if classes is None:
            scores = self.model.predict_rows(self.kernels, *features)
            targets = self.targets[fitted].toarray()
        else:
            outputs = self.class_to_output[classes]
            pairs = np.nonzero(outputs >= 0)
            scores, targets = np.zeros((2, *outputs.shape), np.float32)
            scores[pairs] = self.model.predict_pairs(self.kernels, *features, pairs[0], outputs[pairs])
            targets[pairs] = self.fitted_outputs[fitted[pairs[0]]] == outputs[pairs]
        left_out_scores: Array = (scores - leverages * targets) / (1 - leverages)
        return left_out_scores

    def _select_fitted_rows(self, is_labelled: Array, max_count: int) -> Array:
        rows = sample_rows(is_labelled, 4 * max_count)
        is_first_of_point = np.zeros(len(is_labelled), bool)
        is_first_of_point[rows[np.unique(self.source.row_to_point[rows], return_index=True)[1]]] = True
        return sample_rows(is_first_of_point, max_count)

    def _encode_targets(self, fitted_classes: Array, class_count: int) -> None:
        """Set `targets` to one indicator column per fitted class."""
        class_sizes = np.bincount(fitted_classes, minlength=class_count)
        output_classes = np.sort(np.argsort(-class_sizes, kind="stable")[:MAX_FITTED_CLASSES])
        self.class_to_output = np.full(class_count + 1, -1)  # the last entry is that of the code -1
        self.class_to_output[output_classes] = np.arange(len(output_classes))
        self.fitted_outputs = self.class_to_output[fitted_classes]
        rows = np.flatnonzero(self.fitted_outputs >= 0)
        self.targets = scipy.sparse.csr_array(
            (np.ones(len(rows), np.float32), (rows, self.fitted_outputs[rows])),
            shape=(len(fitted_classes), len(output_classes)),
        )

    def _read_features(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Return the linear features and the points of the ascending `rows`, with outliers' norms clipped."""
        kernels, source = self.kernels, self.source
        points = source.points[kernels.to_device(source.row_to_point[rows])]
        norms = kernels.xp.sqrt((points * points).sum(1))[:, None]
        points = points / kernels.xp.clip(norms / self.max_norm, 1, None)
        if source.rows is None:
            return points, points
        is_contiguous = rows[-1] - rows[0] + 1 == len(rows)
        raw_rows = source.rows.read(slice(rows[0], rows[-1] + 1) if is_contiguous else rows)
        scaled = kernels.scale_rows(kernels.to_device(raw_rows), source.scaling, self.max_norm)
        return ridge.fold_columns(kernels, scaled), points
