"""Killed processes, cancellation, a full disk and garbage collection, on the embedded cluster."""

import errno
import os
import signal
import socket
import time

import numpy as np
import pytest
import zarr

import typicality
from processes import Service, wait_until
from typicality_service.jobs.credentials import ensure_shared_credentials
from typicality_service.store.garbage_collection import collect_garbage
from typicality_service.store.jobs import JobStore, create_job
from typicality_service.store.store import Store, open_object_store


def generate_dataset(seed, row_count=9000):
    return np.random.default_rng(seed).normal(size=(row_count, 5))


@pytest.fixture(scope="module")
def killable_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("killable_service"), TYPICALITY_MAX_QUEUE="2") as service:
        yield service


@pytest.fixture
def client(killable_service, tmp_path):
    with killable_service.client(cache=tmp_path) as client:
        yield client


def wait_for_stage(client, job, stage):
    wait_until(lambda: client.job(job["id"])["stage"] == stage)


@pytest.mark.parametrize("killed", ["worker", "service"])
def test_killed_build_resumes_from_cached_stages(killable_service, client, killed):
    data = generate_dataset(len(killed), 30_000)
    before = len(list(killable_service.store.glob("default/stages/neighbours-*.json")))
    job = client.submit(data)
    wait_until(lambda: len(list(killable_service.store.glob("default/stages/neighbours-*.json"))) > before)
    if killed == "worker":
        killable_service.get_worker_processes()[0].kill()
        assert killable_service.http.get("/healthz").is_success
    else:
        killable_service.kill()
        killable_service.start()
    ended_job = client.wait(job)
    index = client.index(ended_job["index"])
    assert ended_job["attempts"] == 2
    assert index.info["stages"]["neighbours"]["cached"]
    assert index.digest == typicality.build(data).digest


def test_embedded_worker_reconnects_after_a_slow_restart(killable_service, client):
    killable_service.wait_until_ready()
    (first_worker,) = killable_service.get_worker_processes()
    first_worker.kill()
    (second_worker,) = wait_until(lambda: set(killable_service.get_worker_processes()) - {first_worker})
    second_worker.suspend()
    wait_until(lambda: killable_service.http.get("/readyz").status_code == 503)
    time.sleep(16)  # extended than Dask's default lost-worker-timeout of 15 s
    second_worker.kill()
    killable_service.wait_until_ready()
    assert len(client.build(generate_dataset(20, 50))) == 50
    assert len(killable_service.get_worker_processes()) == 1


def test_a_queue_record_without_fields_blocks_no_other_job(killable_service, client):
    object_store = open_object_store(killable_service.store)
    job_id = "0" * 27 + "1"
    object_store.write_json(f"_queue/{job_id}.json", {"id": job_id, "project": "other"})
    try:
        job = client.submit(generate_dataset(21, 50))
        assert wait_until(lambda: client.job(job["id"])["state"] == "done")
    finally:
        JobStore(object_store).dequeue(job_id)


def test_readyz_fails_while_the_queue_cannot_be_read(killable_service):
    unreadable_record = killable_service.store / f"_queue/{'0' * 27}2.json"
    unreadable_record.mkdir(parents=True)
    try:
        wait_until(lambda: "job queue" in killable_service.http.get("/readyz").text)
        assert killable_service.http.get("/readyz").status_code == 503
    finally:
        unreadable_record.rmdir()
    killable_service.wait_until_ready()


def test_cancel_frees_the_worker_during_a_library_call(killable_service, client):
    running_job = client.submit(generate_dataset(1, 40_000), embedding="umap", name="never")
    queued_job = client.submit(generate_dataset(2, 50))
    with (
        killable_service.client(patience=0) as no_retry_client,
        pytest.raises(typicality.BusyError, match="queue"),
    ):
        no_retry_client.submit(generate_dataset(3, 50))
    assert client.cancel(queued_job["id"])["state"] == "cancelled"
    wait_for_stage(client, running_job, "embed")
    client.cancel(running_job["id"])
    with pytest.raises(typicality.BuildError, match="cancelled"):
        client.wait(running_job)
    ended_job = client.wait(client.submit(generate_dataset(4, 50)))
    assert client.cancel(ended_job["id"])["state"] == "done"
    assert killable_service.get_log_records("ending the worker to stop a cancelled build")
    assert "never" not in [name for index in client.indexes() for name in index["names"]]


def test_job_fails_after_max_attempts(killable_service, client):
    ended_job = client.wait(client.submit(generate_dataset(5, 50)))
    job = create_job("default", ended_job["request"])
    job.attempts = 10
    JobStore(open_object_store(killable_service.store)).enqueue(job)
    with pytest.raises(typicality.BuildError, match="died 10 times"):
        client.wait(job.to_json())


def test_job_fails_when_no_worker_is_available(tmp_path):
    ensure_shared_credentials()
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        address = f"tcp://127.0.0.1:{unresponsive_listener.getsockname()[1]}"
        with Service(
            tmp_path, "--scheduler", address, ready_route="healthz", TYPICALITY_WORKER_WAIT="0"
        ) as service:
            assert service.http.get("/readyz").status_code == 503
            with service.client() as client, pytest.raises(typicality.BuildError, match="no worker"):
                client.build(generate_dataset(6, 50))


