"""Keep every open job in the store submitted to Dask.

Each replica runs a dispatcher, and they do not coordinate: Dask runs a task key once regardless of how many
clients submit it, and a job stays in the store's queue until it ends.
"""

import logging
import threading
import time
from dataclasses import dataclass
from functools import partial

from dask.base import annotate
from distributed import Future

from typicality.errors import BuildError, InputError, TypicalityError
from typicality_service.jobs.cluster import Resources
from typicality_service.jobs.connection import SchedulerConnection
from typicality_service.jobs.worker import MAX_ATTEMPTS, run_job
from typicality_service.limits import check_memory
from typicality_service.settings import Settings
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.jobs import Job, JobStore

POLL_INTERVAL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 15
MAX_RESUBMIT_COUNT = 2 * MAX_ATTEMPTS
logger = logging.getLogger("typicality.jobs")


@dataclass
class TrackedJob:
    """An open job and this replica's Dask state for it. Times are from `time.monotonic`.

    Attributes:
        resubmit_count: How many times its Dask task returned or raised while the job stayed open.
        last_failure: The reason for the last resubmission.
        unschedulable_since: Since when no worker has had the resources for it.
    """

    job: Job
    future: Future[None] | None = None
    next_submit_time: float = 0
    resubmit_count: int = 0
    last_failure: str = ""
    unschedulable_since: float | None = None


class Dispatcher(threading.Thread):
    """Polls the queue, and submits its jobs.

    Attributes:
        open_jobs: The open jobs, by id.
        wake_event: Set it to poll the queue immediately.
        is_dispatching: Whether the last pass over the queue completed.
    """

    def __init__(self, object_store: ObjectStore, settings: Settings) -> None:
        super().__init__(name="dispatcher", daemon=True)
        self.jobs = JobStore(object_store)
        self.settings = settings
        self.wake_event = threading.Event()
        self._stop_event = threading.Event()
        self.connection = SchedulerConnection(settings, self._stop_event)
        self.open_jobs: dict[str, TrackedJob] = {}
        self.is_dispatching = False

    def run(self) -> None:
        self.connection.start()
        while not self._stop_event.is_set():
            try:
                self._refresh_open_jobs()
                self._dispatch_open_jobs()
                self.is_dispatching = True
            except Exception as error:  # the store or the scheduler is unavailable; the next pass retries
                self.is_dispatching = False
                logger.warning("cannot dispatch", extra={"cause": repr(error)})
            self.wake_event.wait(POLL_INTERVAL_SECONDS)
            self.wake_event.clear()

    def stop(self) -> None:
        """Stop dispatching. Open jobs stay in the queue, for another replica or the next start."""
        self._stop_event.set()
        self.connection.join(STOP_TIMEOUT_SECONDS)

    def _refresh_open_jobs(self) -> None:
        open_jobs = {}
        for job_id in self.jobs.list_open_ids():
            if job_id in self.open_jobs:
                open_jobs[job_id] = self.open_jobs[job_id]
            elif job := self.jobs.get_open_job(job_id):
                open_jobs[job_id] = TrackedJob(job)
        for job_id, tracked in self.open_jobs.items():
            future = tracked.future
            if job_id not in open_jobs and future:
                future.release()  # Dask then discards the task, if it has not started
        self.open_jobs = open_jobs

    def _dispatch_open_jobs(self) -> None:
        dispatched_keys = set()
        for job_id, tracked in self.open_jobs.items():
            try:
                # A duplicate request waits here without occupying a worker, and later finds the index built.
                if tracked.job.key not in dispatched_keys:
                    dispatched_keys.add(tracked.job.key)
                    self._dispatch_job(tracked)
            except Exception as error:  # one job's error must not block the jobs after it
                logger.warning("cannot dispatch", extra={"job": job_id, "cause": repr(error)})

    def _dispatch_job(self, tracked: TrackedJob) -> None:
        """Submit the job unless it is already submitted, or fail it if it cannot run."""
        job = tracked.job
        client = self.connection.client
        workers = self.connection.workers
        now = time.monotonic()
        try:
            resources = self._get_required_resources(job, workers)
        except TypicalityError as error:
            # A suitable worker may be restarting. Embedded workers are identical, so one of them decides.
            tracked.unschedulable_since = tracked.unschedulable_since or now
            has_embedded_worker = bool(workers) and not self.settings.scheduler
            if has_embedded_worker or now - tracked.unschedulable_since >= self.settings.worker_wait:
                self.jobs.end_job(job, "failed", error=error.to_problem())
            return
        tracked.unschedulable_since = None
        if tracked.resubmit_count > MAX_RESUBMIT_COUNT:  # the workers fail before they record an attempt
            failure = BuildError(f"no worker could run the job: {tracked.last_failure}")
            self.jobs.end_job(job, "failed", error=failure.to_problem())
            return
        future = tracked.future
        is_submitted = future is not None and future.client is client
        if client is None or is_submitted or now < tracked.next_submit_time:
            return
        location = self.jobs.object_store.location
        with annotate(prefers_gpu=job.request["params"]["device"] == "auto"):
            future = client.submit(run_job, location, job.id, key=f"job-{job.id}", resources=resources)
        tracked.future = future
        future.add_done_callback(partial(self._release_future, job.id))

    def _get_required_resources(self, job: Job, workers: list[Resources]) -> Resources:
        """Raises if none of `workers` has the resources, because Dask would then wait indefinitely."""
        if not workers:
            raise BuildError(f"no worker was available for {self.settings.worker_wait:g} seconds")
        memory = job.memory or 0
        resources: Resources = {"BUILD": 1, "MEMORY": memory}
        if job.request["params"]["device"] == "cuda":
            resources["GPU"] = 1
            workers = [worker for worker in workers if worker["GPU"]]
            if not workers:
                raise InputError('device="cuda" needs a CUDA GPU, and no worker has one')
        check_memory(memory, int(max(worker["MEMORY"] for worker in workers)))
        return resources

    def _release_future(self, job_id: str, future: Future[None]) -> None:
        """Release a completed future, because Dask does not rerun a failed key that any replica holds."""
        tracked = self.open_jobs.get(job_id)
        if tracked and tracked.future is future:
            tracked.next_submit_time = time.monotonic() + POLL_INTERVAL_SECONDS
            tracked.future = None
            if future.status in ("finished", "error"):  # a scheduler restart gives "cancelled"
                tracked.resubmit_count += 1
                tracked.last_failure = repr(future.exception() or "the job is not in the worker's store")
        future.release()
        self.wake_event.set()
