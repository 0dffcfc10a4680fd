"""The reference stage: out-of-fold predictions, the noise estimate, and their way through derived indexes."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

import typicality
from typicality.core.arrays import ChunkedArray
from typicality.index.reference import CLASS_ARRAYS
from typicality.request.build_params import BuildParams
from typicality_service.building.pipeline import Pipeline
from typicality_service.inputs.dataset import Dataset
from typicality_service.kernels.cpu.backend import CpuKernels
from typicality_service.kernels.gpu.backend import TorchKernels
from typicality_service.stage_cache import open_stage_context
from typicality_service.stages import ridge

FEATURES, DIGITS = load_digits(return_X_y=True)
RNG = np.random.default_rng(0)
IS_WRONG = RNG.random(len(DIGITS)) < 0.15
NOISY_LABELS = np.where(IS_WRONG, (DIGITS + RNG.integers(1, 10, len(DIGITS))) % 10, DIGITS)


def build_index(features, labels):
    return typicality.build(features, labels, embedding="none")


def run_pipeline(features, labels, kernels=None):
    with open_stage_context(None, kernels or CpuKernels(), lambda *_: None) as context:
        pipeline = Pipeline(context, Dataset(ChunkedArray(features)), BuildParams(embedding="none"), labels)
        return pipeline.compute_results()[0]


def make_clusters(class_count, rows_per_class, width=20):
    rng = np.random.default_rng(1)
    classes = np.arange(class_count * rows_per_class) % class_count
    return 2 * rng.normal(size=(class_count, width))[classes] + rng.normal(
        size=(len(classes), width)
    ), classes


def test_leave_one_out_formula_equals_refitting(monkeypatch):
    kernels = CpuKernels()
    points = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    targets = np.sin(2 * points[:, :1])
    model = ridge.fit_ridge(kernels, points, points, scipy.sparse.csr_array(targets))
    leverages = model.leverages[:, None]
    left_out = (model.predict_rows(kernels, points, points) - leverages * targets) / (1 - leverages)
    monkeypatch.setattr(ridge, "_fit_design_map", lambda *_: model.design_map)
    for row in range(5):
        others = np.delete(points, row, 0)
        refitted = ridge.fit_ridge(
            kernels, others, others, scipy.sparse.csr_array(np.delete(targets, row, 0))
        )
        assert refitted.predict_rows(kernels, points, points)[row] == pytest.approx(left_out[row], abs=1e-3)


@pytest.mark.parametrize("kernels", [CpuKernels(), TorchKernels("cpu")], ids=["numba", "torch"])
def test_uniform_noise_is_measured_and_corrected(kernels):
    arrays = run_pipeline(FEATURES, NOISY_LABELS, kernels)
    assert arrays["doubt"].mean() == pytest.approx(IS_WRONG.mean(), abs=0.025)
    assert arrays["doubt"][IS_WRONG].mean() > 0.85
    assert (arrays["rival_classes"][:, 0] == DIGITS)[IS_WRONG].mean() > 0.95
    assert (arrays["rival_classes"] != NOISY_LABELS[:, None]).all()
    assert (np.diff(arrays["rival_probabilities"]) <= 0).all()
    is_top = arrays["reference_probability"] > arrays["rival_probabilities"][:, 0]
    confidences = np.maximum(arrays["reference_probability"], arrays["rival_probabilities"][:, 0])
    assert confidences.mean() == pytest.approx(is_top.mean(), abs=0.02)


def test_clean_labels_have_no_doubt():
    assert build_index(FEATURES, DIGITS).info["stages"]["guide"]["wrong_labels"] == 0


def test_swaps_between_two_classes_are_found():
    labels = np.where(IS_WRONG, DIGITS ^ 1, DIGITS)
    doubt = run_pipeline(FEATURES, labels)["doubt"]
    assert doubt.mean() == pytest.approx(IS_WRONG.mean(), abs=0.04)
    assert doubt[IS_WRONG].mean() > 0.6


@pytest.mark.parametrize("width", [300, 1500])
def test_duplicates_do_not_vouch_for_random_labels(width):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(300, width)), rng.integers(2, size=300)
    arrays = run_pipeline(np.repeat(features, 4, axis=0), np.repeat(labels, 4))
    assert arrays["reference_probability"].mean() < 0.55


def test_model_uses_columns_that_the_reduction_drops():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 120)) * np.where(np.arange(120) < 110, 1, 0.4)
    arrays = run_pipeline(features, (features[:, -1] > 0).astype(np.int64))
    assert (arrays["reference_probability"] > 0.5).mean() > 0.85


def test_many_classes_keep_three_distinct_rivals():
    features, classes = make_clusters(300, 12)
    is_wrong = np.random.default_rng(2).random(len(classes)) < 0.1
    labels = np.where(is_wrong, (classes + 1 + np.arange(len(classes)) % 299) % 300, classes)
    arrays = run_pipeline(features, labels)
    listed = np.sort(np.column_stack([labels, arrays["rival_classes"]]))
    assert listed.shape[1] == 4 and (np.diff(listed) > 0).all()
    assert (arrays["rival_classes"][:, 0] == classes)[is_wrong].mean() > 0.95
    assert arrays["doubt"].mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("class_count", "rival_count"), [(1, 0), (2, 1), (40, 3)])
def test_rival_count_follows_class_count(class_count, rival_count):
    index = build_index(FEATURES[:40], np.arange(40) % class_count)
    stored = typicality.fetch(index.id)
    assert stored.arrays["rival_classes"].shape == (40, rival_count)
    assert not stored.arrays["doubt"].any()


def test_regression_prediction_is_out_of_fold():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 4))
    signal, noise = np.sin(2 * features[:, 0]) + features[:, 1], rng.normal(size=1500) / 2
    errors = run_pipeline(features, 1000 + signal + noise)["reference_prediction"] - 1000 - signal
    assert errors.std() < 0.35
    assert abs(np.corrcoef(errors, noise)[0, 1]) < 0.1


def test_stage_is_cached_by_labels():
    first, second = (build_index(FEATURES[:200], labels[:200]) for labels in (DIGITS, NOISY_LABELS))
    regrouped = typicality.build(FEATURES[:200], DIGITS[:200], embedding="none", gamma=0.3)
    assert first.info["stages"]["reference"]["key"] != second.info["stages"]["reference"]["key"]
    assert regrouped.info["stages"]["reference"]["cached"]


def test_subset_ignores_held_out_labels():
    rows = np.arange(1200)
    other_labels = np.concatenate([NOISY_LABELS[:1200], DIGITS[:1199:-1]])
    first, second = (build_index(FEATURES, labels).subset(rows) for labels in (NOISY_LABELS, other_labels))
    assert first.digest == second.digest
    assert first.arrays["doubt"][IS_WRONG[rows]].mean() > 0.8


def test_kept_reference_has_the_class_codes_of_the_subset():
    index = build_index(FEATURES, NOISY_LABELS)
    rows = np.flatnonzero(NOISY_LABELS >= 5)
    arrays = index.subset(rows, keep_reference=True).arrays
    np.testing.assert_array_equal(arrays["doubt"], index.arrays["doubt"][rows])
    parent_rivals = index.arrays["rival_classes"][rows, 0]
    is_kept = parent_rivals >= 5
    np.testing.assert_array_equal(arrays["rival_classes"][is_kept, 0], parent_rivals[is_kept] - 5)
    listed = np.sort(np.column_stack([NOISY_LABELS[rows] - 5, arrays["rival_classes"]]))
    assert listed.min() == 0 and listed.max() == 4 and (np.diff(listed) > 0).all()

    reversed_index = index.subset(np.arange(len(index))[::-1])
    for name in CLASS_ARRAYS:
        np.testing.assert_array_equal(reversed_index.arrays[name], index.arrays[name][::-1])


def test_extension_predicts_new_classes():
    order = np.argsort(NOISY_LABELS < 2, kind="stable")
    base_rows, new_rows = np.split(order, [(NOISY_LABELS >= 2).sum()])
    base = build_index(FEATURES[base_rows], NOISY_LABELS[base_rows])
    arrays = typicality.extend(base, FEATURES[new_rows], NOISY_LABELS[new_rows]).arrays
    assert (arrays["rival_classes"][:, 0] == DIGITS[order])[IS_WRONG[order]].mean() > 0.9
