"""The S3 store's clients, write rate, check for conditional puts, downloads and temporary directory."""

import stat
import tempfile
import threading
import time
from collections import defaultdict
from itertools import repeat
from unittest.mock import Mock
from urllib.parse import quote

import numpy as np
import pytest

import typicality
from processes import run_python, wait_until
from s3_proxy import Response, make_error_response
from typicality_service.inputs.remote import resolve_to_local_path
from typicality_service.jobs.worker import JobMonitor
from typicality_service.limits import Limits
from typicality_service.store import leases
from typicality_service.store.backends import s3_connection
from typicality_service.store.jobs import JobStore, create_job
from typicality_service.store.store import Store, open_object_store

DATA = np.random.default_rng(0).normal(size=(40, 3))


def test_builds_and_inputs_share_one_client_and_one_check(proxy, store_url, bucket, prefix, monkeypatch):
    created_clients = []
    client_class = s3_connection.S3Store

    def create_client(*arguments, **options):
        created_clients.append(client_class(*arguments, **options))
        return created_clients[-1]

    monkeypatch.setattr(s3_connection, "S3Store", create_client)
    bucket.put(f"{prefix}-input.csv", b"a,b\n1,2\n3,5\n4,4\n")
    index = typicality.build(DATA, embedding="none", store=store_url)
    assert typicality.fetch(index.id, store=store_url).digest == index.digest
    assert len(typicality.build(f"{store_url}-input.csv", embedding="none", store=store_url)) == 3
    assert len(created_clients) == 1
    assert [request.method for request in proxy.requests if "_conditional" in request.path].count("PUT") == 2


def test_prefix_is_percent_decoded(store_url, bucket, prefix):
    object_store = open_object_store(f"{store_url}/é a{quote('#')}/")
    object_store.write_json("records/key.json", "value")
    assert bucket.get(f"{prefix}/é a#/records/key.json").bytes() == b'"value"'
    assert list(object_store.list_modification_times("records")) == ["records/key.json"]


def test_forked_process_gets_an_error_instead_of_a_deadlock(store_url):
    code = f"""
import os, signal, sys, typicality
from typicality_service.store.store import open_object_store
open_object_store(os.environ["TYPICALITY_STORE"])
assert not {{"boto3", "botocore", "typicality_service.store.backends.s3"}} & set(sys.modules)
object_store = open_object_store({store_url!r})
if os.fork() == 0:
    signal.alarm(60)
    for call in (lambda: object_store.read_json("key"), lambda: open_object_store({store_url!r})):
        try:
            call()
        except typicality.ServiceError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
assert object_store.write_json("key", "value")
"""
    assert run_python(code).count('start with "spawn"') == 2


@pytest.mark.parametrize(
    "response",
    [Response(200, headers=(("ETag", '"etag"'),)), make_error_response(501, "NotImplemented")],
    ids=["ignored", "rejected"],
)
def test_server_without_conditional_puts_is_refused(proxy, store_url, response):
    proxy.choose_fault = lambda request: response if "If-None-Match" in request.headers else None
    with pytest.raises(typicality.ServiceError, match="does not honour conditional puts"):
        typicality.build(DATA, store=store_url)
    object_store = open_object_store(store_url, create=False)
    assert object_store.list_modification_times("") == {}
    with pytest.raises(typicality.ServiceError, match="does not honour conditional puts"):
        object_store.write_json("key", "value", replace=False)


def test_store_opens_with_read_only_credentials(proxy, store_url, bucket, prefix):
    bucket.put(f"{prefix}/key", b'"value"')
    proxy.inject_faults(repeat(make_error_response(403, "AccessDenied")), "PUT")
    object_store = open_object_store(store_url)
    assert object_store.read_json("key") == "value"
    with pytest.raises(typicality.ServiceError, match="AccessDenied"):
        object_store.write_json("other", "value", replace=False)


def test_progress_and_leases_are_written_at_most_once_a_second(proxy, store_url):
    def get_put_times():
        times = defaultdict(list)
        for request in list(proxy.requests):
            if request.method == "PUT" and "_conditional_put" not in request.path:
                times[request.path].append(request.arrival_time)
        return list(times.values())

    object_store = open_object_store(store_url)
    with (
        JobMonitor(JobStore(object_store), create_job("default", {})),
        Store(object_store).hold_build_lease("id", lambda: None),
    ):
        wait_until(lambda: min(map(len, get_put_times())) >= 3)
    assert [np.diff(times).min() >= 1 for times in get_put_times()] == [True, True]


def test_lease_does_not_expire_while_the_store_is_stalled(proxy, store_url, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_TIMEOUT", 0.3)
    object_store = open_object_store(store_url)
    object_store.write_json("lease", "holder")
    proxy.choose_fault = lambda request: time.sleep(0.4)
    with pytest.raises(TimeoutError):
        leases.hold_lease(object_store, "lease", Mock(side_effect=[None, TimeoutError])).__enter__()
    proxy.clear_faults()
    assert object_store.read_json("lease") == "holder"


def test_directory_is_downloaded_concurrently(proxy, store_url, bucket, prefix, tmp_path):
    files = {f"class {index % 2}/{index}.txt": str(index).encode() for index in range(24)}
    for name, content in files.items():
        bucket.put(f"{prefix}/{name}", content)
    barrier = threading.Barrier(8, timeout=60)

    def wait_for_concurrent_requests(request):
        if request.path.endswith(".txt") and len(proxy.requests) <= 1 + len(files):
            barrier.wait()

    proxy.choose_fault = wait_for_concurrent_requests
    directory = resolve_to_local_path(store_url, tmp_path / "download", Limits(), "")
    paths = directory.rglob("*.txt")
    assert {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths} == files
    assert not barrier.broken


def test_failed_download_names_the_input(proxy, store_url, bucket, prefix, tmp_path):
    bucket.put(f"{prefix}/file.txt", b"content")
    proxy.inject_faults([None, make_error_response(403, "InvalidObjectState")])
    with pytest.raises(
        typicality.ServiceError, match=f"cannot read {store_url}: HTTP 403 InvalidObjectState"
    ):
        resolve_to_local_path(store_url, tmp_path, Limits(), "")
    with pytest.raises(typicality.InputError, match="no such object"):
        resolve_to_local_path(f"{store_url}/missing.csv", tmp_path, Limits(), "")


def test_temporary_directory_is_private(store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delattr("os.getuid")  # as on Windows
    object_store = open_object_store(store_url)
    directory = object_store.temporary_directory
    directory.mkdir()
    directory.chmod(0o777)
    with object_store.temporary_path() as path:
        assert (path.parent, stat.S_IMODE(directory.stat().st_mode)) == (directory, 0o700)
    directory.rmdir()
    directory.symlink_to(tmp_path)
    with pytest.raises(typicality.ServiceError, match="not a directory that this user owns"):
        object_store.temporary_path().__enter__()
