"""The methods of `Index`, and `place` and `extend`."""

import csv
import os

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import references
import typicality

matplotlib.use("agg")


@pytest.fixture(scope="module")
def base_index(digits):
    return typicality.build(digits[0][:1400], digits[1][:1400])


def test_placed_rows_are_embedded_near_their_class(digits, base_index):
    placement = typicality.place(base_index, digits[0][1400:])
    embedding_distances = ((placement.embedding[:, None] - base_index.embedding) ** 2).sum(axis=2)
    assert (base_index.labels[embedding_distances.argmin(axis=1)] == digits[1][1400:]).mean() > 0.93
    squared_distances = ((digits[0][1400:, None] - digits[0][:1400]) ** 2).sum(axis=2)
    assert np.array_equal(
        squared_distances[np.arange(len(squared_distances)), placement.neighbours[:, 0]],
        squared_distances.min(axis=1),
    )
    assert typicality.place(base_index, np.full((1, 64), 99)).nearest[0] > 10


def test_placing_indexed_rows_reproduces_their_embedding(digits, base_index):
    placement = typicality.place(base_index, digits[0][:1400])
    assert np.array_equal(placement.embedding, base_index.embedding)
    np.testing.assert_allclose(placement.density, base_index.density, rtol=1e-5)
    assert (placement.is_high == np.isin(np.arange(1400), base_index.high)).mean() > 0.995


def test_extend_preserves_base_rows_and_supports_sampling(digits, base_index):
    extended = typicality.extend(base_index, digits[0][1400:], digits[1][1400:])
    twice_extended = typicality.extend(extended, digits[0][:3], digits[1][:3])
    assert np.array_equal(twice_extended.embedding[:1400], base_index.embedding)
    assert np.array_equal(twice_extended.embedding[1797:], base_index.embedding[:3])
    assert np.array_equal(extended.labels, digits[1])
    expected_neighbours = references.find_nearest_neighbours(digits[0], 15)[0]
    assert references.compute_overlap(extended.neighbours, expected_neighbours) > 0.99
    assert sorted(np.concatenate(list(typicality.StratifiedSampler(twice_extended, 64)))) == list(range(1800))
    for data, labels, message in [
        (digits[0][:3], None, "labels"),
        (digits[0][:3, :9], [1, 2, 3], "9 features"),
    ]:
        with pytest.raises(typicality.InputError, match=message):
            typicality.extend(base_index, data, labels)


def test_new_table_rows_use_base_encoding(service):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=40) * 50, "code": ["7", "b"] * 20, "y": ["p", "q"] * 20})
    new_rows = frame.iloc[[6, 2], ::-1].assign(code=7)
    with service.client() as client:
        index = client.build(frame, "y")
        assert client.place(index, new_rows).neighbours[:, 0].tolist() == [6, 2]
        expected = typicality.extend(typicality.build(frame, "y"), new_rows, "y")
        assert client.extend(index, new_rows, "y").digest == expected.digest


def test_per_class_declares_that_integers_are_classes(digits):
    product_ids = 1000 + 7 * (np.arange(300) % 200)
    options = {"embedding": "none"}
    assert typicality.build(digits[0][:300], product_ids, **options).task == "regression"
    assert typicality.build(digits[0][:300], product_ids, per_class=True, **options).task == "classification"


def test_per_class_applies_gamma_within_each_class(digits, base_index):
    index = typicality.build(digits[0][:1400], digits[1][:1400], per_class=True, gamma=0.3)
    assert np.ptp(list(base_index.class_shares().values())) > 0.3
    np.testing.assert_allclose(list(index.info["classes"].values()), 0.3, atol=0.01)
    high, low = (rows[index.labels[rows] == 4] for rows in index.split(0.3))
    assert index.density[high].min() >= index.density[low].max()
    assert np.array_equal(index.split(0.3)[0], index.high)


