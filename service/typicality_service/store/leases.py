"""Leases, which prevent identical builds from running concurrently.

They only avoid duplicate work. Every write is safe under concurrency, so early expiry is harmless.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from typicality.errors import CorruptError, ServiceError
from typicality_service.store.backends.base import SHORT_RETRY_TIMEOUT, ObjectStore

# In seconds.
HEARTBEAT_INTERVAL = 0.5
LEASE_TIMEOUT = 4.0


@contextmanager
def hold_lease(object_store: ObjectStore, key: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the lease at `key`, calling `on_wait` at each poll while another process holds it."""
    _acquire_lease(object_store, key, on_wait)
    released = threading.Event()
    # A lost heartbeat or release is harmless, so neither may delay the holder for a whole outage.
    object_store = object_store.with_retry_timeout(SHORT_RETRY_TIMEOUT)

    def send_heartbeats() -> None:
        while not released.wait(max(HEARTBEAT_INTERVAL, object_store.min_write_interval)):
            with suppress(ServiceError):
                object_store.write_json(key, uuid.uuid4().hex, durable=False)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with suppress(ServiceError):
            object_store.delete(key)


def _acquire_lease(object_store: ObjectStore, key: str, on_wait: Callable[[], None]) -> None:
    # A lease expires when its value is unchanged for LEASE_TIMEOUT of polling. Neither clock skew counts, nor
    # the time that a read spends in an outage, during which the holder cannot write.
    last_heartbeat = None
    unchanged_seconds = 0.0
    while True:
        try:
            heartbeat = object_store.read_json(key)
        except CorruptError:
            heartbeat = ""
        if heartbeat is None and object_store.write_json(key, uuid.uuid4().hex, replace=False, durable=False):
            return
        if heartbeat != last_heartbeat:
            last_heartbeat = heartbeat
            unchanged_seconds = 0.0
        elif unchanged_seconds > LEASE_TIMEOUT:
            object_store.delete(key)
        on_wait()
        time.sleep(object_store.poll_seconds)
        unchanged_seconds += object_store.poll_seconds
