"""SDCA estimators with scikit-learn's interface."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer, check_number
from typicality.errors import InputError
from typicality.index.label_alignment import ALIGNMENT_HINT, check_targets
from typicality.samplers.base import Sampler
from typicality.sdca.losses import LOSS_CODES, SQUARED
from typicality.sdca.solver import DualProblem, solve_dual

type MatrixLike = ArrayLike | sparse.sparray | sparse.spmatrix

VALIDATION_OPTIONS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "order": "C"}


class _BaseSDCA(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        tol: float = 1e-6,
        max_iter: int = 1000,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_problems(
        self,
        X: Array | sparse.csr_array,
        loss: int,
        target_arrays: list[Array],
        sample_weight: ArrayLike | None,
        sampler: Sampler | None,
    ) -> None:
        """Solve one problem per array of `target_arrays`, and set the fitted attributes."""
        C = check_number("C", self.C, 0, inclusive=False)
        costs = C * _validate_sample_weight(sample_weight, X.shape[0])
        intercept_scale = check_number("intercept_scaling", self.intercept_scaling, 0, inclusive=False)
        if not check_flag("fit_intercept", self.fit_intercept):
            intercept_scale = 0.0
        tol = check_number("tol", self.tol, 0)
        max_passes = check_integer("max_iter", self.max_iter, 1)
        if not isinstance(X, np.ndarray) and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()  # duplicate entries would give wrong row norms
        get_epoch_rows = None
        if sampler is not None:
            get_epoch_rows = partial(_concatenate_batches, copy.copy(sampler).shard(0, 1))

        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        problems = (DualProblem(X, intercept_scale, loss, targets, costs) for targets in target_arrays)
        solutions = [solve_dual(problem, tol, max_passes, rng, get_epoch_rows) for problem in problems]
        weights = np.array([solution.weights for solution in solutions])
        self.coef_ = weights[:, :-1]
        self.intercept_ = weights[:, -1] * intercept_scale
        self.dual_gap_ = max(solution.gap for solution in solutions)
        self.n_iter_ = max(solution.pass_count for solution in solutions)
        if not self.dual_gap_ <= tol:
            warnings.warn(
                f"the duality gap is {self.dual_gap_:.1e} after max_iter={max_passes} passes, which exceeds "
                f"tol={tol:g}: scale the features, decrease C or increase max_iter",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _compute_outputs(self, X: MatrixLike) -> Array:
        check_is_fitted(self)
        with _translate_value_errors():
            features = validate_data(self, X, reset=False, **VALIDATION_OPTIONS)
            outputs: Array = features @ self.coef_.T + self.intercept_
        return outputs


class SDCAClassifier(ClassifierMixin, _BaseSDCA):  # type: ignore[misc]
    """A linear classifier, fitted by stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

    It minimizes `C * sum(loss) + |w|^2 / 2`, as `LinearSVC` and `LogisticRegression(alpha=1 / C)` do. More
    than two classes are fitted one-vs-rest.

    Args:
        loss: "logistic", "hinge", or "squared" on targets of -1 and 1.
        C: The inverse of the regularization strength. Must be positive.
        fit_intercept: Whether to fit an intercept.
        intercept_scaling: The intercept is the weight of a constant feature of this value, and is
            regularized like the other weights, as in liblinear. A larger value regularizes it less.
        tol: Stop when the duality gap is at most this fraction of the objective at w = 0.
        max_iter: The maximum number of passes over the data.
        random_state: The seed of the order of the rows, if `fit` gets no sampler.

    Attributes:
        classes_: The sorted class labels.
        coef_: The weights, of shape (1, features) for two classes and (classes, features) otherwise.
        intercept_: One intercept per row of `coef_`.
        dual_gap_: The final duality gap, in the units of `tol`. It bounds the objective's suboptimality.
        n_iter_: The largest number of passes that any class needed.

    Example:
        ```python
        classifier = SDCAClassifier(loss="hinge", C=0.1).fit(X, y)
        print(classifier.score(X_test, y_test), classifier.dual_gap_)
        ```
    """

    def __init__(
        self,
        loss: Literal["logistic", "hinge", "squared"] = "logistic",
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        tol: float = 1e-6,
        max_iter: int = 1000,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.loss = loss
        super().__init__(
            C=C,
            fit_intercept=fit_intercept,
            intercept_scaling=intercept_scaling,
            tol=tol,
            max_iter=max_iter,
            random_state=random_state,
        )

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        sampler: Sampler | None = None,
        *,
        check: bool = True,
    ) -> Self:
        """Fit the classifier. Emits a `ConvergenceWarning` if `max_iter` passes do not reach `tol`.

        Args:
            X: Dense or sparse features, of shape (rows, features).
            y: One class label per row.
            sample_weight: One non-negative factor per row, for its loss.
            sampler: Sets the order of the coordinate steps. SDCA does not need its importance weights.
            check: Whether to compare a sample of `y` with the labels of the sampler's index, as `Loader`
                does. The lengths are always compared.

        Returns:
            The fitted estimator.

        Raises:
            InputError: If a parameter or the data is invalid, `y` has one class, or `y` is not aligned with
                the sampler's index.

        Example:
            ```python
            classifier = SDCAClassifier().fit(X, y, sampler=typicality.StratifiedSampler(index, 50))
            ```
        """
        if not isinstance(self.loss, str) or self.loss not in LOSS_CODES:
            raise InputError(f"loss must be one of {', '.join(LOSS_CODES)}, not {self.loss!r}")
        with _translate_value_errors():
            features, labels = validate_data(self, X, y, **VALIDATION_OPTIONS)
            check_classification_targets(labels)
        _check_sampler(sampler, labels, check_labels=check)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise InputError("a classifier needs at least two classes, but y has one class")
        positive_classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        target_arrays = [np.where(labels == label, 1.0, -1.0) for label in positive_classes]
        self._fit_problems(features, LOSS_CODES[self.loss], target_arrays, sample_weight, sampler)
        return self

    def decision_function(self, X: MatrixLike) -> Array:
        """Compute the class scores.

        Args:
            X: Dense or sparse features, of shape (rows, features).

        Returns:
            Scores of shape (rows, classes). For two classes, the score of `classes_[1]`, of shape (rows,).

        Raises:
            InputError: If `X` is not finite, or has another number of features than in `fit`.
        """
        scores = self._compute_outputs(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> Array:
        """Predict class labels.

        Args:
            X: Dense or sparse features, of shape (rows, features).

        Returns:
            The label with the highest score, per row.

        Raises:
            InputError: If `X` is not finite, or has another number of features than in `fit`.
        """
        scores = self.decision_function(X)
        class_indices = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        labels: Array = self.classes_[class_indices]
        return labels

    @available_if(lambda self: self.loss == "logistic")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: MatrixLike) -> Array:
        """Predict class probabilities. Available only with `loss="logistic"`.

        Args:
            X: Dense or sparse features, of shape (rows, features).

        Returns:
            Probabilities of shape (rows, classes): the one-vs-rest sigmoids, normalized to sum to 1.

        Raises:
            InputError: If `X` is not finite, or has another number of features than in `fit`.
        """
        scores = self._compute_outputs(X)
        if scores.shape[1] == 1:
            scores = np.hstack([-scores, scores])
        probabilities: Array = special.softmax(special.log_expit(scores), axis=1)
        return probabilities


class SDCARegressor(RegressorMixin, _BaseSDCA):  # type: ignore[misc]
    """Ridge regression, fitted by stochastic dual coordinate ascent.

    It minimizes `C * sum((w.x - y)^2) / 2 + |w|^2 / 2`, as `Ridge(alpha=1 / C)` does. The intercept is the
    mean of the targets plus a regularized term, so adding a constant to the targets changes only
    `intercept_`.

    Args:
        C: The inverse of the regularization strength. Must be positive.
        fit_intercept: Whether to fit an intercept.
        intercept_scaling: A larger value regularizes the intercept less. See `SDCAClassifier`.
        tol: Stop when the duality gap is at most this fraction of the objective at w = 0.
        max_iter: The maximum number of passes over the data.
        random_state: The seed of the order of the rows, if `fit` gets no sampler.

    Attributes:
        coef_: The weights, of shape (features,).
        intercept_: The intercept, a scalar.
        dual_gap_: The final duality gap, in the units of `tol`. It bounds the objective's suboptimality.
        n_iter_: The number of passes that were run.

    Example:
        ```python
        predictions = SDCARegressor(C=10).fit(X, y).predict(X_test)
        ```
    """

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        sampler: Sampler | None = None,
        *,
        check: bool = True,
    ) -> Self:
        """Fit the regressor. Emits a `ConvergenceWarning` if `max_iter` passes do not reach `tol`.

        Args:
            X: Dense or sparse features, of shape (rows, features).
            y: One numeric target per row.
            sample_weight: One non-negative factor per row, for its loss.
            sampler: Sets the order of the coordinate steps. SDCA does not need its importance weights.
            check: Whether to compare a sample of `y` with the labels of the sampler's index, as `Loader`
                does. The lengths are always compared.

        Returns:
            The fitted estimator.

        Raises:
            InputError: If a parameter or the data is invalid, or `y` is not aligned with the sampler's index.

        Example:
            ```python
            regressor = SDCARegressor().fit(X, y, sampler=typicality.StratifiedSampler(index, 50))
            ```
        """
        with _translate_value_errors():
            features, targets = validate_data(self, X, y, y_numeric=True, **VALIDATION_OPTIONS)
            targets = targets.astype(np.float64)
        _check_sampler(sampler, targets, check_labels=check)
        offset = 0.0
        if self.fit_intercept:
            offset = np.average(targets, weights=_validate_sample_weight(sample_weight, len(targets)))
        self._fit_problems(features, SQUARED, [targets - offset], sample_weight, sampler)
        self.coef_ = self.coef_[0]
        self.intercept_ = self.intercept_[0] + offset
        return self

    def predict(self, X: MatrixLike) -> Array:
        """Predict targets.

        Args:
            X: Dense or sparse features, of shape (rows, features).

        Returns:
            One prediction per row.

        Raises:
            InputError: If `X` is not finite, or has another number of features than in `fit`.
        """
        return self._compute_outputs(X)


def _check_sampler(sampler: Sampler | None, y: Array, *, check_labels: bool) -> None:
    """Raise InputError unless `sampler` is None, or its index has the length and the labels of `y`."""
    check_labels = check_flag("check", check_labels)
    if sampler is None:
        return
    if not isinstance(sampler, Sampler):
        raise InputError(f"sampler must be a typicality.Sampler, not {type(sampler).__name__}")
    index = sampler.index
    if len(index) != len(y):
        raise InputError(f"X has {len(y)} rows and the sampler's index has {len(index)}: {ALIGNMENT_HINT}")
    if check_labels:
        check_targets(index, y)


def _concatenate_batches(sampler: Sampler, epoch: int) -> Array:
    return np.concatenate([batch.indices for batch in sampler.batches(epoch)])


def _validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> Array:
    if sample_weight is None:
        return np.ones(row_count)
    with _translate_value_errors():
        weights: Array = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,) or weights.min() < 0 or not weights.any():
        raise InputError(f"sample_weight must be {row_count} non-negative weights that are not all zero")
    return weights


@contextmanager
def _translate_value_errors() -> Iterator[None]:
    """Re-raise scikit-learn's validation errors as InputError."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error
