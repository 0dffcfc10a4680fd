"""The Dask scheduler and workers, embedded in the service or as processes of their own."""

import asyncio
import logging
import signal
import tempfile
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import dask.config
from distributed import Client, Nanny, Scheduler, Security, Worker
from distributed.comm.addressing import get_address_host, parse_address
from distributed.scheduler import TaskState, WorkerState
from distributed.utils import get_ip

from typicality.errors import InputError
from typicality_service.jobs import credentials
from typicality_service.kernels.gpu.assignment import WorkerRegistration, has_gpu
from typicality_service.limits import get_machine_memory
from typicality_service.settings import get_state_directory

type Resources = dict[str, float]

DASK_CONFIG: dict[str, Any] = {
    # Dask would limit every numeric library to one thread, in workers and in this process.
    "distributed.nanny.pre-spawn-environ": {"MALLOC_TRIM_THRESHOLD_": None, "PYTHONHASHSEED": None},
    "distributed.nanny.pre-spawn-environ.DASK_LOGGING__DISTRIBUTED": "warning",
    # A job counts its own attempts, and the dispatcher submits it again.
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.worker-ttl": "2 minutes",
    "distributed.scheduler.idle-timeout": None,  # overrides the user's Dask configuration
    "logging.distributed": "warning",
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1 minute",
}
RESOURCE_NAMES = {"BUILD", "MEMORY", "GPU"}
START_TIMEOUT_SECONDS = 300
RESTART_DELAY_SECONDS = 1
logger = logging.getLogger("typicality.jobs")


class NoHttpMixin:
    """Dask opens an unauthenticated HTTP port even with `dashboard=False`, and has no option to close it."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class BuildScheduler(NoHttpMixin, Scheduler):
    """A scheduler that supports the task annotation `prefers_gpu`.

    A task's resources are fixed when it is first submitted, so a GPU resource would block the task
    indefinitely after the last GPU worker leaves. This preference is evaluated at each assignment.
    """

    def valid_workers(self, ts: TaskState) -> set[WorkerState] | None:
        workers = super().valid_workers(ts)
        if workers and (ts.annotations or {}).get("prefers_gpu"):
            return {worker for worker in workers if worker.resources.get("GPU")} or workers
        return workers


class BuildWorker(NoHttpMixin, Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.state.total_resources["GPU"]:
            WorkerRegistration.current = WorkerRegistration(get_state_directory() / "gpus")


def to_tls_address(address: str) -> str:
    """`address` with the scheme tls://, so that tcp://host:port and host:port name the same scheduler."""
    return f"tls://{parse_address(address)[1]}"


def get_build_workers(client: Client) -> dict[str, Resources]:
    """The resources of each worker that can start a build, by address. A plain `dask worker` cannot."""
    scheduler: Any = client.scheduler
    identity = client.sync(scheduler.identity, n_workers=-1, callback_timeout=10)
    return {
        address: worker["resources"]
        for address, worker in identity["workers"].items()
        if worker["status"] == "running" and worker["resources"].keys() >= RESOURCE_NAMES
    }


class EmbeddedCluster(threading.Thread):
    """A scheduler in this process and its workers in others, on loopback and with temporary credentials.

    Dask's `LocalCluster` does not replace a nanny that closes, and closes one whose worker restarts slowly.
    """

    def __init__(self, worker_count: int, memory: int | None) -> None:
        super().__init__(name="cluster", daemon=True)
        self.worker_count = worker_count
        self.memory = memory or get_machine_memory() // worker_count
        self.security = credentials.create_temporary_credentials()
        self.address: Future[str] = Future()
        self._stop_requested: Future[None] = Future()

    def run(self) -> None:
        try:
            _run_with_dask_config(self._serve_until_closed())
        except Exception as error:
            if self.address.done():
                raise
            self.address.set_exception(error)

    def close(self) -> None:
        """Close the workers and then the scheduler."""
        self._stop_requested.set_result(None)
        self.join()

    async def _serve_until_closed(self) -> None:
        async with (
            _create_scheduler("127.0.0.1", 0, self.security) as scheduler,
            asyncio.TaskGroup() as group,
        ):
            tasks = [
                group.create_task(_supervise_worker(scheduler.address, self.memory, lambda: self.security))
                for _ in range(self.worker_count)
            ]
            self.address.set_result(scheduler.address)
            await asyncio.wrap_future(self._stop_requested)
            for task in tasks:
                task.cancel()


def run_scheduler(host: str, port: int) -> None:
    """Run a scheduler until a signal. Its first start creates the shared credentials."""
    credentials.ensure_shared_credentials()
    security = credentials.load_shared_credentials()

    async def serve_until_finished() -> None:
        try:
            async with _create_scheduler(host, port, security) as scheduler:
                await scheduler.finished()
        except RuntimeError as error:
            raise InputError(f"cannot start the scheduler: {error.__cause__ or error}") from error

    _run_until_signal(serve_until_finished())


def run_worker(scheduler_address: str, memory: int | None) -> None:
    """Run a worker until a signal. It waits for its scheduler and for the shared credentials."""
    address = to_tls_address(scheduler_address)
    try:
        get_address_host(address)
    except ValueError as error:
        raise InputError(f"the scheduler address {scheduler_address!r} is not tls://HOST:PORT") from error
    _run_until_signal(
        _supervise_worker(address, memory or get_machine_memory(), credentials.load_shared_credentials)
    )


def _create_scheduler(host: str, port: int, security: Security) -> BuildScheduler:
    return BuildScheduler(host=host, port=port, protocol="tls", security=security, dashboard=False)


async def _supervise_worker(address: str, memory: int, get_security: Callable[[], Security]) -> None:
    """Keep one worker connected to the scheduler at `address`, until cancelled.

    A nanny restarts a worker process that dies. The nanny itself closes when the scheduler is lost or a
    worker process fails to start, so this replaces the nanny.
    """
    # A worker runs one build at a time, on all its cores. MEMORY and GPU decide which builds it is given.
    resources = {"BUILD": 1, "MEMORY": memory, "GPU": int(has_gpu())}
    while True:
        try:
            nanny = Nanny(
                address,
                host=get_ip(get_address_host(address)),  # only the interface that reaches the scheduler
                security=get_security(),
                worker_class=BuildWorker,
                nthreads=1,
                resources=resources,
                memory_limit=0,
                death_timeout=START_TIMEOUT_SECONDS,
                preload=["typicality_service.jobs.preload"],
                dashboard=False,
            )
            try:
                await nanny.start()
                await nanny.finished()
            finally:
                await nanny.close()
        except Exception as error:
            logger.warning("cannot start", extra={"cause": repr(error.__cause__ or error)})
        await asyncio.sleep(RESTART_DELAY_SECONDS)


def _run_until_signal(coroutine: Coroutine[Any, Any, None]) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    _run_with_dask_config(coroutine)


def _run_with_dask_config(coroutine: Coroutine[Any, Any, None]) -> None:
    # Dask puts its scratch directory first on sys.path. The default one has a fixed name in the system's
    # temporary directory, so another local user could create it and supply modules.
    with tempfile.TemporaryDirectory(prefix="typicality-", ignore_cleanup_errors=True) as scratch_directory:
        dask.config.set(DASK_CONFIG | {"temporary-directory": scratch_directory})
        asyncio.run(coroutine)
