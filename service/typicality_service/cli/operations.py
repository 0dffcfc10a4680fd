"""The commands that run and maintain the service."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from typicality.core.validation import check_number
from typicality.errors import InputError
from typicality_service.cli.flags import StoreFlag

if TYPE_CHECKING:
    from typicality_service.settings import Settings


def start_service(
    *,
    store: StoreFlag = None,
    host: str | None = None,
    port: int | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> None:
    """Run the REST API and the web page.

    Args:
        host: The address to listen on. Defaults to TYPICALITY_HOST, or else to 127.0.0.1.
        port: The port to listen on. Defaults to TYPICALITY_PORT, or else to 8000.
        scheduler: A scheduler's address. Defaults to TYPICALITY_SCHEDULER, or else to an embedded cluster.
        workers: The number of embedded workers. Defaults to TYPICALITY_WORKERS, or else to 1.
    """
    from typicality_service.api.server import run_server

    run_server(_configure_process(store=store, host=host, port=port, scheduler=scheduler, workers=workers))


def start_scheduler(*, host: str = "127.0.0.1", port: int = 8786) -> None:
    """Run a cluster's scheduler.

    Args:
        host: The address to listen on.
        port: The port to listen on.
    """
    from typicality_service.jobs.cluster import run_scheduler

    # TYPICALITY_HOST applies to the API: only an explicit --host exposes the scheduler to the network.
    run_scheduler(host or "127.0.0.1", _configure_process(port=port).port)


def start_worker(*, scheduler: str | None = None, memory: str | None = None) -> None:
    """Run one of a cluster's workers.

    Args:
        scheduler: The scheduler's address, such as tls://127.0.0.1:8786. Defaults to TYPICALITY_SCHEDULER.
        memory: The maximum memory that a build on this worker may need, such as 16GiB.
    """
    from typicality_service.jobs.cluster import run_worker

    settings = _configure_process(scheduler=scheduler, worker_memory=memory)
    if not settings.scheduler:
        raise InputError("a worker needs --scheduler or TYPICALITY_SCHEDULER")
    run_worker(settings.scheduler, settings.worker_memory)


def collect_unused(*, store: StoreFlag = None, unused_for: float = 24) -> None:
    """Delete unused stages and uploads.

    Args:
        unused_for: The minimum time since an entry's last use, in hours.
    """
    from typicality_service.store.garbage_collection import collect_garbage
    from typicality_service.store.store import open_object_store

    seconds = 3600 * check_number("--unused-for", unused_for, 0)
    print(json.dumps(collect_garbage(open_object_store(store, create=False), seconds)))


def _configure_process(**flags: str | int | None) -> Settings:
    """Switch to JSON logging, and return the environment's settings overridden by `flags`."""
    from typicality_service.logs import configure_json_logging
    from typicality_service.settings import Settings

    configure_json_logging()
    return Settings.from_flags(**flags)


COMMANDS: dict[str, Callable[..., None]] = {
    "serve": start_service,
    "scheduler": start_scheduler,
    "worker": start_worker,
    "collect": collect_unused,
}
