"""Windows's file rules. Other platforms emulate them, and on Windows the real ones apply."""

import errno
import io
import os
import tarfile
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import typicality
from typicality import ReadOptions
from typicality.core import filesystem
from typicality_service.inputs import remote
from typicality_service.inputs.readers.archive import extract_archive
from typicality_service.inputs.readers.delimited import read_delimited
from typicality_service.inputs.remote import check_url_allowed
from typicality_service.jobs import credentials
from typicality_service.limits import Limits
from typicality_service.store.backends.local import LocalObjectStore
from typicality_service.store.backends.s3 import S3ObjectStore
from typicality_service.store.tokens import TokenStore

ROWS = np.random.default_rng(0).normal(size=(40, 3))


def check_not_in_use(path, dir_fd=None):
    """Raise PermissionError if this process has the file at `path` open or mapped."""
    path = Path(os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else "", path).resolve()  # noqa: PTH115
    mappings = Path("/proc/self/maps").read_text()
    if f" {path}\n" in mappings or str(path) in {file.path for file in psutil.Process().open_files()}:
        raise PermissionError(errno.EACCES, "the file is in use", str(path))


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    if os.name == "nt":
        return
    import fcntl

    real_fsync, real_replace, real_unlink, real_open = os.fsync, os.replace, os.unlink, io.open

    def fsync_file(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_fsync(descriptor)

    def replace_file(source, target):
        check_not_in_use(source)
        check_not_in_use(target)
        real_replace(source, target)

    def unlink_file(path, *, dir_fd=None):
        check_not_in_use(path, dir_fd)
        real_unlink(path, dir_fd=dir_fd)

    def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
        if "b" not in mode:
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = "\r\n" if newline is None and "w" in mode else newline
        return real_open(file, mode, buffering, encoding, errors, newline, **options)

    monkeypatch.setattr(os, "fsync", fsync_file)
    monkeypatch.setattr(os, "replace", replace_file)
    monkeypatch.setattr(os, "unlink", unlink_file)
    monkeypatch.setattr(io, "open", open_file)
    for module in (filesystem, credentials):
        monkeypatch.setattr(module, "IS_WINDOWS", True)


def test_index_is_built_saved_fetched_and_overwritten(tmp_path):
    index = typicality.build(ROWS, name="rows", store=tmp_path / "store")
    assert typicality.fetch("rows", store=tmp_path / "store").digest == index.digest
    for _ in range(2):
        index.save(tmp_path / "index.npz")
    assert typicality.Index.load(tmp_path / "index.npz").digest == index.digest


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_mapped_scratch_files_are_deleted_after_the_build(tmp_path, monkeypatch, suffix):
    for name in ("temporary", "shards"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for shard_index, shard in enumerate(np.split(ROWS, 2)):
        path = tmp_path / f"shards/{shard_index}.{suffix}"
        if suffix == "npy":
            np.save(path, shard)
        else:
            pq.write_table(pa.table(list(shard.T), names=list("abc")), path)
    store = LocalObjectStore(tmp_path / "store")
    assert len(typicality.build(sorted(tmp_path.glob("shards/*")), store=store.location)) == len(ROWS)
    store.write_json("next.json", {})
    assert [*(tmp_path / "temporary").iterdir(), *store.temporary_directory.iterdir()] == []


@pytest.mark.parametrize("operation", ["write", "delete"])
def test_store_waits_for_a_reader_to_close_the_record(tmp_path, monkeypatch, operation):
    store = LocalObjectStore(tmp_path)
    store.write_json("job.json", "queued")

    def change_record():
        return store.write_json("job.json", "done") if operation == "write" else store.delete("job.json")

    with (tmp_path / "job.json").open("rb") as reader:
        monkeypatch.setattr(filesystem, "SHARING_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(typicality.ServiceError):
            change_record()
        assert store.read_json("job.json") == "queued"

        monkeypatch.setattr(filesystem, "SHARING_TIMEOUT_SECONDS", 120)
        threading.Timer(0.1, reader.close).start()
        change_record()
    assert store.read_json("job.json") == ("done" if operation == "write" else None)


@pytest.mark.parametrize("padding", ["", ";;"])
def test_table_keeps_its_characters_and_loses_its_notes(tmp_path, padding):
    lines = [f"{line}{padding}" for line in ("städt,size", "Łódź,1", "東京,2", "Århus,3")]
    notes = [] if padding else ["", "Source: a census"]
    (tmp_path / "table.csv").write_bytes("".join(f"{line}\r\n" for line in lines + notes).encode())
    table = read_delimited(tmp_path / "table.csv", "csv", ReadOptions(), Limits(), tmp_path).table
    assert table.column_names == ["städt", "size"]
    assert table["städt"].to_pylist() == ["Łódź", "東京", "Århus"]


@pytest.mark.parametrize(
    "name", ["..\\a.csv", "a\\b.csv", "C:a.csv", "a.csv:stream", "x/NUL.csv", "a./b.csv"]
)
def test_archive_member_with_a_special_name_is_rejected(tmp_path, name):
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(typicality.InputError, match="not a valid path on Windows"):
        extract_archive(tmp_path / "data.tar", "tar", Limits(), tmp_path)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["data.tar"]


def test_store_is_private_in_any_case(tmp_path):
    limits = Limits(roots=(str(tmp_path),))
    store_location = str(tmp_path / "store")
    assert Path(check_url_allowed((tmp_path / "a b").as_uri(), limits, store_location)) == tmp_path / "a b"
    for name in ("store/default", "STORE/default", "../other"):
        with pytest.raises(typicality.AccessError):
            check_url_allowed((tmp_path / name).as_uri(), limits, store_location)


def test_file_url_must_have_a_drive_letter(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "IS_WINDOWS", True)
    assert check_url_allowed("file:///C:/data", Limits(), str(tmp_path)).endswith("C:/data")
    with pytest.raises(typicality.InputError, match="drive letter"):
        check_url_allowed("file:////localhost/share/data", Limits(), str(tmp_path))


def test_s3_key_with_backslashes_is_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(S3ObjectStore, "list_sizes", lambda *_: {"data/..\\..\\a.csv": 1})
    monkeypatch.setattr(S3ObjectStore, "get_file", lambda _store, _key, path: path.touch())
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    with pytest.raises(typicality.InputError, match="not a valid path on Windows"):
        remote.resolve_to_local_path("s3://bucket/data", tmp_path / "copy", Limits(), str(tmp_path / "store"))
    assert not list(tmp_path.iterdir())


def test_device_name_is_not_an_index_name(tmp_path):
    with pytest.raises(typicality.InputError, match="not a valid path on Windows"):
        typicality.build(ROWS, name="con", store=tmp_path)


def test_projects_cannot_differ_only_in_case(tmp_path):
    tokens = TokenStore(LocalObjectStore(tmp_path))
    for name in ("first", "second"):
        tokens.create(name, "Vision", write=True)
    for project in ("vision", "Default"):
        with pytest.raises(typicality.ConflictError, match="only in case"):
            tokens.create("third", project, write=True)
    assert [grant["name"] for grant in tokens.list_grants()] == ["first", "second"]


def test_cluster_credentials_load_with_the_mode_that_windows_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    credentials.ensure_shared_credentials()
    (tmp_path / "typicality/cluster.pem").chmod(0o666)
    assert credentials.load_shared_credentials().require_encryption
