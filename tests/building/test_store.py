"""Stage caching, repair of corrupt entries, index names and saved indexes."""

import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import typicality
from typicality.request.build_request import open_build_request
from typicality_service.building.builder import Builder
from typicality_service.limits import Limits
from typicality_service.store.store import Store, open_object_store

DATA = np.random.default_rng(0).normal(size=(150, 4))


def build_and_record_stages(store, data=DATA, **options):
    reported_stages = set()
    index = typicality.build(
        data, store=store, progress=lambda stage, _: reported_stages.add(stage), **options
    )
    return index, reported_stages - {"read", "store", "waiting"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"data": np.asfortranarray(DATA).astype(">f8")}, set()),
        ({"gamma": 0.2}, set()),
        ({"labels": np.arange(150) % 2}, {"reference"}),
        ({"density": "knn"}, set()),
        ({"bandwidth": 0.2}, {"density"}),
        ({"perplexity": 29.9}, {"embed", "density"}),
        ({"seed": 1}, {"neighbours", "embed", "density", "order"}),
    ],
)
def test_change_reruns_only_dependent_stages(tmp_path, change, expected):
    build_and_record_stages(tmp_path / "warm")
    index, stages = build_and_record_stages(tmp_path / "warm", **change)
    assert stages == expected
    assert index.digest == build_and_record_stages(tmp_path / "cold", **change)[0].digest


def test_stored_index_is_standard_zarr_group(tmp_path):
    index = typicality.build(DATA, ["a", "é"] * 75, store=tmp_path)
    manifest = json.loads((tmp_path / f"default/indexes/{index.id}.json").read_text())
    group = zarr.open_group(tmp_path / "default/indexes" / manifest["group"], mode="r")
    assert (manifest["format"], group.metadata.zarr_format) == (1, 3)
    assert np.array_equal(group["embedding"][:], index.embedding)
    assert Store(open_object_store(tmp_path)).load_index(index.id).labels.tolist() == ["a", "é"] * 75


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt_file", [flip_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["*/*/density/c/0", "*/*/embedding/c/0/0", "*.json"])
def test_corruption_is_detected_and_next_build_repairs_it(tmp_path, corrupt_file, pattern):
    index = typicality.build(DATA, store=tmp_path)
    for path in [*tmp_path.glob(f"default/indexes/{pattern}"), *tmp_path.glob(f"default/stages/{pattern}")]:
        corrupt_file(path)
    store = Store(open_object_store(tmp_path))
    with pytest.raises((typicality.CorruptError, typicality.NotFoundError)):
        store.load_index(index.id)
    assert typicality.build(DATA, store=tmp_path).digest == store.load_index(index.id).digest == index.digest


def test_index_loads_without_its_stages(tmp_path):
    index = typicality.build(DATA, store=tmp_path)
    shutil.rmtree(tmp_path / "default/stages")
    assert Store(open_object_store(tmp_path)).load_index(index.id).digest == index.digest


def test_interrupted_build_stores_no_index_and_resumes(tmp_path):
    def interrupt(stage, fraction):
        if stage == "embed" and fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        typicality.build(DATA, store=tmp_path, progress=interrupt)
    assert Store(open_object_store(tmp_path)).list_summaries() == []
    assert build_and_record_stages(tmp_path)[1] == {"embed", "density", "order"}


def test_concurrent_identical_builds_run_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(build_and_record_stages, [tmp_path] * 4))
    assert sum("embed" in stages for _, stages in results) == 1
    assert len({index.digest for index, _ in results}) == 1


def test_reassigning_name_to_other_data_requires_overwrite(tmp_path):
    store = Store(open_object_store(tmp_path))
    typicality.build(DATA, store=tmp_path, name="set")
    same_data_index = typicality.build(DATA, store=tmp_path, name="set", gamma=0.3)
    with pytest.raises(typicality.ConflictError, match="overwrite"):
        typicality.build(DATA[1:], store=tmp_path, name="set")
    assert store.load_index("set").id == same_data_index.id
    overwritten = typicality.build(DATA[1:], store=tmp_path, name="set", overwrite=True)
    assert store.load_index("set").id == overwritten.id


def test_name_refers_to_result_of_latest_request(tmp_path, monkeypatch):
    store = Store(open_object_store(tmp_path))
    later_indexes = []
    options = {"store": tmp_path, "name": "set", "overwrite": True}

    def run_later_build(stage, _):
        if stage == "store" and not later_indexes:
            later_indexes.append(typicality.build(DATA[1:], **options))

    typicality.build(DATA, progress=run_later_build, **options)
    assert store.load_index("set").id == later_indexes[0].id
    # Simulate a clock that is behind.
    monkeypatch.setattr("typicality_service.store.names.time", SimpleNamespace(time_ns=lambda: 0))
    assert typicality.build(DATA, **options).id == store.load_index("set").id


def test_queued_job_does_not_override_later_request(tmp_path):
    store = Store(open_object_store(tmp_path))
    sequence_number = store.names.next_sequence_number("set")
    later_index = typicality.build(DATA[1:], store=tmp_path, name="set")
    with open_build_request(DATA, None, {"name": "set", "overwrite": True}) as request:
        Builder(store, lambda *_: None, Limits()).build(request, sequence_number)
    assert store.load_index("set").id == later_index.id


def test_deleting_one_of_two_names_keeps_the_index(tmp_path):
    store = Store(open_object_store(tmp_path))
    for name in ("ours", "theirs"):
        index = typicality.build(DATA, store=tmp_path, name=name)
    store.delete("ours")
    assert store.load_index("theirs").id == index.id
    store.delete("theirs")
    assert store.list_summaries() == []


def test_save_and_load_round_trip_and_detect_corruption(tmp_path):
    index = typicality.build(DATA, np.linspace(0, 1, 150), ids=[f"ü/{row}.png" for row in range(150)])
    index.save(tmp_path / "index")
    loaded = typicality.Index.load(tmp_path / "index")
    assert (loaded.id, loaded.digest, loaded.info) == (index.id, index.digest, index.info)
    assert loaded.ids[149] == "ü/149.png"
    flip_bit(tmp_path / "index")
    with pytest.raises(typicality.CorruptError):
        typicality.Index.load(tmp_path / "index")


def test_build_releases_input_without_garbage_collection(tmp_path):
    data = np.random.default_rng(0).normal(size=(100, 3))
    typicality.build(data, store=tmp_path / "first")  # compiling keeps frames alive
    data_reference = weakref.ref(data)
    gc.disable()
    try:
        typicality.build(data, store=tmp_path / "second")
        del data
        assert data_reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_large_memory_map_keeps_its_modifications(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("typicality.core.arrays.LARGE_BYTES", 0)
    data = np.random.default_rng(0).normal(size=(600, 3))
    np.save(tmp_path / "zeros.npy", np.zeros_like(data))
    mapped = np.load(tmp_path / "zeros.npy", mode)
    mapped[:] = data
    assert typicality.build(mapped, embedding="none").id == typicality.build(data, embedding="none").id
