"""Find where a stream holds each row of an index."""

from itertools import islice

import numpy as np

from typicality.core.strings import make_string_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index.subset import find_rows_by_id
from typicality.samplers.stream_order import StreamLayout
from typicality.torch.streams.source import Source

PROBE_ROWS = 8  # per shard
UNINDEXED_HINT = "rebuild the index, or pass Stream(dataset, skip_unindexed=True) to drop such rows"


def infer_layout(source: Source, ids: Array) -> StreamLayout | None:
    """Return the layout if each shard starts with consecutive rows of the index, and otherwise None.

    That holds if the index was built from the shards. Each is then assumed to extend to the start of another,
    which `StreamReader` verifies as it reads.
    """
    shard_ids = [_read_ids(source, shard, PROBE_ROWS) for shard in range(len(source.shard_names))]
    rows_by_id = dict.fromkeys((key for keys in shard_ids for key in keys), -1)
    for row, key in enumerate(map(str, ids)):
        if key in rows_by_id:
            rows_by_id[key] = row
    probes = [[rows_by_id[key] for key in keys] for keys in shard_ids]
    starts = sorted(rows[0] for rows in probes if rows)
    if not starts or starts[0] != 0 or len(set(starts)) < len(starts):
        return None
    stops = dict(zip(starts, [*starts[1:], len(ids)], strict=True))
    ranges = [range(rows[0], stops[rows[0]]) if rows else range(0) for rows in probes]
    if any(rows != list(row_range[:PROBE_ROWS]) for rows, row_range in zip(probes, ranges, strict=True)):
        return None
    all_rows = np.concatenate([np.arange(row_range.start, row_range.stop) for row_range in ranges])
    return StreamLayout(all_rows, np.array([len(row_range) for row_range in ranges]))


def scan_layout(source: Source, ids: Array, *, skip_unindexed: bool) -> StreamLayout:
    """Return the layout, by reading every shard's ids."""
    indexed_ids = set(map(str, ids))
    stream_ids: list[str] = []
    shard_sizes = []
    for shard, name in enumerate(source.shard_names):
        keys = _read_ids(source, shard, None)
        unindexed = next((key for key in keys if key not in indexed_ids), None)
        if unindexed is not None and not skip_unindexed:
            raise InputError(
                f"{name} has the id {unindexed!r}, which is not in the index, whose ids look like "
                f"{ids.item(0)!r}: {UNINDEXED_HINT}"
            )
        keys = [key for key in keys if key in indexed_ids]
        stream_ids += keys
        shard_sizes.append(len(keys))
    if missing_ids := indexed_ids.difference(stream_ids):
        raise InputError(
            f"{len(missing_ids)} of the index's ids, such as {min(missing_ids)!r}, are not in the stream: "
            "use index.align(ids) with the stream's ids"
        )
    return StreamLayout(find_rows_by_id(ids, make_string_array(stream_ids)), np.array(shard_sizes))


def _read_ids(source: Source, shard: int, max_count: int | None) -> list[str]:
    return [str(key) for key, _ in islice(source.iter_samples(shard), max_count)]
