"""Only missing or invalid stored bytes are corruption, and no failed read deletes anything."""

import errno
import hashlib
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import typicality
from typicality.client.cache import IndexCache
from typicality_service.store.array_store import ArrayStore
from typicality_service.store.backends.local import LocalObjectStore
from typicality_service.store.garbage_collection import collect_garbage
from typicality_service.store.store import Store, open_object_store

DATA = np.random.default_rng(0).normal(size=(150, 4))
FAILURES = [MemoryError(), RuntimeError("can't start new thread"), ValueError(), OSError(errno.EIO, "I/O")]


@pytest.fixture
def store(tmp_path):
    return Store(open_object_store(tmp_path))


def build_index(store, **options):
    return typicality.build(DATA, store=store.object_store.location, embedding="none", name="prod", **options)


def list_entry_files(store):
    keys = store.object_store.list_modification_times("default")
    return {key for key in keys if not key.endswith("/used")}


def corrupt_density(store):
    (chunk,) = store.object_store.root.glob("default/indexes/*/*/density/c/0")
    chunk.write_bytes(bytes(chunk.stat().st_size))


def run_before_next_read(monkeypatch, action):
    original = ArrayStore.read_array

    def read_array(*arguments):
        monkeypatch.setattr(ArrayStore, "read_array", original)
        action()
        return original(*arguments)

    monkeypatch.setattr(ArrayStore, "read_array", read_array)


@pytest.mark.parametrize("failure", FAILURES, ids=repr)
@pytest.mark.parametrize(
    ("pattern", "operation"),
    [
        ("indexes/*/*/*/c/**", lambda store, _: build_index(store)),
        ("indexes/*.json", lambda store, _: build_index(store)),
        ("stages/*/*/*/c/**", lambda store, _: build_index(store, gamma=0.3)),
        ("stages/*/*/*/c/**", lambda store, index: store.load_pinned_stage(index, "reduce")),
        ("indexes/*.json", lambda store, _: collect_garbage(store.object_store, -1000)),
    ],
)
def test_failed_read_deletes_nothing(store, monkeypatch, failure, pattern, operation):
    index = build_index(store)
    expected = list_entry_files(store)
    read_bytes = Path.read_bytes

    def fail_matching(path):
        if path.full_match(f"/**/default/{pattern}"):
            raise failure
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail_matching)
        with pytest.raises(typicality.ServiceError if isinstance(failure, OSError) else type(failure)):
            operation(store, index)
    assert list_entry_files(store) >= expected
    assert store.load_index("prod").digest == index.digest


