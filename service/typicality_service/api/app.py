"""The FastAPI application factory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import typicality
from typicality_service.api import errors
from typicality_service.api.array_cache import ArrayCache
from typicality_service.api.dependencies import AppContext
from typicality_service.api.middleware.auth import AuthMiddleware
from typicality_service.api.middleware.location import RelativeLocationMiddleware
from typicality_service.api.middleware.metrics import Metrics, MetricsMiddleware
from typicality_service.api.report_cache import ReportCache
from typicality_service.api.routes import (
    audit,
    batches,
    explorer,
    file_names,
    health,
    indexes,
    jobs,
    page,
    selections,
    uploads,
)
from typicality_service.jobs.dispatcher import Dispatcher
from typicality_service.limits import Limits
from typicality_service.settings import Settings, is_loopback
from typicality_service.store.store import Store, open_object_store
from typicality_service.store.tokens import TokenStore


def create_app(settings: Settings) -> FastAPI:
    """Create one API replica. It has no state outside the store."""
    object_store = open_object_store(settings.store)
    # This first write fails early if the store is unusable, and makes SeaweedFS create its bucket.
    Store(object_store).register_project()
    tokens = TokenStore(object_store)
    requires_token = not is_loopback(settings.host)
    if requires_token:
        tokens.ensure_bootstrap_token()
    context = AppContext(
        object_store=object_store,
        dispatcher=Dispatcher(object_store, settings),
        limits=Limits.from_environment(is_service=True),
        array_cache=ArrayCache(),
        report_cache=ReportCache(),
        metrics=Metrics(),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        context.dispatcher.start()
        yield
        await asyncio.to_thread(context.dispatcher.stop)

    # Every URL that the service emits is relative, so that it works behind any path prefix.
    app = FastAPI(
        title="Typicality",
        version=typicality.__version__,
        lifespan=lifespan,
        servers=[{"url": "."}],
        docs_url=None,  # `install_page` serves it, because FastAPI's has the schema's absolute path
        redoc_url=None,
    )
    app.state.context = context
    app.include_router(health.router)
    for module in (uploads, jobs, indexes, batches, explorer, audit, selections, file_names):
        app.include_router(module.router, prefix="/v1", responses=errors.PROBLEM_RESPONSES)
    errors.install_error_handlers(app)
    page.install_page(app)
    app.add_middleware(RelativeLocationMiddleware)
    app.add_middleware(AuthMiddleware, tokens=tokens, requires_token=requires_token)
    app.add_middleware(MetricsMiddleware, metrics=context.metrics)
    return app
