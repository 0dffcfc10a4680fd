"""A replica's connection to the scheduler, which reconnects after a failure."""

import logging
import threading
from contextlib import suppress

from distributed import Client

from typicality_service.jobs import cluster
from typicality_service.jobs.credentials import load_shared_credentials
from typicality_service.settings import Settings

POLL_INTERVAL_SECONDS = 0.5
logger = logging.getLogger("typicality.jobs")


class SchedulerConnection(threading.Thread):
    """A separate thread, because connecting to an unresponsive scheduler never times out.

    Attributes:
        client: Dask's client, or None while there is no connection.
        workers: The resources of each worker that can start a build.
    """

    def __init__(self, settings: Settings, stop_event: threading.Event) -> None:
        super().__init__(name="scheduler-connection", daemon=True)
        self.settings = settings
        self.stop_event = stop_event
        self.client: Client | None = None
        self.workers: list[cluster.Resources] = []
        self._embedded_cluster: cluster.EmbeddedCluster | None = None

    def run(self) -> None:
        while not self.stop_event.is_set():
            try:
                self._refresh_workers()
            except Exception as error:
                logger.warning("no scheduler", extra={"cause": repr(error)})
                self._disconnect()
            self.stop_event.wait(POLL_INTERVAL_SECONDS)
        self._disconnect()
        if self._embedded_cluster:
            self._embedded_cluster.close()

    def _refresh_workers(self) -> None:
        self.client = self.client or self._connect()
        self.workers = list(cluster.get_build_workers(self.client).values())

    def _connect(self) -> Client:
        if self.settings.scheduler:
            address = cluster.to_tls_address(self.settings.scheduler)
            security = load_shared_credentials()
        else:
            if not (self._embedded_cluster and self._embedded_cluster.is_alive()):
                self._embedded_cluster = cluster.EmbeddedCluster(
                    self.settings.workers, self.settings.worker_memory
                )
                self._embedded_cluster.start()
            address = self._embedded_cluster.address.result()
            security = self._embedded_cluster.security
        return Client(address, security=security, timeout=5, set_as_default=False)

    def _disconnect(self) -> None:
        client = self.client
        self.client = None
        self.workers = []
        if client:
            with suppress(Exception):
                client.close(timeout=2)