def test_unreadable_directory_is_not_listed_as_empty(store, monkeypatch):
    index = build_index(store)
    scandir = os.scandir

    def fail_on_indexes(path):
        if str(path).rstrip("/").endswith("default/indexes"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", fail_on_indexes)
        for operation in (
            lambda: collect_garbage(store.object_store, -1000),
            lambda: store.object_store.list_modification_times("default"),
        ):
            with pytest.raises(typicality.ServiceError, match="open files"):
                operation()
    assert len(store.load_pinned_stage(index, "reduce")["point"]) == len(DATA)


def test_repair_replaces_index_only_on_commit(store):
    index = build_index(store)
    corrupt_density(store)
    expected = list_entry_files(store)

    def interrupt(stage, _):
        if stage == "store":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_index(store, progress=interrupt)
    assert list_entry_files(store) == expected
    assert np.array_equal(store.indexes.read_array(store.load_manifest("prod"), "high"), index.high)

    typicality.build(DATA, store=store.object_store.location, embedding="none")
    assert store.load_index("prod").digest == index.digest
    assert len(list_entry_files(store)) == len(expected)


def test_delete_during_read_raises_not_found(store, monkeypatch):
    index = build_index(store)
    manifest = store.load_manifest("prod")
    run_before_next_read(monkeypatch, lambda: store.delete("prod"))
    with pytest.raises(typicality.NotFoundError):
        store.load_index("prod")
    with pytest.raises(typicality.NotFoundError):
        store.indexes.read_array(manifest, "density")
    collect_garbage(store.object_store, -1000)
    with pytest.raises(typicality.NotFoundError):
        store.load_pinned_stage(index, "reduce")


def test_repair_during_read_returns_repaired_index(store, monkeypatch):
    index = build_index(store)
    corrupt_density(store)
    run_before_next_read(monkeypatch, lambda: build_index(store))
    assert store.load_index("prod").digest == index.digest


def test_stage_deleted_during_read_is_recomputed(store, monkeypatch, tmp_path):
    build_index(store)
    run_before_next_read(monkeypatch, lambda: shutil.rmtree(tmp_path / "default/stages"))
    assert len(build_index(store, gamma=0.3).high) == 45


@pytest.mark.parametrize("seed", range(20))
def test_chunk_reader_matches_zarr_and_detects_truncation(store, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("typicality_service.store.array_store.CHUNK_BYTES", int(rng.integers(50, 500)))
    shape = (int(rng.integers(1, 60)), *rng.integers(1, 4, size=seed % 3).tolist())
    array = rng.integers(100, size=shape).astype(rng.choice(["?", "u1", "f2", ">i4", "f8"]))
    manifest = store.stages.save_arrays("key", {"full": array, "empty": array[:0]}, {})
    directory = store.object_store.root / store.stages.prefix / manifest["group"]
    assert np.array_equal(zarr.open_array(directory / "full", mode="r")[...], array)
    assert np.array_equal(store.stages.read_array(manifest, "full"), array)
    assert store.stages.read_array(manifest, "empty").shape == (0, *shape[1:])

    chunk = rng.choice(sorted(path for path in directory.glob("full/c/**") if path.is_file()))
    os.truncate(chunk, rng.integers(chunk.stat().st_size))
    with pytest.raises(typicality.CorruptError):
        store.stages.read_array(manifest, "full")


@pytest.mark.parametrize(
    ("deleted_prefix", "expected_error", "is_kept"),
    [
        ("_drafts", typicality.ServiceError, True),
        ("default/uploads", typicality.NotFoundError, False),
    ],
)
def test_upload_is_corrupt_only_if_its_data_is(store, monkeypatch, deleted_prefix, expected_error, is_kept):
    id = f"{hashlib.sha256(b'a,b').hexdigest()}.csv"
    get_file = LocalObjectStore.get_file
    with store.object_store.temporary_path() as path:
        path.write_bytes(b"a,b")
        store.uploads.add(path, {"id": id})

    def delete_and_get_file(object_store, *arguments):
        shutil.rmtree(object_store.root / deleted_prefix)
        get_file(object_store, *arguments)

    monkeypatch.setattr(LocalObjectStore, "get_file", delete_and_get_file)
    with pytest.raises(expected_error), store.uploads.open_upload(id):
        pass
    assert bool(store.object_store.list_modification_times("default/uploads")) == is_kept


@pytest.mark.parametrize("successful_reads", [0, 5])
@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(MemoryError(), MemoryError), (OSError(errno.EIO, "I/O"), typicality.InputError)],
)
def test_failed_load_is_not_corruption(
    store, tmp_path, monkeypatch, successful_reads, failure, expected_error
):
    index = build_index(store)
    cache = IndexCache(tmp_path / "cache")
    cache.get_or_download("key", ["request"], lambda: index)
    path = cache.lookup_path("request")
    remaining_reads = iter(range(successful_reads))
    content = path.read_bytes()

    class FailingFile(io.BytesIO):
        def read(self, *arguments):
            if next(remaining_reads, None) is None:
                raise failure
            return super().read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda *_: FailingFile(content))
        with pytest.raises(expected_error):
            typicality.Index.load(path)
    assert cache.get_or_download("key", [], pytest.fail).digest == index.digest
