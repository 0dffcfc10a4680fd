"""A sharded stream and its options, as `Loader` takes it."""

from collections.abc import Callable
from typing import Any

from typicality.core.validation import check_flag, check_integer
from typicality.errors import InputError
from typicality.samplers import AntitheticSampler, ContrastiveSampler, Sampler, UniformSampler
from typicality.samplers.stream_order import StreamOrder
from typicality.torch.streams.layout import infer_layout, scan_layout
from typicality.torch.streams.reader import StreamReader
from typicality.torch.streams.source import Source


class Stream:
    """A streaming dataset with options. `Loader` applies the defaults to a dataset that it is given directly.

    Shards are read sequentially. Each row is decoded as often as the sampler draws it, which may be never.

    Args:
        dataset: A `datasets.IterableDataset`, or a WebDataset pipeline without batching.
        transform: Applied to each drawn item. A `datasets` `map` also runs on the rows that are dropped.
        id_column: The field that holds the index's ids. By default "__key__", or for `datasets` "id" first.
        buffer_size: The number of rows per reading process within which batches are drawn.
        passes_per_epoch: How many times an epoch reads the stream. An adaptive sampler plans once per pass.
        skip_unindexed: Drop rows whose id is not in the index, as after `index.subset`, instead of raising.
        scan: Read all ids before training, even if each shard starts with consecutive rows of the index.

    Raises:
        InputError: If `dataset` is of another type, or an argument is invalid.

    Example:
        stream = Stream(load_dataset("parquet", data_files=files, split="train", streaming=True), tokenize)
        loader = Loader(stream, AdaptiveSampler(index, batch_size=64, epochs=3), num_workers=4)
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        id_column: str | None = None,
        buffer_size: int = 2000,
        passes_per_epoch: int = 1,
        skip_unindexed: bool = False,
        scan: bool = False,
    ) -> None:
        self._source = _make_source(dataset, id_column)
        self._transform = transform
        self._buffer_size = check_integer("buffer_size", buffer_size, 1)
        self._passes_per_epoch = check_integer("passes_per_epoch", passes_per_epoch, 1)
        self._skip_unindexed = check_flag("skip_unindexed", skip_unindexed)
        self._scan = check_flag("scan", scan)

    def attach_sampler(self, sampler: Sampler, worker_count: int) -> StreamReader:
        """Make `sampler` draw in this stream's order, and return a dataset of its rows. Used by `Loader`."""
        index = sampler.index
        if index.ids is None:
            raise InputError(
                "a stream's rows are matched by id, so it needs an index that was built with ids"
            )
        if isinstance(sampler, AntitheticSampler | ContrastiveSampler) or "lengths" in sampler.get_config():
            raise InputError(
                "a stream regroups the draws into other batches, so it supports neither AntitheticSampler, "
                "ContrastiveSampler nor lengths"
            )
        layout = None if self._scan else infer_layout(self._source, index.ids)
        layout = layout or scan_layout(self._source, index.ids, skip_unindexed=self._skip_unindexed)
        sampler.stream_order = StreamOrder(
            layout,
            None if isinstance(sampler, UniformSampler) else index.order,
            buffer_size=self._buffer_size,
            worker_count=max(worker_count, 1),
            passes_per_epoch=self._passes_per_epoch,
        )
        return StreamReader(
            self._source, layout, index.ids, self._transform, skip_unindexed=self._skip_unindexed
        )


def _make_source(dataset: Any, id_column: str | None) -> Source:
    """Identify the library by name, since neither is a dependency."""
    class_names = {f"{base.__module__.split('.')[0]}.{base.__name__}" for base in type(dataset).__mro__}
    if "datasets.IterableDataset" in class_names:
        from typicality.torch.streams.huggingface import HuggingFaceSource

        return HuggingFaceSource(dataset, id_column)
    if "webdataset.DataPipeline" in class_names:
        from typicality.torch.streams.webdataset import WebDatasetSource

        return WebDatasetSource(dataset, id_column)
    raise InputError(
        "a sampler needs a map-style dataset, a datasets.IterableDataset or a WebDataset pipeline, "
        f"not {type(dataset).__name__}"
    )