def test_interrupted_upload_stores_nothing(killable_service):
    before = (
        set(killable_service.store.glob("default/uploads/*")),
        set(killable_service.store.glob("_drafts/*")),
    )
    with socket.create_connection(("127.0.0.1", int(killable_service.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            b"POST /v1/uploads?format=csv HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\na,b\n1,"
        )
        wait_until(lambda: set(killable_service.store.glob("_drafts/*")) - before[1])
    wait_until(lambda: any(record["status"] == 400 for record in killable_service.get_log_records("request")))
    assert (
        set(killable_service.store.glob("default/uploads/*")),
        set(killable_service.store.glob("_drafts/*")),
    ) == before


def test_corrupt_upload_is_reported_and_uploaded_again(killable_service, client):
    data = generate_dataset(7, 50)
    upload = client.wait(client.submit(data))["request"]["data"]
    (killable_service.store / "default/uploads" / upload / "data").write_bytes(b"corrupt")
    with pytest.raises(typicality.CorruptError, match="upload it again"):
        client.build(data, seed=1)
    assert len(client.build(data, seed=1)) == 50


@pytest.mark.parametrize("write_count", [0, 3, 15, 25])
def test_full_disk_leaves_no_partial_index(tmp_path, monkeypatch, write_count):
    create_array = zarr.create_array
    remaining_writes = iter(range(write_count))

    def create_array_or_fail(*arguments, **options):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return create_array(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(zarr, "create_array", create_array_or_fail)
        with pytest.raises(typicality.ServiceError, match="No space left"):
            typicality.build(generate_dataset(8, 50), np.arange(50) % 2, store=tmp_path)
    assert not [path for path in tmp_path.glob("default/indexes/**/*") if path.is_file()]
    assert len(typicality.build(generate_dataset(8, 50), store=tmp_path)) == 50


def test_every_chunk_is_flushed_before_the_manifest_is_committed(tmp_path, monkeypatch):
    """Only this order is safe under a power failure."""
    flushed_inodes = set()
    fsync = os.fsync

    def record_fsync(descriptor):
        if not list(tmp_path.glob("default/indexes/*.json")):
            flushed_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    typicality.build(generate_dataset(9, 50), store=tmp_path)
    assert {path.stat().st_ino for path in tmp_path.glob("default/indexes/**/*")} <= flushed_inodes


def test_garbage_collection_preserves_indexes_and_running_builds(tmp_path):
    object_store = open_object_store(tmp_path)
    (tmp_path / "other/stages/old").mkdir(parents=True)
    (tmp_path / "other/stages/old/file").touch()
    kept_index, deleted_index = (
        typicality.build(generate_dataset(10, 60), store=tmp_path, gamma=gamma) for gamma in (0.5, 0.3)
    )
    Store(object_store).delete(deleted_index.id)
    assert collect_garbage(object_store, 3600)["stages"] == 0
    assert collect_garbage(object_store, 0)["stages"] == 4
    assert (tmp_path / "other/stages/old/file").exists()
    assert typicality.fetch(kept_index.id, store=tmp_path).digest == kept_index.digest

    def assert_nothing_is_collected(*_):
        assert not any(collect_garbage(object_store, 0).values())

    extended = typicality.extend(
        kept_index, generate_dataset(11, 5), store=tmp_path, progress=assert_nothing_is_collected
    )
    assert len(typicality.place(extended, generate_dataset(12, 2), store=tmp_path).density) == 2


def test_graceful_shutdown_does_not_count_as_an_attempt(killable_service, client):
    job = client.submit(generate_dataset(13, 400_000), perplexity=100)
    wait_for_stage(client, job, "neighbours")
    log_offset = len(killable_service.read_log())
    for process in killable_service.get_process_tree():  # as Ctrl-C does
        process.send_signal(signal.SIGINT)
    killable_service.process.wait()
    shutdown_log = killable_service.read_log()[log_offset:]
    jobs = JobStore(open_object_store(killable_service.store))
    open_job = jobs.get_open_job(job["id"])
    jobs.end_job(open_job, "cancelled")
    killable_service.start()
    killable_service.wait_until_ready()
    assert open_job.attempts == 0
    assert "Traceback" not in shutdown_log


@pytest.mark.parametrize("content", ["", "null", "[]"])
def test_corrupt_records_do_not_affect_other_requests(killable_service, client, content):
    data = generate_dataset(14 + len(content), 50)
    name = f"corrupt{len(content)}"
    job = client.wait(client.submit(data, name=name))
    records = [f"names/{name}", f"jobs/{job['id']}", f"indexes/{job['index']}"]
    records += [f"uploads/{job['request']['data']}/record", f"../_queue/{'0' * 28}"]
    for record in records:
        (killable_service.store / f"default/{record}.json").write_text(content)
    assert job["id"] not in [other["id"] for other in client.jobs()]
    assert name not in [listed_name for index in client.indexes() for listed_name in index["names"]]
    assert client.build(data, name=name).id == client.index(name).id == job["index"]
    (killable_service.store / f"default/indexes/{job['index']}.json").unlink()
    client.delete(name)
    assert len(client.build(data[1:], name=name)) == 49
