"""Create a job for a request, and either queue it or complete it from a cached result."""

import math
import re
from dataclasses import replace

import typicality
from typicality.core.hashing import digest_json
from typicality.errors import BusyError, InputError
from typicality.index import Index
from typicality.request.build_params import BuildParams
from typicality.request.build_request import BuildRequest
from typicality.request.sources import URL_PATTERN
from typicality_service.building.pipeline import STAGE_VERSIONS
from typicality_service.inputs.remote import check_url_allowed
from typicality_service.limits import Limits, estimate_memory
from typicality_service.store.jobs import Job, JobStore, create_job
from typicality_service.store.store import Store
from typicality_service.store.uploads import UPLOAD_ID_PATTERN, UploadInfo


def submit_job(store: Store, request: BuildRequest, limits: Limits) -> Job:
    """Validate `request` without reading its data, and queue its job unless the result is cached.

    Raises:
        BusyError: The queue has `limits.max_queue` open jobs.
    """
    base_digest = None
    if request.base is not None:
        base = store.load_manifest(request.base)
        base_digest = base["digest"]
        request = replace(request, base=base["id"], params=BuildParams(**base["info"]["params"]))
    unnamed_request = request.to_json() | {"name": None, "overwrite": None}
    key = digest_json([store.project, unnamed_request, base_digest, typicality.__version__, STAGE_VERSIONS])
    job = create_job(store.project, request.to_json(), key, limits.model_dump())
    if request.name is not None:
        job.sequence_number = store.names.next_sequence_number(request.name)
    if isinstance(request.data, str) and URL_PATTERN.match(request.data):
        check_url_allowed(request.data, limits, store.object_store.location)

    jobs = JobStore(store.object_store)
    index_id = store.get_cached_index_id(key)
    index = store.load_index_if_valid(index_id) if index_id else None
    if index is not None and _is_determined_by(request, index):
        if request.name is not None:
            store.names.set_name(index, request.name, job.sequence_number or 0, overwrite=request.overwrite)
        return jobs.end_job(job, "done", index=index.id)

    upload_ids = get_upload_ids(request)
    uploads = {field: store.uploads.get_record(upload_id) for field, upload_id in upload_ids.items()}
    job.memory = 0
    if "data" in uploads and (shape := uploads["data"]["shape"]):
        _check_row_counts(uploads, shape[0])
        text_bytes = sum(upload["size"] for field, upload in uploads.items() if field != "data")
        job.memory = estimate_memory(shape[0], math.prod(shape[1:]), request.params, text_bytes=text_bytes)
    if len(jobs.list_open_ids()) >= limits.max_queue:
        raise BusyError(f"the queue has reached its limit of {limits.max_queue} jobs (TYPICALITY_MAX_QUEUE)")
    for upload in uploads.values():
        store.uploads.touch(upload)
    jobs.enqueue(job)
    return job


def _check_row_counts(uploads: dict[str, UploadInfo], row_count: int) -> None:
    for field, upload in uploads.items():
        shape = upload["shape"]
        if shape and shape[0] != row_count:
            raise InputError(f"there are {shape[0]} {field} for {row_count} rows")


def _is_determined_by(request: BuildRequest, index: Index) -> bool:
    """Whether `request` is certain to produce `index` again.

    Only a worker can resolve a pretrained encoder's revision, or the default encoder, which depends on its
    installed libraries and on TYPICALITY_ENCODERS. It still reuses the stored stages and index.
    """
    fixed_encoders = {request.read.encoder} & {"tfidf", "pixels"}
    return set(index.info["input"].get("encoders", ())) <= fixed_encoders


def get_upload_ids(request: BuildRequest) -> dict[str, str]:
    """Return the upload ids among the request's `data`, `labels` and `ids`, by field name."""
    upload_ids = {}
    if isinstance(request.data, str) and not URL_PATTERN.match(request.data):
        upload_ids["data"] = request.data
    for name, value in (("labels", request.labels), ("ids", request.ids)):
        if isinstance(value, str) and re.fullmatch(UPLOAD_ID_PATTERN, value):
            upload_ids[name] = value
    return upload_ids


def cache_job_result(store: Store, job: Job, index_id: str) -> None:
    """Cache `index_id` for equal requests, unless the data is a URL, whose content can change."""
    if "data" in get_upload_ids(BuildRequest.from_json(job.request)):
        store.cache_index_id(job.key, index_id)
