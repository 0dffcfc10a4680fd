"""Access a stream's rows by index, at the cost of sequential reading if they follow a `StreamOrder`."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import Dataset

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.samplers.stream_order import StreamLayout, StreamOrder
from typicality.torch.streams.layout import UNINDEXED_HINT
from typicality.torch.streams.source import Sample, Source


class StreamReader(Dataset[Any]):
    """A map-style view of a stream, which holds one chunk of undecoded samples per open shard.

    Any order of rows gives the right items, but a row before a shard's current chunk reopens that shard.
    """

    def __init__(
        self,
        source: Source,
        layout: StreamLayout,
        ids: Array,
        transform: Callable[[Any], Any] | None,
        *,
        skip_unindexed: bool,
    ) -> None:
        self._chunk_size = 1
        self._max_open_shards = 1
        self._source = source
        self._layout = layout
        self._ids = ids
        self._transform = transform
        self._skip_unindexed = skip_unindexed
        self._cursors: dict[int, _ShardCursor] = {}  # by shard, least recently used first

    def __len__(self) -> int:
        return len(self._ids)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursors": {}}

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[Any]:
        shards, offsets = self._layout.locate_rows(np.array(rows))
        locations = list(zip(shards.tolist(), offsets.tolist(), strict=True))
        samples = {location: self._read_sample(*location) for location in sorted(set(locations))}
        # Copies, since a row may be drawn again.
        items = (self._source.decode_sample(dict(samples[location])) for location in locations)
        return list(items if self._transform is None else map(self._transform, items))

    def resize_buffers(self, stream_order: StreamOrder, world_size: int) -> None:
        """Hold the chunks that `stream_order` needs. Call it before the workers start."""
        self._chunk_size = stream_order.get_chunk_size(world_size)
        # A batch may span two windows, which may have no shard in common.
        self._max_open_shards = 2 * stream_order.get_interleave_count(world_size)

    def _read_sample(self, shard: int, offset: int) -> Sample:
        cursor = self._cursors.pop(shard, None)
        if cursor is None or offset < cursor.start:
            cursor = _ShardCursor(self._iter_verified_samples(shard))
        sample = cursor.read_sample(offset, self._chunk_size)
        self._cursors[shard] = cursor
        if len(self._cursors) > self._max_open_shards:
            del self._cursors[next(iter(self._cursors))]
        return sample

    def _iter_verified_samples(self, shard: int) -> Iterator[Sample]:
        start = self._layout.shard_starts[shard]
        rows = self._layout.rows[start : start + self._layout.shard_sizes[shard]]
        expected_ids = map(str, self._ids[rows].tolist())
        samples = self._source.iter_samples(shard)
        name = self._source.shard_names[shard]
        return _verify_ids(samples, expected_ids, name, skip_unindexed=self._skip_unindexed)


class _ShardCursor:
    """An open shard, and its latest chunk."""

    def __init__(self, samples: Iterator[Sample]) -> None:
        self.start = 0  # the chunk's offset
        self._samples = samples
        self._chunk: list[Sample] = []

    def read_sample(self, offset: int, chunk_size: int) -> Sample:
        while offset >= self.start + len(self._chunk):
            self.start += len(self._chunk)
            self._chunk = list(islice(self._samples, chunk_size))
        return self._chunk[offset - self.start]


def _verify_ids(
    samples: Iterator[tuple[Any, Sample]], expected_ids: Iterator[str], name: str, *, skip_unindexed: bool
) -> Iterator[Sample]:
    """Yield the samples of `expected_ids`. The last is yielded only once the shard has ended."""

    def raise_mismatch(actual: str, expected: str | None) -> NoReturn:
        expectation = "its end" if expected is None else f"the id {expected!r}"
        raise InputError(
            f"{name} has {actual} where the index implies {expectation}. If their orders differ, pass "
            f"Stream(dataset, scan=True). If the stream has additional rows, {UNINDEXED_HINT}"
        )

    expected = next(expected_ids, None)
    last_samples = []
    for key, sample in samples:
        if str(key) == expected:
            expected = next(expected_ids, None)
            if expected is None:
                last_samples.append(sample)
            else:
                yield sample
        elif not skip_unindexed:
            raise_mismatch(f"the id {key!r}", expected)
    if expected is not None:
        raise_mismatch("its end", expected)
    yield from last_samples
