"""Each operation of the S3 store, under each fault."""

import time
import traceback
from itertools import repeat

import numpy as np
import pytest

import typicality
from processes import find_free_port
from s3_proxy import (
    CONFLICT,
    DROP_REQUEST,
    DROP_RESPONSE,
    SLOW_DOWN,
    STALL,
    TRUNCATE_RESPONSE,
    Response,
    make_error_response,
)
from typicality_service.store.backends import s3_connection, s3_requests
from typicality_service.store.backends.base import LONG_RETRY_TIMEOUT
from typicality_service.store.jobs import JobStore, create_job
from typicality_service.store.store import Store, open_object_store
from typicality_service.store.tokens import TokenStore

TRANSIENT_FAULTS = {
    "SlowDown": SLOW_DOWN,
    "conflict": CONFLICT,
    "RequestTimeout": make_error_response(400, "RequestTimeout"),
    "TooManyRequests": Response(429),
    "dropped request": DROP_REQUEST,
    "dropped response": DROP_RESPONSE,
}


@pytest.fixture(autouse=True)
def immediate_retries(monkeypatch):
    """Disable obstore's retries, so that every fault reaches the code under test."""
    monkeypatch.setattr(s3_connection, "RETRY_CONFIG", {"max_retries": 0})
    monkeypatch.setattr(s3_requests, "INITIAL_BACKOFF", 0.001)


@pytest.fixture
def object_store(store_url):
    return open_object_store(store_url, retry_timeout=LONG_RETRY_TIMEOUT)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS.values(), ids=TRANSIENT_FAULTS)
