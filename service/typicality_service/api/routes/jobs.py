"""Start, poll and cancel builds."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from typicality.errors import NotFoundError
from typicality.request.build_request import BuildRequest
from typicality_service.api import schemas
from typicality_service.api.array_cache import NPY_RESPONSES
from typicality_service.api.dependencies import Context, ProjectStore
from typicality_service.api.schemas import JobRecord
from typicality_service.jobs.submit import submit_job
from typicality_service.store.jobs import Job, JobStore

router = APIRouter(tags=["jobs"])


@router.post("/builds", status_code=202, response_model=JobRecord)
def start_build(context: Context, response: Response, store: ProjectStore, body: schemas.BuildRequest) -> Job:
    """Queue a build. If the index already exists, the returned job is done."""
    job = submit_job(store, BuildRequest.from_json(body.model_dump()), context.limits)
    context.dispatcher.wake_event.set()
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs", response_model=list[JobRecord])
def list_jobs(store: ProjectStore, limit: Annotated[int, Query(ge=1, le=1000)] = 50) -> list[Job]:
    """List the project's jobs, newest first."""
    return JobStore(store.object_store).list_newest(store.project, limit)


@router.get("/jobs/{id}", response_model=JobRecord)
async def inspect_job(store: ProjectStore, id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> Job:
    """Describe the job, after waiting up to `wait` seconds for it to end."""
    deadline = time.monotonic() + wait
    while True:
        job = await run_in_threadpool(JobStore(store.object_store).get_job, store.project, id)
        if not job.is_open or time.monotonic() >= deadline:
            return job
        await asyncio.sleep(store.object_store.poll_seconds)


@router.get("/jobs/{id}/arrays/{name}", response_class=Response, responses=NPY_RESPONSES)
async def fetch_placement(
    request: Request, context: Context, store: ProjectStore, id: str, name: str
) -> Response:
    """Return one array of a placement job's result, as a .npy file."""
    await run_in_threadpool(JobStore(store.object_store).get_job, store.project, id)
    manifest = await run_in_threadpool(store.stages.load_manifest, f"placement-{id}")
    if not manifest:
        raise NotFoundError(f"the job {id} placed no rows, or `typicality collect` deleted its results")
    return await context.array_cache.make_response(request, store.stages, manifest, name)


@router.post("/jobs/{id}/cancel", response_model=JobRecord)
def cancel_job(store: ProjectStore, id: str) -> Job:
    """Cancel the job. A job that has already ended is unchanged."""
    jobs = JobStore(store.object_store)
    return jobs.end_job(jobs.get_job(store.project, id), "cancelled")
