"""An index's audit: its summary, the rows of each finding, and its files."""

from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Query, Response
from fastapi.concurrency import run_in_threadpool

from typicality.audit.auditor import create_report
from typicality.audit.report import AuditReport, Finding
from typicality.core.arrays import read_npy
from typicality.core.types import Array
from typicality.errors import CorruptError, InputError, NotFoundError
from typicality.index import Index
from typicality.index.placement import Placement
from typicality_service.api.array_cache import NPY_RESPONSES
from typicality_service.api.dependencies import Context, IndexManifest, LoadedIndex, ProjectStore
from typicality_service.api.downloads import (
    TABLE_RESPONSES,
    TableFormat,
    make_npy_response,
    make_table_response,
)
from typicality_service.api.previews import describe_preview, load_previews
from typicality_service.api.schemas import AuditRecord, FindingPage
from typicality_service.building.backend import find_text_previews
from typicality_service.store.jobs import JobStore
from typicality_service.store.store import Store

router = APIRouter(prefix="/indexes/{reference}/audit", tags=["audit"])
MAX_PAGE_SIZE = 1000


def _get_report(
    context: Context,
    store: ProjectStore,
    manifest: IndexManifest,
    index: LoadedIndex,
    placement: Annotated[
        str | None, Query(description="The id of the job that placed the test rows.")
    ] = None,
    probabilities: Annotated[str | None, Query(description="The upload id of a model's predictions.")] = None,
    losses: Annotated[str | None, Query(description="The upload id of a model's loss on each row.")] = None,
) -> AuditReport:
    def compute_report() -> AuditReport:
        previews = None
        with suppress(CorruptError, NotFoundError):
            previews = store.stages.read_array(find_text_previews(store, index.info), "preview")
        return create_report(
            index,
            None if placement is None else _load_placement(store, index, placement),
            _read_upload(store, probabilities),
            _read_upload(store, losses),
            previews,
        )

    key = store.project, index.id, manifest["digest"], placement, probabilities, losses
    return context.report_cache.get_or_compute(key, compute_report)


Report = Annotated[AuditReport, Depends(_get_report)]


@router.get("", response_model=AuditRecord)
def audit_index(report: Report) -> dict[str, Any]:
    """Audit the index, and return the size of each finding."""
    return {
        "rows": len(report.index),
        "kept": len(report.rows_to_keep),
        "counts": report.count_findings(),
        "rates": report.get_rates(),
        "summary": report.summarize_findings(),
    }


@router.get("/findings/{finding}", response_model=FindingPage, response_model_exclude_none=True)
async def list_finding(
    context: Context,
    store: ProjectStore,
    manifest: IndexManifest,
    report: Report,
    finding: Finding,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
) -> dict[str, Any]:
    """List one page of a finding's rows, most important first, each with its text or thumbnail."""
    columns = await run_in_threadpool(report.get_findings, finding, slice(offset, offset + limit))
    previews = await load_previews(context.array_cache, store, manifest)

    def describe_page() -> dict[str, Any]:
        items = [_describe_entry(columns, position) for position in range(len(columns["row"]))]
        for item in items:
            row = item["row"]
            item |= describe_preview(previews, row) | {"density": report.index.density.item(row)}
            if "embedding" in report.index.arrays:
                item["x"], item["y"] = report.index.embedding[row].tolist()
        return {"total": report.count_findings().get(finding, 0), "items": items}

    return await run_in_threadpool(describe_page)


@router.get("/export", response_class=Response, responses=TABLE_RESPONSES)
def export_findings(
    store: ProjectStore, report: Report, format: TableFormat = "csv", finding: Finding | None = None
) -> Response:
    """Export one finding, or all, as a file."""
    return make_table_response(
        store, report.get_findings(finding), f"{report.index.id}-{finding or 'findings'}", format
    )


@router.get("/keep", response_class=Response, responses=NPY_RESPONSES)
def fetch_rows_to_keep(report: Report) -> Response:
    """Return the indices of the rows to keep, as a .npy file."""
    return make_npy_response(report.rows_to_keep)


def _describe_entry(columns: dict[str, Array], position: int) -> dict[str, Any]:
    """Labels and ids are sent as strings, because JavaScript would round a large integer."""
    values = {name: column.item(position) for name, column in columns.items()}
    entry = {name: values[name] for name in ("row", "score", "group", "test_row")}
    for field in ("id", "label", "suggested_label"):
        parts = [str(value) for name, value in values.items() if name.startswith(field) and value is not None]
        entry[field] = ", ".join(parts) if parts else None
    return entry


def _load_placement(store: Store, index: Index, job_id: str) -> Placement:
    job = JobStore(store.object_store).get_job(store.project, job_id)
    entry = store.stages.read_entry(f"placement-{job.id}") if job.request["base"] == index.id else None
    if not entry:
        raise InputError(
            f"the job {job_id} has no placement on the index {index.id}; its state is {job.state}"
        )
    return Placement(**entry[1])


def _read_upload(store: Store, upload_id: str | None) -> Array | None:
    if upload_id is None:
        return None
    with store.uploads.open_upload(upload_id) as path:
        return np.array(read_npy(path))
