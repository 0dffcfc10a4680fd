"""Per-row gradient bounds of a linear model, for use as importance sampling scores."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import ChunkedArray
from typicality.core.labels import as_labels
from typicality.core.strings import is_text
from typicality.core.types import Array
from typicality.core.validation import check_finite, check_flag, check_number
from typicality.errors import InputError

LossName = Literal["logistic", "softmax", "hinge", "squared"]

# Bounds on each loss's first and second derivatives with respect to the model's output.
LIPSCHITZ_CONSTANTS = {"logistic": 1.0, "softmax": 2**0.5, "hinge": 1.0}
SMOOTHNESS_CONSTANTS = {"logistic": 0.25, "softmax": 0.5, "squared": 1.0}


def lipschitz_bounds(
    features: ArrayLike,
    loss: LossName = "logistic",
    *,
    intercept: bool = True,
    targets: ArrayLike | None = None,
    radius: float | None = None,
) -> Array:
    """Compute an upper bound on the norm of each row's gradient: the importance scores for SGD.

    Args:
        features: The linear model's inputs, of shape (rows, features).
        loss: "logistic", "softmax", "hinge" or "squared". The gradient of the squared loss,
            (w.x - y)^2 / 2, is unbounded in w, so that loss requires `targets` and `radius`.
        intercept: Whether the model has an intercept.
        targets: One regression target per row, for the squared loss.
        radius: An upper bound on the norm of w, for the squared loss.

    Returns:
        One bound per row.

    Raises:
        InputError: If `features` is not finite, `loss` is unknown, or the squared loss lacks numeric
            `targets` or `radius`.

    Example:
        ```python
        sampler = typicality.ImportanceSampler(index, 50, scores=typicality.lipschitz_bounds(X, "hinge"))
        ```
    """
    norms = np.sqrt(_compute_squared_norms(features, intercept))
    if loss != "squared":
        return _get_loss_constant(LIPSCHITZ_CONSTANTS, loss) * norms
    if targets is None or radius is None:
        raise InputError("loss='squared' requires targets and radius, as its gradient is otherwise unbounded")
    target_values = as_labels(targets, len(norms))
    if is_text(target_values):
        raise InputError("targets must be numbers, not text")
    bounds: Array = (check_number("radius", radius, 0) * norms + np.abs(target_values)) * norms
    return bounds


def smoothness_bounds(features: ArrayLike, loss: LossName = "logistic", *, intercept: bool = True) -> Array:
    """Compute the Lipschitz constant of each row's gradient: the importance scores for SVRG, SAGA and SDCA.

    Args:
        features: The linear model's inputs, of shape (rows, features).
        loss: "logistic", "softmax" or "squared". The hinge loss is not smooth.
        intercept: Whether the model has an intercept.

    Returns:
        One constant per row.

    Raises:
        InputError: If `features` is not finite, or `loss` is not one of the three.

    Example:
        ```python
        learning_rate = 1 / typicality.smoothness_bounds(X, "softmax").mean()
        ```
    """
    return _get_loss_constant(SMOOTHNESS_CONSTANTS, loss) * _compute_squared_norms(features, intercept)


def _get_loss_constant(constants: dict[str, float], loss: str) -> float:
    if not isinstance(loss, str) or loss not in constants:
        raise InputError(f"for this bound, loss must be one of {', '.join(constants)}, not {loss!r}")
    return constants[loss]


def _compute_squared_norms(features: ArrayLike, intercept: bool) -> Array:
    rows = ChunkedArray(features)
    squared_norms: Array = np.concatenate(
        [np.square(rows.read(chunk), dtype=np.float64).sum(axis=1) for chunk in rows.get_chunk_slices()]
    )
    if check_flag("intercept", intercept):
        squared_norms += 1  # the constant feature
    check_finite("the features are", np.isfinite(squared_norms))
    return squared_norms
