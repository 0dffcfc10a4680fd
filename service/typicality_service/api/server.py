"""Run the API on uvicorn."""

import gc
import logging
import socket

import uvicorn

from typicality.errors import InputError
from typicality_service.api.app import create_app
from typicality_service.api.dependencies import get_app_context
from typicality_service.settings import Settings

SHUTDOWN_TIMEOUT_SECONDS = 5


def run_server(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, then let open requests finish."""
    app = create_app(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    store_location = get_app_context(app).object_store.location
    logging.getLogger("typicality.api").info("serving", extra={"url": url, "store": store_location})
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
    )
    gc.freeze()  # otherwise each full collection traverses every imported module, and blocks all requests
    uvicorn.Server(config).run([listener])
