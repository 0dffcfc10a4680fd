"""The check that a dataset matches its index, and `Index.subset` and `Index.align`."""

import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ChainDataset, Subset, TensorDataset

import typicality
from samplers.factories import make_index
from typicality import InputError, StratifiedSampler
from typicality.torch import Loader

RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=300)
X = RNG.normal(Y[:, None], 1, (300, 4))
NAMES = np.array(["cat", "dog", "émeu"])[Y]
PATHS = np.array([f"{name}/{row}.png" for row, name in enumerate(NAMES)])
PERMUTATION = RNG.permutation(300)
SUBSET_ROWS = PERMUTATION[:200]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return lambda labels, **options: typicality.build(X, labels, store=store, quality="fast", **options)


@pytest.fixture(scope="module")
def index(build):
    return build(NAMES, ids=PATHS)


class FakeImageFolder:
    """Has the attributes of torchvision's ImageFolder."""

    def __init__(self, paths):
        self.root = Path("photos")
        self.samples = [(f"photos/{path}", 0) for path in paths]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        raise AssertionError("a check should not load images")


def create_loader(dataset, index, **options):
    return Loader(dataset, StratifiedSampler(index, 10), **options)


DATASETS = {
    "tensors": lambda rows: TensorDataset(torch.tensor(X[rows]), torch.tensor(Y[rows])),
    "recoded": lambda rows: list(zip(X[rows], 7 - 2.0 * Y[rows], strict=True)),
    "subsets": lambda rows: Subset(Subset(DATASETS["tensors"](PERMUTATION), np.argsort(PERMUTATION)), rows),
    "labels": lambda rows: datasets.Dataset.from_dict({"label": NAMES[rows]}),
    "ids": lambda rows: datasets.Dataset.from_dict({"id": PATHS[rows]}),
    "image directory": lambda rows: FakeImageFolder(PATHS[rows]),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_permuted_or_partial_dataset_raises_until_the_index_is_aligned(index, kind):
    make_dataset = DATASETS[kind]
    create_loader(make_dataset(np.arange(300)), index)
    with pytest.raises(InputError, match="does not line up"):
        create_loader(make_dataset(PERMUTATION), index)
    create_loader(make_dataset(PERMUTATION), index, check=False)
    create_loader(make_dataset(PERMUTATION), index.align(PATHS[PERMUTATION]))
    with pytest.raises(InputError, match="has 200 rows and the index has 300"):
        create_loader(make_dataset(SUBSET_ROWS), index, check=False)
    create_loader(make_dataset(SUBSET_ROWS), index.subset(SUBSET_ROWS))


@pytest.mark.parametrize(
    "labels",
    [np.arange(3000) // 3, np.arange(3000) % 500 // 499, RNG.normal(size=3000), np.arange(3000) // 1500],
)
def test_label_check_covers_many_classes_rare_classes_targets_and_sorted_data(labels):
    index = make_index(3000, labels=labels)
    create_loader(list(enumerate(3 * labels + 1)), index)
    with pytest.raises(InputError, match="have the labels"):
        create_loader(list(enumerate(np.roll(labels, 1501))), index)


def test_label_check_does_not_pad_names_to_the_longest():
    codes = np.arange(3000) // 3
    names = [f"class {code}" for code in range(999)] + ["x" * 50_000]
    index = typicality.Index("names", make_index(3000, labels=codes).arrays, {"label_names": names})
    dataset = list(enumerate(codes))
    tracemalloc.start()
    try:
        create_loader(dataset, index)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6  # padded names would take 200 MB
    with pytest.raises(InputError, match=r"have the labels.*'class "):
        create_loader(list(enumerate(np.roll(codes, 1501))), index)


def test_iterable_dataset_raises(index):
    with pytest.raises(InputError, match="map-style dataset"):
        create_loader(ChainDataset([]), index)


def test_pandas_objects_without_positional_indexing_raise(index):
    column = pd.Series(np.arange(len(index)))
    for dataset in (column.to_frame(), column[::-1]):
        with pytest.raises(InputError, match="is not row i"):
            create_loader(dataset, index)
    assert all(batch.equal(rows.indices) for batch, rows in create_loader(column, index))


def test_align_only_permutes_rows(index):
    aligned = index.align([Path(path) for path in PATHS[PERMUTATION]])
    for name in ("ids", "labels", "density", "embedding", "strata"):
        assert np.array_equal(getattr(aligned, name), getattr(index, name)[PERMUTATION])
    assert np.array_equal(PERMUTATION[aligned.order], index.order)
    assert np.array_equal(PERMUTATION[aligned.neighbours], index.neighbours[PERMUTATION])
    assert np.array_equal(np.sort(PERMUTATION[aligned.high]), index.high)


def test_subset_is_a_complete_index_of_its_rows(index, tmp_path):
    subset = index.subset(torch.tensor(SUBSET_ROWS))
    assert np.array_equal(subset.ids, PATHS[SUBSET_ROWS])
    assert sorted(subset.order) == sorted([*subset.high, *subset.low]) == list(range(200))
    assert len(subset.high) == 100
    assert subset.density[subset.high].min() >= subset.density[subset.low].max()
    for row, neighbours in enumerate(subset.neighbours):
        remaining = [other for other in index.neighbours[SUBSET_ROWS[row]] if other in SUBSET_ROWS]
        assert SUBSET_ROWS[neighbours].tolist() == remaining + [SUBSET_ROWS[row]] * (
            len(neighbours) - len(remaining)
        )
    subset.save(tmp_path / "part")
    assert typicality.Index.load(tmp_path / "part").digest == subset.digest
    assert index.subset(Y == 1).digest == index.subset(np.flatnonzero(Y == 1)).digest


@pytest.mark.parametrize("options", [{}, {"per_class": True}])
@pytest.mark.parametrize(("labels", "other"), [(Y, 2 - Y), (NAMES, "ant")])
def test_subset_ignores_labels_of_other_rows(build, labels, other, options):
    changed = np.where(np.isin(np.arange(300), SUBSET_ROWS), labels, other)
    original, relabelled = build(labels, **options), build(changed, **options)
    assert not np.array_equal(original.agreement[SUBSET_ROWS], relabelled.agreement[SUBSET_ROWS])
    assert original.subset(SUBSET_ROWS).digest == relabelled.subset(SUBSET_ROWS).digest


def test_subset_ignores_targets_of_other_rows(build):
    changed = np.where(np.isin(np.arange(300), SUBSET_ROWS), X[:, 0], 50 * X[:, 1])
    assert build(X[:, 0]).subset(SUBSET_ROWS).digest == build(changed).subset(SUBSET_ROWS).digest


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "at least 2"),
        ([1, 300], "not 300"),
        ([-1, 1], "not -1"),
        ([4, 4], "row 4"),
        ([0.5, 1], "row indices"),
    ],
)
def test_invalid_subset_rows_raise(index, rows, message):
    with pytest.raises(InputError, match=message):
        index.subset(rows)


def test_invalid_align_keys_raise(index):
    with pytest.raises(InputError, match="1 of the keys, such as 'zebra'"):
        index.align([PATHS[0], "zebra"])
    with pytest.raises(InputError, match="more than once"):
        index.align(PATHS[[0, 1, 0]])
    with pytest.raises(InputError, match="build it with ids="):
        make_index().align(range(200))
