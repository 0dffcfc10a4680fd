"""`audit_index` on arrays and tables with planted faults."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score

import typicality
from typicality.index.reference import REFERENCE_ARRAYS
from typicality_service.building import placement
from typicality_service.kernels.cpu.backend import CpuKernels
from typicality_service.kernels.gpu.backend import TorchKernels
from typicality_service.stages.neighbours import find_neighbours

FEATURES, DIGITS = load_digits(return_X_y=True)
NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


def build_index(features, labels=None, **options):
    return typicality.build(features, labels, embedding="none", **options)


def add_copies(features, sources, noise):
    jitter = noise * np.random.default_rng(1).normal(size=(len(sources), features.shape[1]))
    return np.vstack([features, features[sources] + jitter])


def list_groups(groups):
    return sorted(group.tolist() for group in groups)


@pytest.fixture(scope="module")
def report():
    """Rows 0 to 4 are copied from row 1500 on, row 1505 is an outlier, and every 10th label is wrong."""
    features = np.vstack([add_copies(FEATURES[:1500], np.arange(5), 0.2), 3 * FEATURES[:1]])
    labels = np.concatenate([DIGITS[:1500], DIGITS[:5], DIGITS[:1]])
    labels[10:1500:10] = (labels[10:1500:10] + 1 + np.arange(149) % 9) % 10
    labels[1501] = 7
    index = build_index(features, NAMES[labels], ids=[f"r{row}" for row in range(1506)])
    test_features = np.vstack([FEATURES[1500:], FEATURES[[3, 21]], FEATURES[22] + 0.1])
    return typicality.audit_index(index, test_features)


def test_label_errors_follow_the_noise_and_suggest_the_true_label(report):
    wrong_rows = np.arange(10, 1500, 10)
    assert np.isin(wrong_rows, report.label_errors).mean() > 0.9
    assert np.isin(report.label_errors, wrong_rows).mean() > 0.88
    assert (report.suggested_labels[wrong_rows] == NAMES[DIGITS[wrong_rows]]).mean() > 0.95
    assert (np.diff(report.label_error_scores[report.label_errors]) <= 0).all()
    np.testing.assert_array_equal(report.index.suspect_labels(50), report.label_errors[:50])


def test_duplicates_outliers_and_leakage_are_found(report):
    assert list_groups(report.duplicate_groups) == [[row, 1500 + row] for row in range(5)]
    assert list_groups(report.conflicting_groups) == [[1, 1501]]
    assert report.outliers[0] == 1505 and len(report.outliers) < 5
    assert report.leakage.test_rows.tolist() == [297, 298, 299]
    assert report.leakage.train_rows.tolist() == [3, 21, 22]
    assert report.get_rates()["leakage"] == 0.01


def test_rows_to_keep_omit_errors_copies_and_leaked_rows(report):
    kept = set(report.rows_to_keep.tolist())
    assert kept.isdisjoint([*report.label_errors, 1501, 3, 1503, 21, 22])
    assert {1, 1505} <= kept and len(kept & {4, 1504}) == 1
    assert len(kept) == 1506 - len({*report.label_errors, 1501}) - 3 - 4
    np.testing.assert_array_equal(report.kept_index.ids, report.index.ids[report.rows_to_keep])


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_export_lists_every_finding(report, tmp_path, suffix, read):
    report.export_findings(tmp_path / f"findings.{suffix}")
    frame = read(tmp_path / f"findings.{suffix}")
    assert frame["finding"].value_counts().to_dict() == report.count_findings()
    assert (frame["id"] == "r" + frame["row"].astype(str)).all()
    assert frame["test_row"].dropna().tolist() == [297, 298, 299]
    errors = frame[frame["finding"] == "label_errors"]
    assert (errors["label"] != errors["suggested_label"]).all()
    assert "3 of 300 test rows" in str(report) and "3 of 300 test rows" in report._repr_html_()


def test_clean_data_has_few_findings():
    rates = typicality.audit_index(build_index(FEATURES, DIGITS)).get_rates()
    assert max(rates.values()) < 0.004


def test_index_without_reference_arrays_is_audited_from_its_neighbours(report):
    arrays = {name: array for name, array in report.index.arrays.items() if name not in REFERENCE_ARRAYS}
    errors = typicality.audit_index(typicality.Index("old", arrays, report.index.info)).label_errors
    assert np.isin(report.label_errors, errors).mean() > 0.85


def test_model_outputs_improve_the_ranking():
    rng = np.random.default_rng(0)
    classes = rng.integers(4, size=1500)
    is_wrong = rng.random(1500) < 0.1
    labels = np.where(is_wrong, (classes + rng.integers(1, 4, 1500)) % 4, classes)
    index = build_index(1.5 * np.eye(4)[classes] + rng.normal(size=(1500, 4)), labels)
    odds = np.exp(3 * np.eye(4)[classes] + rng.normal(size=(1500, 4)))
    probabilities = odds / odds.sum(axis=1, keepdims=True)

    def measure(**outputs):
        return average_precision_score(is_wrong, typicality.audit_index(index, **outputs).label_error_scores)

    baseline = measure()
    assert measure(probabilities=probabilities) > baseline + 0.2
    assert measure(losses=-np.log(probabilities[np.arange(1500), labels])) > baseline + 0.2
    assert measure(probabilities=np.eye(4)[labels]) > baseline - 0.05  # of a model that memorized the labels


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda p: {"probabilities": p[:-1]}, "index has 1506 rows"),
        (lambda p: {"probabilities": p[:, :9]}, "9 columns, and the index has 10 classes"),
        (lambda p: {"probabilities": p * 5 - 1}, "convert logits"),
        (lambda p: {"probabilities": p / 2}, "do not sum to 1"),
        (lambda p: {"probabilities": p * np.nan}, "NaN"),
        (lambda p: {"probabilities": np.random.default_rng(0).permutation(p)}, "no better than chance"),
        (lambda p: {"probabilities": np.roll(p, 1, axis=1)}, "no better than chance"),
        (lambda p: {"losses": p}, "one value per row"),
        (lambda p: {"losses": -p[:, 0]}, "negative"),
        (lambda p: {"test_data": p}, "10 features, and the index has 64"),
        (lambda p: {"delimiter": ";"}, "only to test_data"),
    ],
)
def test_mismatched_arguments_are_rejected(report, make_arguments, message):
    with pytest.raises(typicality.InputError, match=message):
        typicality.audit_index(report.index, **make_arguments(np.eye(10)[report.index.arrays["labels"]]))


@pytest.mark.parametrize("target_count", [1, 2])
def test_wrong_regression_targets_are_listed(target_count):
    rng = np.random.default_rng(0)
    features = rng.uniform(-2, 2, size=(1200, 3))
    expected = np.sin(features[:, :target_count]) + features[:, 2:]
    targets = expected + 0.1 * rng.normal(size=expected.shape)
    targets[::60, -1] += 3
    targets[1:6] = np.nan
    report = typicality.audit_index(build_index(features, targets.squeeze(), task="regression"))
    assert set(report.label_errors[:20]) == set(range(0, 1200, 60)) and len(report.label_errors) < 26
    assert np.abs(report.suggested_labels - expected.squeeze())[report.label_errors].mean() < 0.3
    assert not report.label_error_scores[1:6].any()


def test_wrong_label_sets_are_listed():
    expected = np.column_stack([DIGITS % 2, DIGITS > 4, DIGITS % 3 == 0]).astype(np.int64)
    labels = expected.copy()
    wrong_rows = np.arange(0, len(labels), 20)
    labels[wrong_rows, np.arange(len(wrong_rows)) % 3] ^= 1
    report = typicality.audit_index(build_index(FEATURES, labels, task="multilabel"))
    assert np.isin(wrong_rows, report.label_errors).mean() > 0.75
    assert np.isin(report.label_errors, wrong_rows).mean() > 0.75
    assert (report.suggested_labels == expected)[wrong_rows].mean() > 0.97


@pytest.mark.parametrize(
    "labels",
    [
        None,
        [0, 0, 0],
        [0, 1, 2],
        [0.5, 0.5, 0.5],
        ["a", None, "b"],
        [[0, 1], [1, 1], [0, 0]],
        [[0.2, 0.8]] * 3,
    ],
)
def test_tiny_indexes_are_audited(labels, tmp_path):
    report = typicality.audit_index(build_index([[0.0, 1], [0, 1], [5, 7]], labels), [[5.0, 7]])
    assert list_groups(report.duplicate_groups) == [[0, 1]]
    assert report.leakage.train_rows.tolist() == [2]
    assert len(report.rows_to_keep) == 1
    assert not len(report.get_findings("label_errors")["row"])
    report.export_findings(tmp_path / "findings.parquet")


@pytest.mark.parametrize(("group_count", "group_size"), [(60, 40), (3, 150), (40, 12)])
def test_groups_of_any_size_are_found(group_count, group_size):
    sources = np.repeat(np.arange(group_count), group_size - 1)
    index = build_index(add_copies(FEATURES[:500], sources, 0.05), scale="none")
    expected = [[row, *(500 + np.flatnonzero(sources == row))] for row in range(group_count)]
    assert list_groups(typicality.audit_index(index).duplicate_groups) == expected
    assert list_groups(index.near_duplicates()) == expected


def test_low_dimensional_rows_are_duplicates_only_if_almost_equal():
    features = np.random.default_rng(0).normal(size=(6000, 2))
    test_features = np.vstack([features[:1000], np.random.default_rng(1).normal(size=(1000, 2))])
    report = typicality.audit_index(build_index(features), test_features)
    assert report.get_rates()["duplicates"] < 0.003
    assert report.leakage.test_rows[999] == 999 and len(report.leakage.test_rows) < 1010


def test_placement_in_blocks_equals_one_search(monkeypatch):
    features = np.random.default_rng(0).normal(size=(305, 5))
    index = build_index(features)
    expected = typicality.place(index, features[::7] + 0.1)
    monkeypatch.setattr(placement, "SEARCH_BLOCK_POINTS", 100)
    actual = typicality.place(index, features[::7] + 0.1)
    np.testing.assert_array_equal(actual.neighbours, expected.neighbours)
    np.testing.assert_allclose(actual.nearest, expected.nearest, rtol=1e-5)


@pytest.mark.parametrize("kernels", [CpuKernels(), TorchKernels("cpu")], ids=["numba", "torch"])
def test_copies_that_are_not_landmarks_become_neighbours(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "landmark_count", 400)
    points = add_copies(np.random.default_rng(0).normal(size=(3000, 16)), np.arange(1000), 0.03)
    points, row_to_point = kernels.to_device(points.astype(np.float32)), kernels.to_device(np.arange(4000))
    graph, _ = find_neighbours(kernels, points, row_to_point, 15, typicality.BuildParams(), lambda _: None)
    neighbours = kernels.to_host(graph.row_neighbour_indices)
    originals = np.arange(1000)
    is_linked = (neighbours[originals, 0] == 3000 + originals) | (
        neighbours[3000 + originals, 0] == originals
    )
    assert is_linked.mean() > 0.99
    assert (np.diff(np.sort(neighbours)) > 0).all()
    assert (np.diff(kernels.to_host(graph.row_neighbour_distances)) >= 0).all()


@pytest.mark.parametrize("seed", range(12))
def test_degenerate_rows_and_labels_give_a_consistent_report(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([2, 17, 300]))
    features = rng.integers(rng.choice([1, 3, 1000]), size=(row_count, rng.choice([1, 70]))) * 1.0
    features[0] *= 10.0 ** rng.choice([0, 30])
    labels = [
        np.arange(row_count),
        np.where(rng.random(row_count) < 0.5, np.nan, rng.integers(3, size=row_count)),
        rng.normal(size=row_count) * 10.0 ** rng.choice([-60, 0, 60]),
        1.7e9 + rng.random(row_count),
    ][seed % 4]
    index = build_index(features, labels)
    report = typicality.audit_index(index, features)
    assert ((report.label_error_scores >= 0) & (report.label_error_scores <= 1)).all()
    assert len(report.leakage.test_rows) == row_count
    assert len(report.label_errors) <= 0.05 * row_count + 1
    kept = typicality.audit_index(index).rows_to_keep
    assert len(np.unique(features[kept], axis=0)) == len(kept) > 0
