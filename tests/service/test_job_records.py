"""The stored form of a job."""

import pytest

import typicality
from typicality_service.store.garbage_collection import collect_garbage
from typicality_service.store.jobs import Job, JobStore
from typicality_service.store.store import open_object_store

JOB_ID = "0" * 27 + "1"
QUEUED_RECORD = {
    "id": JOB_ID,
    "project": "default",
    "request": {"data": "file:///data/table.csv", "labels": None, "params": {"device": "auto"}},
    "created": "2026-01-02T03:04:05+00:00",
    "state": "queued",
    "stage": "queued",
    "progress": 0.0,
    "attempts": 0,
    "key": "digest",
    "limits": {"max_rows": 5, "roots": ["/data"], "encoders": None},
}


@pytest.mark.parametrize(
    "fields",
    [
        {"memory": 0, "turn": 7},
        {"state": "done", "ended": "2026-01-02T03:04:06+00:00", "index": "abc"},
        {"state": "done", "memory": 9, "arrays": ["density"]},
        {"state": "failed", "error": {"title": "InputError", "status": 422, "detail": "empty"}},
    ],
)
def test_job_round_trip_preserves_the_record(fields):
    job = Job.from_json(QUEUED_RECORD | fields)
    assert job.to_json() == QUEUED_RECORD | fields
    assert job.sequence_number == fields.get("turn")


def test_incomplete_records_do_not_break_listing_or_garbage_collection(tmp_path):
    object_store = open_object_store(tmp_path)
    jobs = JobStore(object_store)
    jobs.enqueue(Job.from_json(QUEUED_RECORD))
    queued_id, ended_id = "a" * 28, "b" * 28
    object_store.write_json(f"_queue/{queued_id}.json", {"id": queued_id, "project": "default"})
    object_store.write_json(f"default/jobs/{ended_id}.json", {"id": ended_id, "project": "default"})
    assert [job.id for job in jobs.list_newest("default", 10)] == [JOB_ID]
    assert not any(collect_garbage(object_store, 3600).values())
    with pytest.raises(typicality.CorruptError, match="incomplete"):
        jobs.get_job("default", ended_id)
