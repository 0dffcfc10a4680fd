"""Distribute one stage's work to the cluster's idle workers."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from distributed import get_client, get_worker

from typicality_service.jobs.cluster import get_build_workers
from typicality_service.kernels.base import Map
from typicality_service.kernels.cpu.backend import THREAD_COUNT
from typicality_service.kernels.devices import open_kernels
from typicality_service.settings import Settings

MIN_BATCH_TIMEOUT_SECONDS = 10.0  # a remote worker may have to load a model
logger = logging.getLogger("typicality.jobs")


def map_on_cluster[Item, Result](
    local_map: Map, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """A `DistributedMap`. It maps locally for TYPICALITY_SHARE_AFTER seconds, and then adds idle workers."""
    remaining_items = iter(items)
    start_time = time.monotonic()
    local_deadline = start_time + Settings.from_flags().share_after
    yield from local_map(function, _iter_until(local_deadline, remaining_items))
    next_items = list(islice(remaining_items, 1))
    if not next_items:
        return
    remaining_items = chain(next_items, remaining_items)
    idle_workers = _find_idle_workers()
    if idle_workers:
        yield from _map_in_rounds(local_map, function, remaining_items, idle_workers)
    yield from local_map(function, remaining_items)


def _map_in_rounds[Item, Result](
    local_map: Map, function: Callable[[Item], Result], items: Iterator[Item], workers: list[str]
) -> Iterator[Result]:
    """Map one batch locally and one on each of `workers` per round, until no items or no workers remain.

    A batch that times out, because its worker died or started another build, is recomputed locally. A build
    therefore never depends on another worker.
    """
    client = get_client()
    batch_size = 4 * THREAD_COUNT
    remote_item_count = 0
    # As a task's result, the function and its arrays are transferred to each worker only once.
    function_future = client.submit(
        _identity, [function], key=f"shared-{uuid.uuid4().hex}", workers=workers[:1]
    )
    while workers:
        local_batch = list(islice(items, batch_size))
        if not local_batch:
            break
        batches = {worker: list(islice(items, batch_size)) for worker in workers}
        futures = {
            worker: client.submit(_map_batch, function_future, batch, workers=[worker], pure=False)
            for worker, batch in batches.items()
            if batch
        }
        start_time = time.monotonic()
        yield from local_map(function, local_batch)
        local_seconds = time.monotonic() - start_time
        deadline = time.monotonic() + max(MIN_BATCH_TIMEOUT_SECONDS, 2 * local_seconds)
        for worker, future in futures.items():
            try:
                results = future.result(max(deadline - time.monotonic(), 0.1))
                remote_item_count += len(batches[worker])
            except Exception:  # if the batch itself caused the error, the local map raises it again
                workers.remove(worker)
                results = list(local_map(function, batches[worker]))
            yield from results
    logger.info("shared work", extra={"items": remote_item_count})


def _iter_until[Item](deadline: float, items: Iterator[Item]) -> Iterator[Item]:
    """Unlike `itertools.takewhile`, this consumes no item that it does not yield."""
    with suppress(StopIteration):
        while time.monotonic() < deadline:
            yield next(items)


def _find_idle_workers() -> list[str]:
    with suppress(OSError):
        client: Any = get_client()
        tasks_by_worker = client.sync(client.scheduler.processing, workers=None, callback_timeout=5)
        addresses = get_build_workers(client).keys() - {get_worker().address}
        return [address for address, tasks in tasks_by_worker.items() if not tasks and address in addresses]
    return []


def _identity[Value](value: Value) -> Value:
    return value


def _map_batch[Item, Result](
    boxed_function: list[Callable[[Item], Result]], batch: list[Item]
) -> list[Result]:
    with open_kernels("cpu") as kernels:
        return list(kernels.map(boxed_function[0], batch))
