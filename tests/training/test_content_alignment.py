"""Without keys, row content shows whether a dataset is in its index's order."""

import random

import datasets
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import Subset

import typicality
from training import text
from training.jobs.with_trainer import fit
from typicality import InputError, StratifiedSampler
from typicality.torch import Loader, compare, diagnose

X, Y = (array[:600] for array in load_digits(return_X_y=True))
ROWS = np.arange(len(X))
RNG = np.random.default_rng(0)
SHUFFLED = RNG.permutation(ROWS)
TOKENS = [np.flatnonzero(row > 8).tolist() for row in X]
TEXTS = [" ".join(f"w{token}" for token in tokens) for tokens in TOKENS]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return lambda *args, **options: typicality.build(*args, store=store, embedding="none", **options)


class TransformedDataset:
    def __init__(self, transform, rows=ROWS):
        self.transform = transform
        self.rows = rows
        self.load_count = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        self.load_count += 1
        return self.transform(self.rows[row])


def create_loader(dataset, index):
    return Loader(dataset, StratifiedSampler(index, 10))


def shuffle_within_classes(seed):
    shuffled = np.random.default_rng(seed).permutation(ROWS)
    rows = np.empty_like(ROWS)
    rows[np.argsort(Y, kind="stable")] = shuffled[np.argsort(Y[shuffled], kind="stable")]
    return rows


TRANSFORMS = {
    "normalized": lambda row: (torch.tensor((X[row] - X.mean(0)) / (X.std(0) + 1)).bfloat16(), Y[row]),
    "noisy": lambda row: {"pixels": torch.tensor(X[row]) + 2 * torch.randn(64), "label": Y[row]},
    "image": lambda row: (Image.fromarray(np.uint8(X[row].reshape(8, 8))), Y[row]),
    "columns": lambda row: {f"pixel{i}": value for i, value in enumerate(X[row])} | {"label": Y[row]},
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_shuffle_within_classes_raises_and_aligned_dataset_passes(build, name):
    index = build(X, Y)
    for seed in range(3):
        dataset = TransformedDataset(TRANSFORMS[name], shuffle_within_classes(seed))
        create_loader(dataset, index.subset(dataset.rows))
        assert dataset.load_count < 300
    with pytest.raises(InputError, match=r"no more alike.*index\.align"):
        create_loader(dataset, index)


@pytest.mark.parametrize(
    "transform",
    [
        lambda row: {"input_ids": TOKENS[row], "attention_mask": [1] * len(TOKENS[row])},
        lambda row: {"messages": [{"role": "user", "content": TEXTS[row]}]},
    ],
)
def test_shuffled_text_raises_without_labels(build, transform):
    index = build(TEXTS, encoder="tfidf")
    create_loader(TransformedDataset(transform), index)
    with pytest.raises(InputError, match="no more alike"):
        create_loader(TransformedDataset(transform, SHUFFLED), index)


def test_recorded_shuffle_raises_for_an_index_of_embeddings(build, tmp_path):
    index = build(X @ RNG.normal(size=(64, 70)))
    dataset = datasets.Dataset.from_dict({"input_ids": TOKENS, "labels": TOKENS})
    create_loader(dataset, index)
    create_loader(dataset.select(SHUFFLED), index.subset(SHUFFLED))
    with pytest.raises(InputError, match="before the dataset was shuffled"):
        create_loader(Subset(dataset, SHUFFLED), index)
    with pytest.raises(InputError, match="before the dataset was shuffled"):
        fit(tmp_path, StratifiedSampler(index, text.BATCH_SIZE), data=dataset.shuffle(seed=0))


@pytest.mark.parametrize(
    "transform",
    [
        int,
        lambda row: (int(row), 0),
        lambda row: {"input_ids": TOKENS[row * 7 % 600], "metadata": None},
        lambda row: torch.tensor(X[row]) + 1000 * torch.randn(64),
    ],
    ids=["row indices", "pairs", "not the indexed content", "augmented beyond recognition"],
)
def test_inconclusive_content_passes(build, transform):
    dataset = Subset(TransformedDataset(transform), SHUFFLED)
    assert len(create_loader(dataset, build(X).subset(SHUFFLED))) == 60


def test_check_leaves_global_random_states_unchanged(build):
    def draw_random_values(_=None):
        return [random.random(), np.random.rand(), torch.rand(1).item()]  # noqa: NPY002

    index = build(X, Y)
    draws = []
    for is_checked in (False, True):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        dataset = TransformedDataset(lambda row: (X[row] + sum(draw_random_values()), Y[row]))
        Loader(dataset, StratifiedSampler(index, 10), check=is_checked)
        draws.append(draw_random_values())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("function", [compare, diagnose])
@pytest.mark.parametrize("rows", [SHUFFLED, shuffle_within_classes(0)], ids=["labels", "content"])
def test_compare_and_diagnose_check_alignment(build, function, rows):
    dataset = np.float32(X[rows]), Y[rows]
    index = build(X, Y)
    arguments = torch.nn.Linear(64, 10), torch.nn.CrossEntropyLoss(reduction="none"), dataset, index
    if function is compare:
        options = {"validation": dataset, "steps": 1, "rates": [0.1], "samplers": {"s": StratifiedSampler}}
    else:
        options = {"batches": 2, "samplers": {"s": StratifiedSampler(index, 10)}}
    with pytest.raises(InputError, match="does not line up"):
        function(*arguments, **options)
    assert list(function(*arguments, **options, check=False).samplers) == ["s"]


def test_timms_natural_sort_order_raises_until_the_index_is_aligned(build, tmp_path):
    for row in range(24):
        directory = tmp_path / "ab"[row % 2]
        directory.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(X[row].reshape(8, 8))).save(directory / f"{row}.png")
    index = build(tmp_path, encoder="pixels")
    dataset = timm.data.ImageDataset(str(tmp_path))
    with pytest.raises(InputError, match=r"index\.align"):
        create_loader(dataset, index)
    assert create_loader(dataset, index.align(dataset.filenames())).sampler.index.ids[1] == "a/2.png"