def test_injected_duplicates_and_wrong_labels_are_found(digits):
    data, labels = digits[0][:800].copy(), digits[1][:800].copy()
    data[[20, 30]] = data[10]
    data[50] = data[40] + np.eye(64)[9]
    labels[[20, 30, 50]] = labels[[10, 10, 40]]
    mislabelled_rows = np.arange(100, 800, 35)
    labels[mislabelled_rows] = (labels[mislabelled_rows] + 3) % 10
    index = typicality.build(data, labels, embedding="none")
    assert [rows.tolist() for rows in index.near_duplicates()] == [[10, 20, 30], [40, 50]]
    assert np.isin(index.suspect_labels(len(mislabelled_rows)), mislabelled_rows).mean() >= 0.85
    assert index.subset(np.arange(45, 800)).near_duplicates() == []
    assert index.most_typical(1)[0] == index.density.argmax()
    assert index.least_typical(1)[0] == index.density.argmin()


@pytest.mark.parametrize("seed", range(4))
def test_near_duplicates_match_scipy_connected_components(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(200, 5))[np.repeat(np.arange(200), rng.choice([1, 1, 1, 1, 2, 9], 200))]
    data = rng.permutation(data + 1e-3 * rng.integers(2, size=data.shape))
    component_count, components = connected_components(cdist(data, data) < 0.01)
    groups = [np.flatnonzero(components == component) for component in range(component_count)]
    expected = [rows.tolist() for rows in groups if len(rows) > 1]
    actual = typicality.build(data, embedding="none").near_duplicates(0.02)
    assert sorted(rows.tolist() for rows in actual) == sorted(expected)


def test_picked_rows_train_better_classifier_than_random_rows(digits, base_index):
    def compute_accuracy(rows):
        nearest = ((digits[0][1400:, None] - digits[0][rows]) ** 2).sum(axis=2).argmin(axis=1)
        return (digits[1][rows][nearest] == digits[1][1400:]).mean()

    random_accuracies = [
        compute_accuracy(np.random.default_rng(seed).choice(1400, 20, replace=False)) for seed in range(20)
    ]
    assert compute_accuracy(base_index.pick(20)) > np.mean(random_accuracies) + 0.1
    assert np.array_equal(base_index.pick(20), typicality.build(digits[0][:1400]).pick(20))
    assert base_index.pick(1400).tolist() == list(range(1400))


def test_export_includes_ids_and_escapes_csv_formulas(tmp_path):
    ids = ["=1+1", "+x", "@a", "-2", "plain, é", "\tb"]
    index = typicality.build(np.eye(6), ["=A1", "b"] * 3, ids=ids)
    index.export(tmp_path / "a.csv")
    index.export(tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["'=1+1", "'+x", "'@a", "'-2", "plain, é", "'\tb"]
    assert (rows[0]["label"], float(rows[0]["density"])) == ("'=A1", index.density[0])
    frame = pd.read_parquet(tmp_path / "a.parquet")
    assert frame["id"].tolist() == ids
    assert np.flatnonzero(frame["high"]).tolist() == index.high.tolist()


@pytest.mark.parametrize("color", ["density", "split", "label"])
def test_plot_and_html_summary_escape_labels(color):
    index = typicality.build(np.eye(6), ["<b>", r"$\bad$"] * 3)
    axes = index.plot(color)
    axes.figure.canvas.draw()
    assert sorted(axes.collections[0].get_offsets().tolist()) == sorted(index.embedding.tolist())
    pyplot.close(axes.figure)
    assert "&lt;b&gt;" in index._repr_html_()


def test_overwrite_preserves_file_mode_and_rejects_fifo(base_index, tmp_path):
    (tmp_path / "private.csv").touch(0o600)
    base_index.export(tmp_path / "private.csv")
    assert (tmp_path / "private.csv").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(typicality.InputError, match="not a regular file"):
        base_index.save(tmp_path / "pipe")


def test_subset_info_has_its_own_class_fractions(digits):
    data, labels = digits
    subset = typicality.build(data, labels, embedding="none").subset(labels < 3)
    is_high = np.isin(np.arange(len(subset)), subset.high)
    expected = {str(label): is_high[subset.labels == label].mean() for label in range(3)}
    assert subset.info["classes"] == pytest.approx(expected, abs=1e-4)
