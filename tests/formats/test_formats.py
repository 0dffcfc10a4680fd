"""The sample of each format version opens completely."""

import json
import shutil
from pathlib import Path

import pytest

import typicality
from typicality.index.serialization import FILE_FORMAT
from typicality_service.store.array_store import FORMAT
from typicality_service.store.store import open_object_store
from typicality_service.store.tokens import TokenStore


@pytest.fixture(params=range(1, max(FORMAT, FILE_FORMAT) + 1))
def sample(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def test_store_opens_with_its_index_stages_and_token(sample, tmp_path):
    store = tmp_path / "store"
    table = tmp_path / "table.csv"
    index = typicality.fetch("sample", store=store)
    assert index.digest == sample["digest"]
    assert (index.ids[3], index.labels[3]) == ("k3", "b")
    assert typicality.place(index, table, store=store).neighbours[:, 0].tolist() == list(range(40))
    assert TokenStore(open_object_store(store)).authenticate("typ_sample_" + "0" * 48)["write"] is False


def test_saved_index_loads_and_sampler_states_resume(sample, tmp_path):
    index = typicality.Index.load(tmp_path / "saved.index")
    assert index.digest == sample["digest"]
    for name, saved in sample["samplers"].items():
        sampler = getattr(typicality, name)(index, 5, **saved["options"])
        sampler.load_state_dict(saved["state"])
        assert next(sampler.batches()).indices.tolist() == saved["next"]
