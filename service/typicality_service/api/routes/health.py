"""Liveness, readiness and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from typicality.errors import ServiceError
from typicality_service.api.dependencies import Context

router = APIRouter(tags=["operations"])


@router.get("/healthz", name="health")
async def check_liveness() -> dict[str, str]:
    """Succeed if the process is running."""
    return {"status": "ok"}


@router.get("/readyz", name="ready")
def check_readiness(context: Context) -> dict[str, str]:
    """Succeed if the store responds, a worker can start a build, and jobs are being dispatched."""
    context.object_store.read_json("_ready")
    dispatcher = context.dispatcher
    if not dispatcher.connection.workers:
        raise ServiceError("no worker is up")
    if not dispatcher.is_dispatching:
        raise ServiceError("the job queue cannot be read; see the service's log for the cause")
    return {"status": "ready"}


@router.get("/metrics", name="metrics", response_class=Response)
def get_metrics(context: Context) -> Response:
    """Return the Prometheus metrics."""
    context.metrics.workers.set(len(context.dispatcher.connection.workers))
    context.metrics.open_jobs.set(len(context.dispatcher.open_jobs))
    return Response(generate_latest(context.metrics.registry), media_type=CONTENT_TYPE_LATEST)