def test_every_operation_is_retried(proxy, object_store, tmp_path, fault):
    def call_under_fault(function, *arguments, **options):
        proxy.requests.clear()
        proxy.inject_faults([fault, fault])
        result = function(*arguments, **options)
        assert [request.fault for request in proxy.requests[:3]] == [fault, fault, None]
        return result

    assert call_under_fault(object_store.write_json, "records/a.json", "first")
    assert call_under_fault(object_store.write_json, "records/b.json", "second", replace=False)
    assert not call_under_fault(object_store.write_json, "records/a.json", "third", replace=False)
    assert call_under_fault(object_store.read_json, "records/a.json") == "first"
    assert call_under_fault(object_store.read_json, "records/c.json") is None
    assert call_under_fault(object_store.list_names, "records") == ["a", "b"]
    call_under_fault(object_store.delete, "records/a.json")
    assert list(call_under_fault(object_store.list_modification_times, "records")) == ["records/b.json"]
    (tmp_path / "source").write_bytes(b"content")
    call_under_fault(object_store.put_file, tmp_path / "source", "file")
    call_under_fault(object_store.get_file, "file", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"content"


def test_chunk_writes_are_retried(proxy, object_store):
    faults = iter(TRANSIENT_FAULTS.values())
    proxy.choose_fault = lambda request: next(faults, None) if request.path.endswith("/c/0") else None
    stages = Store(object_store).stages
    manifest = stages.save_arrays("key", {"values": np.arange(5)}, {})
    assert next(faults, None) is None
    assert stages.read_array(manifest, "values").tolist() == [0, 1, 2, 3, 4]


def test_stalled_read_is_retried(proxy, object_store, monkeypatch):
    monkeypatch.setattr(s3_requests, "RESPONSE_TIMEOUT", 0.1)
    object_store.write_json("key", "value")
    proxy.inject_faults([STALL, STALL])
    with pytest.raises(typicality.ServiceError, match=r"timed out after 0.1 s, in GET s3://bucket/\w+/key"):
        object_store.with_retry_timeout(0).read_json("key")
    assert object_store.with_retry_timeout(LONG_RETRY_TIMEOUT).read_json("key") == "value"


def test_stalled_write_and_listing_are_retried(proxy, store_url, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "500ms")
    object_store = open_object_store(store_url, retry_timeout=LONG_RETRY_TIMEOUT)
    proxy.inject_faults([STALL])
    assert object_store.write_json("records/a.json", "value", replace=False)
    proxy.inject_faults([STALL])
    assert object_store.list_names("records") == ["a"]
    proxy.inject_faults([STALL])
    with pytest.raises(typicality.ServiceError, match="timed out, in PUT"):
        object_store.with_retry_timeout(0).write_json("key", "value")


def test_token_is_created_although_the_response_was_lost(proxy, object_store):
    tokens = TokenStore(object_store)
    proxy.inject_faults([DROP_RESPONSE], "PUT")
    assert tokens.authenticate(tokens.create("name", "project", write=True))["name"] == "name"
    proxy.inject_faults([DROP_RESPONSE], "PUT")
    with pytest.raises(typicality.ConflictError):
        tokens.create("name", "project", write=True)


def test_multipart_upload_is_stored_although_its_completion_response_was_lost(proxy, object_store, tmp_path):
    content = np.random.default_rng(0).bytes(2**23 + 1)
    (tmp_path / "file").write_bytes(content)
    proxy.inject_faults([None, DROP_RESPONSE], "POST")
    object_store.put_file(tmp_path / "file", "file")
    assert [request.path for request in proxy.requests if request.fault and "uploadId" in request.path]
    assert object_store.read_bytes("file") == content


def test_existing_key_is_neither_replaced_nor_retried(proxy, object_store):
    assert object_store.write_json("key", "first", replace=False)
    proxy.requests.clear()
    assert not object_store.write_json("key", "second", replace=False)
    assert [request.method for request in proxy.requests].count("PUT") == 1
    assert object_store.read_json("key") == "first"


def test_job_stays_queued_if_conflicts_persist(proxy, object_store):
    jobs = JobStore(object_store)
    job = create_job("default", {})
    jobs.enqueue(job)
    proxy.inject_faults(repeat(CONFLICT), "PUT")
    with pytest.raises(typicality.ServiceError, match="409 ConditionalRequestConflict"):
        JobStore(object_store.with_retry_timeout(0.1)).end_job(job, "done")
    assert jobs.get_job("default", job.id).state == "queued"


def test_retry_timeout_is_shared_until_a_request_succeeds(proxy, object_store):
    object_store = object_store.with_retry_timeout(1)
    proxy.inject_faults(repeat(SLOW_DOWN))
    start_time = time.monotonic()
    with pytest.raises(typicality.ServiceError, match="SlowDown"):
        object_store.read_json("key")
    assert time.monotonic() - start_time >= 1
    proxy.requests.clear()
    with pytest.raises(typicality.ServiceError, match="SlowDown"):
        object_store.delete("key")
    assert len(proxy.requests) == 1
    proxy.inject_faults([None, SLOW_DOWN])
    assert object_store.read_json("key") is None
    assert object_store.write_json("key", "value")


def test_interrupted_download_resumes(proxy, object_store, bucket, prefix, tmp_path):
    content = np.random.default_rng(0).bytes(2**22)
    bucket.put(f"{prefix}/file", content)
    proxy.requests.clear()
    proxy.inject_faults([TRUNCATE_RESPONSE, SLOW_DOWN, TRUNCATE_RESPONSE])
    object_store.get_file("file", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content
    assert int(proxy.requests[-1].headers["Range"].strip("bytes=-")) > len(content) // 2


def test_download_never_mixes_two_versions(proxy, object_store, bucket, prefix, tmp_path):
    def replace_object_after_interruption(request):
        if "Range" not in request.headers:
            return TRUNCATE_RESPONSE
        bucket.put(f"{prefix}/file", b"b" * 2**21)
        return None

    bucket.put(f"{prefix}/file", b"a" * 2**21)
    proxy.choose_fault = replace_object_after_interruption
    with pytest.raises(OSError, match="412"):
        object_store.get_file("file", tmp_path / "copy")


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "InvalidRequest")])
def test_permanent_error_has_its_code_and_is_not_retried(proxy, object_store, status, code):
    proxy.requests.clear()
    proxy.inject_faults(repeat(make_error_response(status, code, "The caller&apos;s fault.")))
    with pytest.raises(
        typicality.ServiceError, match=rf"{status} {code} \(The caller's fault\), in PUT http"
    ):
        object_store.write_json("key", "value")
    assert len(proxy.requests) == 1


def test_traceback_has_no_secret_from_the_response(proxy, object_store):
    secret = "session" + "-token"  # not a literal, because a traceback shows source lines
    echoed_request = f"<CanonicalRequest>x-amz-security-token:{secret}</CanonicalRequest>"
    proxy.inject_faults(repeat(make_error_response(403, "SignatureDoesNotMatch", "No.", echoed_request)))
    with pytest.raises(typicality.ServiceError, match="SignatureDoesNotMatch") as error:
        object_store.read_json("key")
    assert secret not in "".join(traceback.format_exception(error.value))


def test_wrong_endpoint_is_not_retried_for_the_long_timeout(store_url, monkeypatch):
    address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:password@{address}")
    monkeypatch.setattr(s3_requests, "SHORT_RETRY_TIMEOUT", 0.1)
    expected = rf"cannot connect \(Connection refused\), in GET http://{address}/"
    with pytest.raises(typicality.ServiceError, match=expected):
        open_object_store(store_url, retry_timeout=float("inf"))
