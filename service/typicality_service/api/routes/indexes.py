"""List, inspect, fetch and delete indexes."""

from typing import Any

from fastapi import APIRouter, Request, Response

from typicality.index.summary import summarize_index
from typicality_service.api.array_cache import NPY_RESPONSES
from typicality_service.api.dependencies import Context, IndexManifest, ProjectStore
from typicality_service.api.schemas import IndexRecord, IndexSummary
from typicality_service.store.store import IndexListing

router = APIRouter(prefix="/indexes", tags=["indexes"])


@router.get("", response_model=list[IndexSummary])
def list_indexes(store: ProjectStore) -> list[IndexListing]:
    """List the project's indexes, oldest first."""
    return store.list_summaries()


@router.get("/{reference}", response_model=IndexRecord)
async def inspect_index(manifest: IndexManifest) -> dict[str, Any]:
    """Describe the index with this name or id."""
    return manifest | {"summary": summarize_index(manifest["id"], manifest["info"])}


@router.delete("/{reference}", status_code=204)
def delete_index(store: ProjectStore, reference: str) -> None:
    """Delete an index and its names. If `reference` is one of several names, delete only that name."""
    store.delete(reference)


@router.get("/{reference}/arrays/{name}", response_class=Response, responses=NPY_RESPONSES)
async def fetch_array(
    request: Request, context: Context, store: ProjectStore, manifest: IndexManifest, name: str
) -> Response:
    """Return one array as a .npy file, with its digest as the ETag."""
    return await context.array_cache.make_response(request, store.indexes, manifest, name)
