"""Reduce sparse rows by a truncated SVD, without making them dense."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from typicality.core.hashing import digest_arrays
from typicality.core.types import Array
from typicality.errors import InputError
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.stage_cache import StageResult
from typicality_service.stages.reduce import COMPONENT_COUNT


def encode_sparse(
    matrix: sparse.csr_array, spec: ColumnSpec, context: EncoderContext
) -> tuple[ColumnSpec, Array]:
    """Return the fitted spec and the projected rows. The projection is fitted unless `spec.model` is set."""
    if spec.width != matrix.shape[1]:
        raise InputError(
            f"the new rows are sparse with {matrix.shape[1]} columns, unlike the rows of the index"
        )
    params = context.params
    normalize = params.metric == "cosine"

    def compute_stage(_: Callable[[float], None]) -> StageResult:
        model = context.load_fitted_model(spec)
        if model is None:
            used_columns, weights = _compute_column_weights(matrix, standardize=params.scale == "standard")
            model = fit_sparse_projection(matrix, used_columns, weights, normalize=normalize)
        return model | {"vectors": project_sparse(matrix, model, normalize=normalize)}, {}

    arrays = {
        "data": matrix.data,
        "indices": matrix.indices.astype(np.int64),
        "starts": matrix.indptr.astype(np.int64),
    }
    stage = context.create_stage(spec, [digest_arrays(arrays), params.scale, params.metric], compute_stage)
    return replace(spec, model=spec.model or stage.key), stage["vectors"]


def fit_sparse_projection(
    matrix: sparse.csr_array, used_columns: Array, weights: Array, *, normalize: bool
) -> dict[str, Array]:
    """Fit the leading right singular vectors of `used_columns`, after weighting and row normalization."""
    from sklearn.utils.extmath import randomized_svd

    axes = np.zeros((len(used_columns), 1), np.float32)
    model = {"used": used_columns.astype(np.int64), "weights": weights, "axes": axes}
    if len(used_columns):
        rank = min(COMPONENT_COUNT, matrix.shape[0], len(used_columns))
        weighted = _weight_columns(matrix, model, normalize=normalize)
        _, _, axes = randomized_svd(weighted, rank, n_iter=3, random_state=0)
        model["axes"] = np.ascontiguousarray(axes.T)
    return model


def project_sparse(matrix: sparse.csr_array, model: Mapping[str, Array], *, normalize: bool) -> Array:
    return np.asarray(_weight_columns(matrix, model, normalize=normalize) @ model["axes"])


def _compute_column_weights(matrix: sparse.csr_array, *, standardize: bool) -> tuple[Array, Array]:
    """Return the columns that have stored values, and their weights. A constant one standardizes to 0."""
    used_columns, positions = np.unique(matrix.indices, return_inverse=True)
    if not standardize:
        return used_columns, np.ones(len(used_columns))
    mean = np.bincount(positions, matrix.data) / matrix.shape[0]
    mean_square = np.bincount(positions, matrix.data**2) / matrix.shape[0]
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return used_columns, 1 / np.where(std > 0, std, np.inf)


def _weight_columns(
    matrix: sparse.csr_array, model: Mapping[str, Array], *, normalize: bool
) -> sparse.csr_array:
    weighted = sparse.csr_array(matrix[:, model["used"]])
    weighted.data = weighted.data * model["weights"][weighted.indices]
    if normalize:
        norms = np.sqrt(weighted.power(2).sum(axis=1))
        weighted.data /= np.repeat(np.maximum(norms, 1e-300), np.diff(weighted.indptr))
    return weighted.astype(np.float32)
