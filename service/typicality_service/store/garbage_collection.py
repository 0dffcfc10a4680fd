"""Delete the objects that no index and no running build references."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import TypedDict
from uuid import uuid4

from typicality.core.filesystem import remove_path
from typicality.errors import CorruptError
from typicality_service.store.array_store import ACCESS_MARKER, ArrayStore
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.jobs import JobStore
from typicality_service.store.keys import (
    GC_LEASES_PREFIX,
    PROGRESS_PREFIX,
    PROJECTS_PREFIX,
    get_project_prefix,
)
from typicality_service.store.leases import hold_lease
from typicality_service.store.store import Store

# In seconds.
DAY = 86_400
JOB_RECORD_RETENTION = 30 * DAY
MAX_CLOCK_SKEW = 300  # between the clocks of a builder, this process and the store


class DeletionCounts(TypedDict):
    """What a collection deleted.

    Attributes:
        uploads: Complete uploads, and multipart uploads that were abandoned.
        records: Ended jobs and cached request results.
        leftovers: Uncommitted zarr groups, expired leases, progress records and temporary files.
    """

    stages: int
    uploads: int
    records: int
    leftovers: int


def hold_gc_lease(object_store: ObjectStore) -> AbstractContextManager[None]:
    """Protect everything that is written or touched within this block from garbage collection."""
    return hold_lease(object_store, f"{GC_LEASES_PREFIX}/{int(time.time())}-{uuid4().hex}", lambda: None)


def collect_garbage(object_store: ObjectStore, unused_for: float) -> DeletionCounts:
    """Delete unreferenced objects that were last used over `unused_for` seconds ago. Indexes always stay."""
    now = time.time()
    lease_cutoffs = [start - MAX_CLOCK_SKEW for start in _list_gc_lease_starts(object_store, now)]
    cutoff = min([now - unused_for, *lease_cutoffs])
    referenced_uploads = _find_referenced_uploads(JobStore(object_store))
    counts = DeletionCounts(stages=0, uploads=0, records=0, leftovers=0)

    for project in object_store.list_names(PROJECTS_PREFIX):
        store = Store(object_store, project)
        pinned_stages = {
            key for listing in store.list_summaries() for key in listing["info"].get("kept", {}).values()
        }
        for key in _iter_unused_entries(object_store, store.stages.prefix, cutoff, pinned_stages):
            store.stages.delete(key)
            object_store.delete_all(f"{store.stages.prefix}/{key}")
            counts["stages"] += 1
        for key in _iter_unused_entries(object_store, store.uploads.prefix, cutoff, referenced_uploads):
            store.uploads.delete(key)
            counts["uploads"] += 1
        for array_store in (store.stages, store.indexes):
            counts["leftovers"] += _delete_uncommitted_groups(array_store, cutoff)
        for prefix in (get_project_prefix(project, "jobs"), get_project_prefix(project, "answers")):
            counts["records"] += _delete_older(object_store, prefix, min(cutoff, now - JOB_RECORD_RETENTION))
        counts["leftovers"] += _delete_older(object_store, get_project_prefix(project, "leases"), now - DAY)

    for prefix in (GC_LEASES_PREFIX, PROGRESS_PREFIX):
        counts["leftovers"] += _delete_older(object_store, prefix, now - DAY)
    for path in object_store.temporary_directory.glob("*"):
        with suppress(FileNotFoundError):
            if path.stat().st_ctime < min(cutoff, now - DAY):
                remove_path(path)
                counts["leftovers"] += 1
    return counts


def _list_gc_lease_starts(object_store: ObjectStore, now: float) -> list[int]:
    """Return the start time of each `hold_gc_lease` block that has a recent heartbeat."""
    return [
        int(key.split("/")[1].split("-")[0])
        for key, heartbeat_time in object_store.list_modification_times(GC_LEASES_PREFIX).items()
        if heartbeat_time > now - MAX_CLOCK_SKEW
    ]


def _find_referenced_uploads(jobs: JobStore) -> set[str]:
    """Return every string in an open job's request, which includes the ids of its uploads."""
    open_jobs = filter(None, map(jobs.get_open_job, jobs.list_open_ids()))
    return {value for job in open_jobs for value in job.request.values() if isinstance(value, str)}


def _get_last_write_times(object_store: ObjectStore, prefix: str, depth: int) -> dict[str, float]:
    """Return the latest modification time under each path that is `depth` levels below `prefix`."""
    write_times: dict[str, float] = defaultdict(float)
    for key, write_time in object_store.list_modification_times(prefix).items():
        path = "/".join(key.removeprefix(f"{prefix}/").split("/")[:depth])
        write_times[path] = max(write_times[path], write_time)
    return write_times


def _iter_unused_entries(
    object_store: ObjectStore, prefix: str, cutoff: float, referenced: set[str]
) -> Iterator[str]:
    for name, write_time in _get_last_write_times(object_store, prefix, 1).items():
        if name in referenced or write_time >= cutoff:
            continue
        # Check again just before deletion: a build may have used the entry since the first listing.
        current_times = object_store.list_modification_times(f"{prefix}/{name}")
        if 0 < max(current_times.values(), default=0) < cutoff:
            yield name


def _delete_uncommitted_groups(array_store: ArrayStore, cutoff: float) -> int:
    """Delete the zarr groups that no manifest references, which killed builds leave. Return the count."""
    count = 0
    for group, write_time in _get_last_write_times(array_store.object_store, array_store.prefix, 2).items():
        key, _, group_id = group.partition("/")
        if group_id in ("", ACCESS_MARKER) or write_time >= cutoff:
            continue
        with suppress(CorruptError):
            manifest = array_store.load_manifest(key)
            if manifest is None or manifest["group"] != group:
                array_store.object_store.delete_all(f"{array_store.prefix}/{group}")
                count += 1
    return count


def _delete_older(object_store: ObjectStore, prefix: str, cutoff: float) -> int:
    write_times = object_store.list_modification_times(prefix)
    keys = [key for key, write_time in write_times.items() if write_time < cutoff]
    object_store.delete(*keys)
    return len(keys)
