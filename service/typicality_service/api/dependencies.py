"""Typed FastAPI dependencies for the routes.

A dependency that does not block is a coroutine, because FastAPI runs a plain function in a thread.
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.security import HTTPBearer

from typicality.index import Index
from typicality_service.api.array_cache import ArrayCache
from typicality_service.api.middleware.metrics import Metrics
from typicality_service.api.report_cache import ReportCache
from typicality_service.jobs.dispatcher import Dispatcher
from typicality_service.limits import Limits
from typicality_service.store.array_store import Manifest
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.store import Store
from typicality_service.store.tokens import Grant


@dataclass(frozen=True)
class AppContext:
    """The objects that all requests to one replica share."""

    object_store: ObjectStore
    dispatcher: Dispatcher
    limits: Limits
    array_cache: ArrayCache
    report_cache: ReportCache
    metrics: Metrics


def get_app_context(app: FastAPI) -> AppContext:
    context: AppContext = app.state.context
    return context


async def _get_context(request: Request) -> AppContext:
    return get_app_context(request.app)


Context = Annotated[AppContext, Depends(_get_context)]
# AuthMiddleware checks the token. The scheme is declared only so that /docs has a field for it.
_BearerScheme = Annotated[object, Depends(HTTPBearer(auto_error=False))]


async def _get_project_store(request: Request, _: _BearerScheme) -> Store:
    grant: Grant = request.state.grant
    return Store(get_app_context(request.app).object_store, grant["project"])


ProjectStore = Annotated[Store, Depends(_get_project_store)]


def _load_manifest(store: ProjectStore, reference: str) -> Manifest:
    return store.load_manifest(reference)


IndexManifest = Annotated[Manifest, Depends(_load_manifest)]


async def _load_index(context: Context, store: ProjectStore, manifest: IndexManifest) -> Index:
    arrays = {
        name: await context.array_cache.get_array(store.indexes, manifest, name)
        for name in manifest["arrays"]
    }
    return Index(manifest["id"], arrays, manifest["info"])


LoadedIndex = Annotated[Index, Depends(_load_index)]
