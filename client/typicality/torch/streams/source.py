"""The interface that each streaming library's adapter implements."""

from collections.abc import Iterator
from typing import Any, Protocol

type Sample = dict[str, Any]


class Source(Protocol):
    """A stream's shards, with reading separated from decoding."""

    shard_names: list[str]

    def iter_samples(self, shard: int) -> Iterator[tuple[Any, Sample]]:
        """Yield the id and the undecoded sample of each row of a shard, in the same order on every call."""
        ...

    def decode_sample(self, sample: Sample) -> Any:
        """Return the item that the stream itself would yield for `sample`, which it may modify."""
        ...
