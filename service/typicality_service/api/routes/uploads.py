"""Uploads, in one request or in parts."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, cast

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from typicality.core.multipart import PartManifest
from typicality.errors import InputError, NotFoundError
from typicality.request.formats import FORMATS, detect_format
from typicality_service.api.dependencies import Context, ProjectStore
from typicality_service.api.schemas import MultipartRequest, MultipartStatus, UploadRecord
from typicality_service.api.upload_validation import validate_array, validate_array_header
from typicality_service.limits import Limits
from typicality_service.store.store import Store
from typicality_service.store.uploads import UploadInfo

router = APIRouter(tags=["uploads"])
BINARY_BODY_SCHEMA = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}
WRITE_BUFFER_BYTES = 2**22


@router.post(
    "/uploads", name="upload", status_code=201, response_model=UploadRecord, openapi_extra=BINARY_BODY_SCHEMA
)
async def upload_file(
    request: Request,
    context: Context,
    store: ProjectStore,
    format: Annotated[
        str, Query(description="The file's suffix.", json_schema_extra={"enum": [*FORMATS]})
    ] = "npy",
    sha256: Annotated[
        str | None, Query(description="The file's expected digest. A mismatch is an error.")
    ] = None,
) -> UploadInfo:
    """Store the request body as a file. Its id is `<SHA-256>.<format>`, so duplicates are stored once."""
    format = detect_format(f"upload.{format}")
    with store.object_store.temporary_path() as path, store.object_store.translate_storage_errors():
        digest, size = await _write_body(request, path, partial(context.limits.check_limit, "upload_bytes"))
        if sha256 and sha256.lower() != digest:
            raise InputError(f"the received file has the SHA-256 {digest}, which differs from sha256")
        if not size:
            raise InputError("the file is empty")
        return await run_in_threadpool(_store_file, store, path, f"{digest}.{format}", context.limits)


@router.post("/uploads/multipart")
def submit_manifest(context: Context, store: ProjectStore, body: MultipartRequest) -> MultipartStatus:
    """Start, resume or complete an upload in parts. It is complete once this returns no `missing_parts`."""
    context.limits.check_limit("upload_bytes", body.size)
    manifest = cast(PartManifest, body.model_dump() | {"format": detect_format(f"upload.{body.format}")})
    store.register_project()
    id = store.uploads.add_manifest(manifest)
    if missing_parts := store.uploads.list_missing_parts(id, len(body.parts)):
        return MultipartStatus(id=id, missing_parts=missing_parts)
    shape = None
    if manifest["format"] == "npy":
        with store.uploads.open_part(id, manifest, 0) as path:
            if path is None:
                return MultipartStatus(id=id, missing_parts=[0])
            shape = validate_array_header(path, body.size, context.limits)
    store.uploads.touch({"id": id, "size": body.size, "shape": shape})
    return MultipartStatus(id=id, missing_parts=[])


@router.put("/uploads/{id}/parts/{index}", status_code=204, openapi_extra=BINARY_BODY_SCHEMA)
async def upload_part(request: Request, context: Context, store: ProjectStore, id: str, index: int) -> None:
    """Store the request body as the part `index`, counting from 0. It must match the upload's manifest."""
    manifest = await run_in_threadpool(store.uploads.get_manifest, id)
    if not 0 <= index < len(manifest["parts"]):
        raise InputError(f"index must be from 0 to {len(manifest['parts']) - 1}, not {index}")
    expected_size = min(manifest["part_size"], manifest["size"] - index * manifest["part_size"])
    expected_digest = manifest["parts"][index]

    def check_size(size: int) -> None:
        if size > expected_size:
            raise InputError(f"part {index} must have {expected_size:,} bytes, but has at least {size:,}")

    with store.object_store.temporary_path() as path, store.object_store.translate_storage_errors():
        digest, size = await _write_body(request, path, check_size)
        if (digest, size) != (expected_digest, expected_size):
            raise InputError(
                f"part {index} has {size:,} bytes with the SHA-256 {digest}, but its manifest has "
                f"{expected_size:,} bytes with {expected_digest}; the file may have changed during the upload"
            )
        if index == 0 and manifest["format"] == "npy":  # fails before the other parts are sent
            await run_in_threadpool(validate_array_header, path, manifest["size"], context.limits)
        await run_in_threadpool(store.uploads.add_part, path, id, index)


@router.get("/uploads/{id}", response_model=UploadRecord)
def inspect_upload(store: ProjectStore, id: str) -> UploadInfo:
    """Describe an upload. Status 404 means that the file must be uploaded."""
    return store.uploads.get_record(id)


def _store_file(store: Store, path: Path, id: str, limits: Limits) -> UploadInfo:
    # A retry after a timeout finds the first attempt's record, and must not take as long as that attempt.
    with suppress(NotFoundError):
        record = store.uploads.get_record(id)
        store.uploads.touch(record)
        return record
    shape = validate_array(path, limits) if id.endswith(".npy") else None
    record = {"id": id, "size": path.stat().st_size, "shape": shape}
    store.register_project()
    store.uploads.add(path, record)
    return record


async def _write_body(request: Request, path: Path, check_size: Callable[[int], None]) -> tuple[str, int]:
    """Stream the request body to `path`, and return its SHA-256 and its size in bytes.

    `check_size` receives the declared size and then each running total, and raises if it is too large.
    """
    check_size(int(request.headers.get("content-length", 0)))
    hasher = hashlib.sha256()
    received_bytes = 0
    written_bytes = 0
    buffer: list[bytes] = []
    with path.open("wb") as file:

        def flush_buffer() -> None:
            for chunk in buffer:
                hasher.update(chunk)
                file.write(chunk)
            buffer.clear()

        async for chunk in request.stream():  # the last chunk is empty
            received_bytes += len(chunk)
            check_size(received_bytes)
            buffer.append(chunk)
            if received_bytes - written_bytes >= WRITE_BUFFER_BYTES or not chunk:
                await run_in_threadpool(flush_buffer)
                written_bytes = received_bytes
    return hasher.hexdigest(), received_bytes
