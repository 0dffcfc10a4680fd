"""label_forms.zip has a store of indexes with input version 1, and a saved index of each form of labels."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import typicality

ROWS = np.arange(30)
DATA = np.column_stack([np.sin(ROWS), np.cos(3 * ROWS)]).round(3)
CLASSES = ROWS % 3
# Version 1 read these in ways that a new build does not. Each has its `labels` argument.
VERSION_1_INPUTS = {
    "class-label": (
        datasets.Dataset.from_dict({"x": DATA, "idx": ROWS, "label": CLASSES - 1}).cast_column(
            "label", datasets.ClassLabel(names=["a", "b"])
        ),
        "label",
    ),
    "codes": (pd.DataFrame({"x": DATA[:, 0], "code": ["01", "1", "2"] * 10}), "code"),
    "prices": (DATA, 1000 + 37 * ROWS),
    "float-classes": (DATA, CLASSES.astype(float)),
    "one-hot-items": (torch.utils.data.TensorDataset(torch.tensor(DATA), torch.eye(3)[CLASSES]), None),
    "long-items": (torch.utils.data.TensorDataset(*map(torch.tensor, (DATA, -DATA, CLASSES))), None),
}
# The labels of the first three rows repeat. Each form has its `task` argument.
SAVED_LABELS = {
    "names": (["b", None, "a"], "classification", ["b", None, "a"]),
    "integers": ([-1, None, 1], "classification", [-1, np.nan, 1]),
    "ratings": ([1, None, 5], "regression", [1, np.nan, 5]),
    "probabilities": ([[0.25, 0.75], None, [1, 0]], "classification", [[0.25, 0.75], [np.nan] * 2, [1, 0]]),
    "sets": ([["a", "b"], None, []], "multilabel", [[1, 1], [-1, -1], [0, 0]]),
}


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("label_forms")
    shutil.unpack_archive(Path(__file__).with_name("label_forms.zip"), directory)
    return directory


@pytest.mark.parametrize("name", VERSION_1_INPUTS)
def test_version_1_index_reads_its_own_rows_as_its_build_did(sample_directory, name):
    store = sample_directory / "store"
    index = typicality.fetch(name, store=store)
    extended = typicality.extend(index, *VERSION_1_INPUTS[name], store=store)
    assert (len(extended), extended.info["distinct"]) == (60, index.info["distinct"])
    assert extended.task == index.task
    if index.labels is not None:
        assert extended.labels.tolist() == index.labels.tolist() * 2


@pytest.mark.parametrize("name", SAVED_LABELS)
def test_saved_index_has_its_task_and_labels(sample_directory, name):
    _, task, expected = SAVED_LABELS[name]
    index = typicality.Index.load(sample_directory / f"{name}.index")
    assert index.task == task
    np.testing.assert_equal(index.labels.tolist(), expected * 10)
