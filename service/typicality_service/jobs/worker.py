"""Run one job in a worker process."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from distributed import get_worker

from typicality.core.arrays import ChunkedArray
from typicality.core.label_arrays import as_label_array
from typicality.core.labels import as_ids
from typicality.errors import BuildError, ServiceError, TypicalityError
from typicality.request.build_request import BuildRequest
from typicality.request.sources import resolve_path_source
from typicality_service.building.builder import Builder
from typicality_service.jobs.distributed_map import map_on_cluster
from typicality_service.jobs.submit import cache_job_result, get_upload_ids
from typicality_service.limits import Limits
from typicality_service.store.backends.base import LONG_RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT
from typicality_service.store.jobs import Job, JobOutcome, JobStore
from typicality_service.store.store import Store, open_object_store

SOURCE_LOADERS: dict[str, Callable[[Path], Any]] = {
    "data": resolve_path_source,
    "labels": as_label_array,
    "ids": as_ids,
}
MAX_ATTEMPTS = 10
POLL_INTERVAL_SECONDS = 0.2
CANCEL_TIMEOUT_SECONDS = 0.8  # a cancelled build that runs for longer has its process terminated

logger = logging.getLogger("typicality.jobs")
shutdown_event = threading.Event()


def close_worker() -> None:
    """Stop the current build for a graceful shutdown, which does not count as one of the job's attempts."""
    shutdown_event.set()
    monitor = JobMonitor.current
    if monitor:
        monitor.job.attempts -= 1
        with suppress(ServiceError):
            monitor.polling_jobs.write_progress(monitor.job)


def run_job(store_location: str, job_id: str) -> None:
    """Run the job and store its outcome. If the store fails this raises, and the dispatcher resubmits it."""
    object_store = open_object_store(store_location, retry_timeout=LONG_RETRY_TIMEOUT)
    jobs = JobStore(object_store)
    job = jobs.get_open_job(job_id)
    if job is None:
        return
    if jobs.get_ended_job(job.project, job_id):
        jobs.dequeue(job_id)
        return
    job.attempts += 1
    try:
        if job.attempts > MAX_ATTEMPTS:
            raise BuildError(
                f"the worker died {MAX_ATTEMPTS} times during this build; it may have run out of memory"
            )
        with JobMonitor(jobs, job) as monitor:
            outcome = _execute_job(Store(object_store, job.project), job, monitor)
    except Exception as error:
        if shutdown_event.is_set():  # the shutdown may have caused the error, so the job stays open
            return
        if not isinstance(error, TypicalityError):
            logger.exception("build crashed", extra={"job": job_id})
            error = BuildError(f"the build crashed: {error!r}")
        outcome = {"error": error.to_problem()}
    job = jobs.end_job(job, "failed" if "error" in outcome else "done", **outcome)
    logger.info("job ended", extra={"job": job_id, "project": job.project, "state": job.state})


def _execute_job(store: Store, job: Job, monitor: JobMonitor) -> JobOutcome:
    request = BuildRequest.from_json(job.request)
    with ExitStack() as stack:
        sources = {
            name: SOURCE_LOADERS[name](stack.enter_context(store.uploads.open_upload(upload_id)))
            for name, upload_id in get_upload_ids(request).items()
        }
        request = replace(request, **sources)
        if isinstance(request.data, ChunkedArray):  # the API has not seen a multipart upload's values
            request.data.check_finite()
        memory = int(get_worker().state.total_resources["MEMORY"])
        builder = Builder(store, monitor.report_progress, Limits(**job.limits), memory, map_on_cluster)
        if not request.append:
            placement = builder.place(request)._asdict()
            arrays = {name: array for name, array in placement.items() if array is not None}
            manifest = store.stages.save_arrays(f"placement-{job.id}", arrays, {})
            return {"arrays": list(manifest["arrays"])}
        create_index = builder.build if request.base is None else builder.extend
        index = create_index(request, job.sequence_number or 0)
    cache_job_result(store, job, index.id)
    return {"index": index.id}


class JobMonitor:
    """Stores a job's progress, and stops its build if another process ends the job, as a cancel does."""

    current: ClassVar[JobMonitor | None] = None  # a worker runs one job at a time

    def __init__(self, jobs: JobStore, job: Job) -> None:
        self.jobs = jobs
        # For the calls that are repeated or optional, and must not delay the job's end or a shutdown.
        self.polling_jobs = JobStore(jobs.object_store.with_retry_timeout(SHORT_RETRY_TIMEOUT))
        self.job = job
        self._is_cancelled = False
        self._finished_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_store, daemon=True)

    def __enter__(self) -> Self:
        self.report_progress("read", 0)
        self.jobs.write_progress(self.job)  # records the attempt before the build can crash the worker
        self._thread.start()
        JobMonitor.current = self
        return self

    def __exit__(self, *_: object) -> None:
        JobMonitor.current = None
        self._finished_event.set()
        self._thread.join()

    def report_progress(self, stage: str, fraction: float) -> None:
        """The build's progress callback. Raises `BuildError` after a cancellation or a shutdown."""
        if self._is_cancelled or shutdown_event.is_set():
            raise BuildError("cancelled")
        self.job.stage = stage
        self.job.progress = round(fraction, 3)

    def _poll_store(self) -> None:
        jobs = self.polling_jobs
        last_write_time = time.monotonic()
        while not self._is_cancelled:
            if self._finished_event.wait(POLL_INTERVAL_SECONDS):
                return
            with suppress(ServiceError):
                self._is_cancelled = jobs.get_ended_job(self.job.project, self.job.id) is not None
                is_write_due = time.monotonic() - last_write_time >= jobs.object_store.min_write_interval
                if is_write_due and not self._is_cancelled:
                    try:
                        jobs.write_progress(self.job)
                    finally:
                        last_write_time = time.monotonic()
        if not self._finished_event.wait(CANCEL_TIMEOUT_SECONDS):
            # The build is in a library call, which Dask cannot interrupt. The nanny restarts the process.
            logger.warning("ending the worker to stop a cancelled build", extra={"job": self.job.id})
            os._exit(1)
