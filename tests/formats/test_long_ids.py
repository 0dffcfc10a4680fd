"""Both stored forms of ids open with the digest that they were written with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import typicality

IDS = ["é" * 500, *(f"k{row}" for row in range(1, 40))]


@pytest.mark.parametrize(("form", "array_name"), [("padded", "ids"), ("terminated", "ids_utf8")])
def test_index_with_one_long_id_loads_aligns_and_extends(tmp_path, form, array_name):
    shutil.unpack_archive(Path(__file__).with_name("long_ids.zip"), tmp_path)
    directory = tmp_path / form
    store = directory / "store"
    expected = json.loads((directory / "expected.json").read_text())
    for index in (typicality.fetch("sample", store=store), typicality.Index.load(directory / "saved.index")):
        assert array_name in index.arrays
        assert index.digest == expected["digest"]
        assert (index.ids.tolist(), index.labels[:3].tolist()) == (IDS, ["y" * 500, "b", "a"])
        assert index.align([IDS[row] for row in (5, 0, 7, 9)]).digest == expected["subset_digest"]
    extended = typicality.extend(index, np.zeros((1, 2)), ["a"], ids=["new"], store=store)
    assert extended.ids.tolist() == [*IDS, "new"]


def test_rebuild_can_reuse_name_of_padded_index(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("long_ids.zip"), tmp_path)
    store = tmp_path / "padded/store"
    data = np.random.default_rng(0).normal(size=(40, 2))
    labels = ["y" * 500, *("ab"[row % 2] for row in range(1, 40))]
    index = typicality.build(data, labels, ids=IDS, embedding="none", store=store, name="sample")
    assert typicality.fetch("sample", store=store).digest == index.digest
