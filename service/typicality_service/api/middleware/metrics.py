"""A log record and metrics for each request."""

import logging
import time

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("typicality.api")
KNOWN_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
UNLOGGED_PATHS = {"/healthz", "/readyz", "/metrics"}


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        labels = ["method", "route", "status"]
        self.requests = Histogram("typicality_request_seconds", "Request duration", labels, registry=registry)
        self.open_jobs = Gauge("typicality_open_jobs", "Jobs queued or running", registry=registry)
        self.workers = Gauge("typicality_workers", "Workers that can start a build", registry=registry)


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app = app
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        finally:
            # Fixed labels only: text from a request could contain a token, and has unbounded cardinality.
            method = scope["method"] if scope["method"] in KNOWN_METHODS else "other"
            route = getattr(scope.get("route"), "name", "none")
            seconds = time.perf_counter() - start_time
            self.metrics.requests.labels(method, route, status).observe(seconds)
            if scope["path"] not in UNLOGGED_PATHS:
                caller = scope["state"].get("grant", {}).get("name")
                fields = {"method": method, "route": route, "status": status, "caller": caller}
                logger.info("request", extra=fields | {"seconds": round(seconds, 4)})
