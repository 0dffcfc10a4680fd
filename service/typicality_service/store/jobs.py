"""Job records.

An open job is a record in `_queue/`, and its progress is a record in `_progress/`. The final record is
written with put-if-absent, so exactly one of completion, failure and cancellation takes effect.
"""

import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, TypedDict, Unpack

from typicality.errors import CorruptError, NotFoundError
from typicality_service.store.backends.base import ObjectStore, get_timestamp
from typicality_service.store.keys import PROGRESS_PREFIX, QUEUE_PREFIX, get_project_prefix, get_record_key

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
JOB_ID_PATTERN = r"[0-9a-f]{28}"
STORED_NAMES = {"sequence_number": "turn"}  # the fields that have another name in JSON


class JobOutcome(TypedDict, total=False):
    """The fields of `Job` that are set when it ends."""

    index: str
    arrays: list[str]
    error: Mapping[str, Any]


@dataclass(kw_only=True)
class Job:
    """A request to build, extend or place, and its state.

    `request` and `limits` stay JSON until a worker parses them, so that records from other versions can be
    listed, and an invalid value fails only its own job.

    Attributes:
        request: The result of `BuildRequest.to_json`.
        key: A digest that is equal for jobs that have the same result.
        limits: The `Limits` of the replica that accepted the job.
        sequence_number: Orders the requests that set the same index name. None if there is no name.
        memory: The build's estimated memory in bytes, or 0 if the data's shape is unknown. None if the job
            was never queued.
        progress: The completed fraction of `stage`.
        attempts: How many times a worker has started the job, excluding graceful shutdowns.
        index: The id of the resulting index.
        arrays: The names of the resulting arrays, if the job placed rows.
        error: The result of `TypicalityError.to_problem`, if the job failed.
    """

    id: str
    project: str
    request: dict[str, Any]
    created: str
    key: str
    limits: dict[str, Any]
    sequence_number: int | None = None
    memory: int | None = None
    state: JobState = "queued"
    stage: str = "queued"
    progress: float = 0.0
    attempts: int = 0
    ended: str | None = None
    index: str | None = None
    arrays: list[str] | None = None
    error: Mapping[str, Any] | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    def to_json(self) -> dict[str, Any]:
        """Return the stored record, which omits the fields that are None."""
        values = asdict(self)
        return {STORED_NAMES.get(name, name): value for name, value in values.items() if value is not None}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Parse a stored record. Raises `CorruptError` if a required field is missing."""
        stored_names = {field.name: STORED_NAMES.get(field.name, field.name) for field in fields(cls)}
        try:
            return cls(**{name: record[stored] for name, stored in stored_names.items() if stored in record})
        except TypeError as error:
            raise CorruptError(f"a job record is incomplete: {error}") from error


def create_job(
    project: str, request: dict[str, Any], key: str = "", limits: dict[str, Any] | None = None
) -> Job:
    """Create a job with a new id. Ids sort by creation time."""
    job_id = f"{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"
    return Job(
        id=job_id, project=project, request=request, created=get_timestamp(), key=key, limits=limits or {}
    )


class JobStore:
    """The queue, which all projects share, and each project's ended jobs."""

    def __init__(self, object_store: ObjectStore) -> None:
        self.object_store = object_store

    def list_open_ids(self) -> list[str]:
        """The ids of the open jobs of all projects, oldest first."""
        return self.object_store.list_names(QUEUE_PREFIX)

    def enqueue(self, job: Job) -> None:
        self.object_store.write_json(get_record_key(QUEUE_PREFIX, job.id), job.to_json())

    def dequeue(self, job_id: str) -> None:
        self.object_store.delete(
            get_record_key(QUEUE_PREFIX, job_id), get_record_key(PROGRESS_PREFIX, job_id)
        )

    def get_open_job(self, job_id: str) -> Job | None:
        """The open job with its latest progress, or None if its record is missing or corrupt."""
        record = self.object_store.read_if_valid(get_record_key(QUEUE_PREFIX, job_id))
        if not isinstance(record, dict):
            return None
        # Progress is written without fsync, so a power failure can truncate it.
        progress = self.object_store.read_if_valid(get_record_key(PROGRESS_PREFIX, job_id)) or {}
        with suppress(CorruptError):
            return Job.from_json(record | progress)
        return None

    def write_progress(self, job: Job) -> None:
        """Mark `job` as running, and store its `stage`, `progress` and `attempts`."""
        record = {"state": "running", "stage": job.stage, "progress": job.progress, "attempts": job.attempts}
        self.object_store.write_json(get_record_key(PROGRESS_PREFIX, job.id), record, durable=False)

    def get_ended_job(self, project: str, job_id: str) -> Job | None:
        record = self.object_store.read_json(_get_ended_key(project, job_id))
        return Job.from_json(record) if record else None

    def get_job(self, project: str, job_id: str) -> Job:
        """The open or ended job. Raises `NotFoundError` unless it belongs to `project`."""
        if re.fullmatch(JOB_ID_PATTERN, job_id):
            # Read the queue first. In the other order, a job that ends between the two reads is missed.
            open_job = self.get_open_job(job_id)
            job = self.get_ended_job(project, job_id) or open_job
            if job and job.project == project:
                return job
        raise NotFoundError(f"there is no job {job_id!r}")

    def list_newest(self, project: str, count: int) -> list[Job]:
        job_ids = {*self.list_open_ids(), *self.object_store.list_names(get_project_prefix(project, "jobs"))}
        jobs: list[Job] = []
        for job_id in sorted(job_ids, reverse=True):
            with suppress(NotFoundError, CorruptError):
                jobs.append(self.get_job(project, job_id))
            if len(jobs) == count:
                break
        return jobs

    def end_job(self, job: Job, state: JobState, **outcome: Unpack[JobOutcome]) -> Job:
        """End `job` unless it has already ended, and return the stored final record."""
        job = replace(job, state=state, ended=get_timestamp(), **outcome)
        if state == "done":
            job = replace(job, stage="done", progress=1.0)
        self.object_store.write_json(_get_ended_key(job.project, job.id), job.to_json(), replace=False)
        self.dequeue(job.id)
        return self.get_job(job.project, job.id)


def _get_ended_key(project: str, job_id: str) -> str:
    return get_record_key(get_project_prefix(project, "jobs"), job_id)
