"""SDCA compared with scikit-learn's solvers, and under its estimator checks."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from samplers.factories import make_index
from typicality import InputError
from typicality.samplers import TypicalitySampler
from typicality.sdca import SDCAClassifier, SDCARegressor
from variance.problems import ROW_COUNT, TARGETS, X

X = np.where(np.abs(X) < 0.3, 0, X)
SIGNS = 2 * TARGETS["logistic"].ravel() - 1
REGRESSION_TARGETS = TARGETS["squared"].ravel()
AUGMENTED_X = np.c_[X, np.ones(ROW_COUNT)]  # with the constant feature of the regularized intercept
REFERENCES = {
    "logistic": LogisticRegression(alpha=1 / 2, solver="newton-cg", tol=1e-12, fit_intercept=False),
    "hinge": LinearSVC(C=2, loss="hinge", tol=1e-10, max_iter=10**6, fit_intercept=False, random_state=0),
    "squared": Ridge(1 / 2, fit_intercept=False),
}
LOSSES = {
    "logistic": lambda margins: np.logaddexp(0, -margins),
    "hinge": lambda margins: np.maximum(1 - margins, 0),
    "squared": lambda margins: (1 - margins) ** 2 / 2,
}


def get_weights(model):
    return np.append(model.coef_, model.intercept_)


def compute_reference_weights(loss, sample_weight=None):
    return REFERENCES[loss].fit(AUGMENTED_X, SIGNS, sample_weight).coef_.ravel()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_weights_match_scikit_learn(loss, to_matrix):
    sample_weight = np.arange(ROW_COUNT) % 3
    model = SDCAClassifier(loss, C=2, tol=1e-15, max_iter=5000).fit(to_matrix(X), SIGNS, sample_weight)
    np.testing.assert_allclose(get_weights(model), compute_reference_weights(loss, sample_weight), atol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-6])
def test_dual_gap_bounds_suboptimality(loss, tol):
    def compute_objective(w):
        return 2 * LOSSES[loss](SIGNS * (AUGMENTED_X @ w)).sum() + w @ w / 2

    model = SDCAClassifier(loss, C=2, tol=tol).fit(X, SIGNS)
    suboptimality = (
        compute_objective(get_weights(model)) - compute_objective(compute_reference_weights(loss))
    ) / compute_objective(np.zeros(5))
    assert suboptimality - 1e-10 <= model.dual_gap_ <= tol


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_pass_count_is_linear_in_digits_of_precision(loss):
    pass_counts = [
        SDCAClassifier(loss, C=2, tol=10.0**-digits).fit(X, SIGNS).n_iter_ for digits in (4, 8, 12)
    ]
    assert pass_counts[2] - pass_counts[1] < 1.5 * (pass_counts[1] - pass_counts[0])


def test_regressor_matches_ridge_with_target_offset():
    centered = X - X.mean(axis=0)
    model = SDCARegressor(C=2, tol=1e-15).fit(centered, REGRESSION_TARGETS + 1000)
    ridge = Ridge(1 / 2).fit(centered, REGRESSION_TARGETS)
    np.testing.assert_allclose(model.predict(centered) - 1000, ridge.predict(centered), atol=1e-6)


def test_multiclass_matches_one_vs_rest():
    labels = np.array(["a", "b", "c"])[TARGETS["softmax"]]
    model = SDCAClassifier(C=2, tol=1e-14).fit(X, labels)
    reference = OneVsRestClassifier(REFERENCES["logistic"]).fit(AUGMENTED_X, labels)
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(AUGMENTED_X), atol=1e-6)
    np.testing.assert_array_equal(model.predict(X), reference.predict(AUGMENTED_X))


def test_biased_sampler_needs_more_passes_for_same_optimum():
    shuffled_model = SDCAClassifier(C=2, tol=1e-14).fit(X, SIGNS)
    model = SDCAClassifier(C=2, tol=1e-14).fit(X, SIGNS, sampler=TypicalitySampler(make_index(ROW_COUNT), 10))
    np.testing.assert_allclose(get_weights(model), compute_reference_weights("logistic"), atol=1e-6)
    assert model.n_iter_ > shuffled_model.n_iter_


@pytest.mark.parametrize(
    ("estimator_class", "labels", "recoded_labels"),
    [
        (SDCAClassifier, TARGETS["softmax"], np.array(["c", "a", "b"])[TARGETS["softmax"]]),
        (SDCAClassifier, TARGETS["softmax"], np.array(["c", "a", "b"], object)[TARGETS["softmax"]]),
        (SDCARegressor, REGRESSION_TARGETS, 3 * REGRESSION_TARGETS + 1),
    ],
)
def test_fit_checks_labels_against_sampler_index(estimator_class, labels, recoded_labels):
    sampler = TypicalitySampler(make_index(ROW_COUNT, labels=labels), 10)
    estimator = estimator_class(tol=1e-3)
    assert estimator.fit(X, recoded_labels, sampler=sampler).dual_gap_ <= 1e-3
    with pytest.raises(InputError, match=r"not aligned.*check=False"):
        estimator.fit(X[::-1], labels[::-1], sampler=sampler)
    assert estimator.fit(X[::-1], labels[::-1], sampler=sampler, check=False).dual_gap_ <= 1e-3
    with pytest.raises(InputError, match="119 rows and the sampler's index has 120"):
        estimator.fit(X[1:], labels[1:], sampler=sampler, check=False)


def test_converges_with_large_and_zero_rows():
    features = X * np.r_[0, 300, 300, np.ones(ROW_COUNT - 3)][:, None]
    model = SDCAClassifier(C=2, tol=1e-13, fit_intercept=False, max_iter=50_000).fit(features, SIGNS)
    np.testing.assert_allclose(model.coef_, REFERENCES["logistic"].fit(features, SIGNS).coef_, atol=1e-5)


def test_warns_when_max_iter_is_reached():
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        SDCAClassifier(max_iter=1).fit(X, SIGNS)


@pytest.mark.parametrize(
    ("options", "features", "message"),
    [
        ({"C": 0}, X, "C must"),
        ({"loss": "huber"}, X, "loss must"),
        ({}, X * np.nan, "NaN"),
        ({}, X[1:], "inconsistent"),
        ({}, X * 1e200, "overflow"),
    ],
)
def test_invalid_input_raises(options, features, message):
    with pytest.raises(InputError, match=message):
        SDCAClassifier(**options).fit(features, SIGNS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator_class", [SDCAClassifier, SDCARegressor])
def test_scikit_learn_estimator_checks_pass(estimator_class):
    reason = "compares two iterative fits more finely than a gap in float64 can certify"
    expected_failures = {
        f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")
    }
    check_estimator(estimator_class(max_iter=50), on_skip=None, expected_failed_checks=expected_failures)
