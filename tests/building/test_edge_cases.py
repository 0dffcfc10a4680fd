"""Builds from invalid, degenerate and unusually typed arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import references
import typicality

RNG = np.random.default_rng(0)
DATA = RNG.integers(0, 200, (120, 5)).astype(np.float64)


def make_data_containing(value):
    data = DATA.copy()
    data[[3, 17], 1] = value
    return data


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        (np.zeros((5, 0)), {}, "empty"),
        (DATA[:1], {}, "at least 2 rows"),
        (7, {}, "array of rows"),
        (None, {}, "array of rows"),
        ([[1, 2], [3]], {}, "ragged"),
        (make_data_containing(np.nan), {}, "rows 3, 17"),
        (make_data_containing(-np.inf), {}, "rows 3, 17"),
        (DATA.astype(complex), {}, "real numbers"),
        (np.ma.masked_less(DATA, 9), {}, "masked"),
        ("absent.npy", {}, "no such file"),
        (DATA, {"labels": np.arange(119)}, "119 labels for 120 rows"),
        (DATA, {"labels": np.zeros((120, 2, 2))}, "one value or vector per row"),
        (DATA, {"ids": [None] + [1] * 119}, "missing.* row 0"),
        (DATA, {"labels": "target"}, "name a column"),
        (DATA, {"ids": np.arange(3)}, "3 ids for 120 rows"),
        (DATA, {"gamma": 1}, "gamma must be"),
        (DATA, {"gamma": float("nan")}, "gamma must be"),
        (DATA, {"perplexity": 0}, "perplexity must be"),
        (DATA, {"seed": -1}, "seed must be"),
        (DATA, {"embedding": "pca"}, "embedding must be one of"),
        (DATA, {"per_class": True}, "needs labels that are classes"),
        (DATA, {"gama": 0.3}, "unknown parameter gama"),
        (DATA, {"name": "../up"}, "a name is"),
    ],
)
def test_invalid_input_raises_and_stores_nothing(tmp_path, data, options, message):
    with pytest.raises(typicality.InputError, match=message):
        typicality.build(data, store=tmp_path, **options)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "data",
    [
        DATA.astype(np.float16),
        DATA.astype(np.uint8),
        DATA.astype(">f4"),
        DATA.astype(">i2"),
        np.asfortranarray(DATA),
        np.repeat(DATA, 2, axis=0)[::2],
        DATA.tolist(),
        torch.tensor(DATA, requires_grad=True),
        torch.tensor(DATA).bfloat16(),
        DATA + 1e6,
        np.column_stack([DATA, np.zeros(120)]),
    ],
)
def test_other_dtypes_and_layouts_give_equivalent_embedding(data):
    expected = typicality.build(DATA)
    actual = typicality.build(data)
    assert np.array_equal(actual.neighbours, expected.neighbours)
    embedded_neighbours = [
        references.find_nearest_neighbours(index.embedding, 5)[0] for index in (actual, expected)
    ]
    assert references.compute_overlap(*embedded_neighbours) > 0.7


@pytest.mark.parametrize("magnitude", [1e3, 1e12, 1e300])
@pytest.mark.parametrize("column_count", [5, 100])
def test_extreme_outlier_has_lowest_density_and_preserves_clusters(magnitude, column_count):
    labels = np.arange(300) % 3
    data = 6 * np.eye(column_count)[labels] + RNG.normal(size=(300, column_count)) * 0.3
    data[7] = magnitude
    index = typicality.build(data, density="knn")
    assert index.least_typical(1) == [7]
    neighbours = references.find_nearest_neighbours(index.embedding, 5)[0]
    assert (labels[neighbours] == labels[:, None]).mean() > 0.97


def assert_valid_index(index, row_count):
    assert index.embedding.shape == (row_count, 2)
    assert np.isfinite(index.embedding).all()
    assert (index.density > 0).all()
    assert len(index.high)
    assert len(index.low)
    assert sorted([*index.high, *index.low]) == sorted(index.order) == list(range(row_count))
    for row, neighbours in enumerate(index.neighbours):
        assert len({*neighbours} - {row}) == min(15, row_count - 1)


@pytest.mark.parametrize(
    "data",
    [
        DATA[:2],
        DATA[:3],
        DATA[:4],
        DATA[:, :1],
        DATA[:, 0],
        DATA > 99,
        np.ones((50, 4)),
        np.zeros((9, 100)),
        DATA.reshape(-1, 2, 2, 3),
    ],
)
@pytest.mark.parametrize("params", [{}, {"density": "knn", "metric": "cosine"}])
def test_degenerate_shapes_give_valid_index(data, params):
    assert_valid_index(typicality.build(data, **params), len(data))


@pytest.mark.timeout(1200)  # umap-learn compiles on first use, which a busy machine slows to many minutes
@pytest.mark.parametrize("embedding", ["opentsne", "umap"])
@pytest.mark.parametrize("row_count", [3, 5])
def test_external_embeddings_accept_few_rows(embedding, row_count):
    assert_valid_index(typicality.build(DATA[:row_count], embedding=embedding, quality="fast"), row_count)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    arrays(
        np.float64,
        array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=70),
        elements=st.floats(-1e200, 1e200),
    )
)
def test_any_finite_array_gives_valid_index(data):
    index = typicality.build(data, quality="fast")
    assert_valid_index(index, len(data))
    _, first_rows, inverse = np.unique(data, axis=0, return_index=True, return_inverse=True)
    assert np.array_equal(index.embedding, index.embedding[first_rows[inverse]])
