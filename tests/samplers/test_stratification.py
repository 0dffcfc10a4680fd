"""The order, the strata, and the label error probabilities that are estimated from neighbours."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from typicality.index.stratification import compute_sampling_arrays

ROW_COUNT = 3000
POINTS = np.random.default_rng(0).normal(size=(ROW_COUNT, 3)).astype(np.float32)
NEIGHBOURS = KDTree(POINTS).query(POINTS, 16)[1][:, 1:].astype(np.int32)
OCTANTS = (POINTS > 0) @ [1, 2, 4]
UNIFORM_DRAWS = np.random.default_rng(1).random(ROW_COUNT)


def compute_arrays(labels, neighbours=NEIGHBOURS):
    return compute_sampling_arrays(np.argsort(POINTS[:, 0]), neighbours, labels)[0]


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_order_is_by_class_then_features_and_strata_are_contiguous_within_classes(dtype):
    arrays = compute_arrays((OCTANTS * 3 - 5).astype(dtype))
    order, strata = arrays["order"], arrays["strata"]
    np.testing.assert_array_equal(order, np.lexsort([POINTS[:, 0], OCTANTS]))
    assert set(np.diff(strata[order])) == {0, 1}
    assert len(set(zip(strata, OCTANTS, strict=True))) == strata.max() + 1 > 8


def test_regression_target_is_the_primary_sort_key():
    arrays = compute_arrays(UNIFORM_DRAWS)
    assert np.corrcoef(UNIFORM_DRAWS[arrays["order"]], np.arange(ROW_COUNT))[0, 1] > 0.98
    assert "doubt" not in arrays


def test_agreement_ignores_missing_neighbours():
    neighbours = np.int32([[1, 2], [1, 2], [2, 2]])
    arrays, _ = compute_sampling_arrays(np.arange(3), neighbours, np.array([0, 0, 1]))
    np.testing.assert_array_equal(arrays["agreement"], [0.5, 0, 1])


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_wrong_labels_get_high_error_probability(missing_fraction):
    rng = np.random.default_rng(2)
    is_wrong = UNIFORM_DRAWS < 0.1
    neighbours = np.where(
        rng.random(NEIGHBOURS.shape) < missing_fraction, np.arange(ROW_COUNT)[:, None], NEIGHBOURS
    )
    error_probabilities = compute_arrays(
        np.where(is_wrong, (OCTANTS + rng.integers(1, 8, ROW_COUNT)) % 8, OCTANTS), neighbours
    )["doubt"]
    assert error_probabilities[is_wrong].mean() > 0.75
    assert error_probabilities[~is_wrong].mean() < 0.03


CORRECT_LABELS = {
    "clean": OCTANTS,
    "one class": np.zeros(ROW_COUNT),
    "one class per row": np.arange(ROW_COUNT),
    "rare and scattered": UNIFORM_DRAWS < 0.01,
    "10%, scattered": UNIFORM_DRAWS < 0.1,
    "partly scattered": (UNIFORM_DRAWS < 0.05) | (POINTS[:, 0] > 1.5),
    "no signal": UNIFORM_DRAWS * 5,
    "weak signal": 1 / (1 + np.exp(-POINTS[:, 0])) > UNIFORM_DRAWS,
    "overlap": 1 / (1 + np.exp(-3 * POINTS[:, 0])) > UNIFORM_DRAWS,
}


@pytest.mark.parametrize("name", CORRECT_LABELS)
def test_rare_classes_and_weak_features_get_zero_error_probability(name):
    assert not compute_arrays(CORRECT_LABELS[name].astype(np.int64))["doubt"].any()


def test_scattered_rare_class_is_not_flagged_among_wrong_labels():
    labels = np.where(
        UNIFORM_DRAWS < 0.1,
        (OCTANTS + 1 + np.arange(ROW_COUNT) % 7) % 8,
        np.where(UNIFORM_DRAWS > 0.99, 8, OCTANTS),
    )
    error_probabilities = compute_arrays(labels)["doubt"]
    assert error_probabilities[UNIFORM_DRAWS < 0.1].mean() > 0.7
    assert not error_probabilities[labels == 8].any()
