"""Read a WebDataset pipeline by shard."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from typicality.core.versions import check_version
from typicality.errors import InputError
from typicality.torch.streams.source import Sample

check_version("webdataset", minimum="1.0.2", below="2")

from webdataset import PipelineStage, cache, compat, filters, shardlists, tariterators  # noqa: E402

# Stages are identified by their function or class: see `_get_stage_type`.
OPENING_STAGES = (cache.StreamingOpen, cache.FileCache, tariterators.url_opener, tariterators.tarfile_samples)
GROUPING_STAGES = (tariterators.group_by_keys, tariterators.tarfile_samples)
REPLACED_STAGES = (
    filters._shuffle,
    filters.detshuffle,
    compat.check_empty,
    shardlists.split_by_node,
    shardlists.split_by_worker,
)
UNSUPPORTED_STAGES = (filters._batched, filters.Cached, filters.LMDBCached)


class WebDatasetSource:
    """Implements `Source`, by splitting a pipeline after the stage that groups files into samples.

    The sampler replaces the stages that shuffle, resample or split the shards, or shuffle the samples.
    """

    def __init__(self, dataset: Any, id_column: str | None) -> None:
        shard_list, *stages = dataset.pipeline
        types = [_get_stage_type(stage) for stage in stages]
        first = next((i for i, stage_type in enumerate(types) if stage_type in OPENING_STAGES), None)
        last = next((i for i, stage_type in enumerate(types) if stage_type in GROUPING_STAGES), None)
        if not hasattr(shard_list, "urls") or first is None or last is None:
            raise InputError(
                "the pipeline must read a fixed list of tar files, as WebDataset(urls) does, or "
                "DataPipeline(SimpleShardList(urls), tarfile_to_samples())"
            )
        for stage_type in types:
            if stage_type in UNSUPPORTED_STAGES:
                name = stage_type.__name__.lstrip("_")
                raise InputError(f"the sampler selects the batches: remove the pipeline's {name} stage")
        self.shard_names = list(shard_list.urls)
        self._id_column = id_column or "__key__"
        self._open_shards, *self._reading_stages = _select_stages(stages[first : last + 1])
        self._decoding_stages = _select_stages(stages[last + 1 :])

    def iter_samples(self, shard: int) -> Iterator[tuple[Any, Sample]]:
        name = self.shard_names[shard]
        samples = _close_streams(self._open_shards(iter([{"url": name}])))
        with closing(samples):
            for sample in _apply_stages(self._reading_stages, samples):
                if self._id_column not in sample:
                    raise InputError(f"id_column={self._id_column!r} is not in {name}, only {list(sample)}")
                key = sample[self._id_column]
                yield key.decode().strip() if isinstance(key, bytes) else key, sample

    def decode_sample(self, sample: Sample) -> Any:
        items = list(_apply_stages(self._decoding_stages, iter([sample])))
        if len(items) != 1:
            raise InputError(
                f"the pipeline made {len(items)} items of sample {sample['__key__']!r}, not 1. To drop "
                "samples, remove them with index.subset and pass Stream(dataset, skip_unindexed=True)"
            )
        return items[0]


def _get_stage_type(stage: Any) -> Any:
    if isinstance(stage, filters.FilterFunction):
        return stage.f
    if isinstance(stage, partial):
        return stage.func
    return stage if hasattr(stage, "__name__") else type(stage)


def _select_stages(stages: list[Any]) -> list[Any]:
    """Return the stages that the sampler does not replace, as functions of an iterator."""
    return [
        stage.run if isinstance(stage, PipelineStage) else stage
        for stage in stages
        if _get_stage_type(stage) not in REPLACED_STAGES
    ]


def _apply_stages(stages: list[Any], items: Iterator[Any]) -> Iterator[Any]:
    for stage in stages:
        items = stage(items)
    return items


def _close_streams(items: Iterator[Sample]) -> Generator[Sample]:
    """Close each opened shard after use, which WebDataset leaves to the garbage collector."""
    for item in items:
        try:
            yield item
        finally:
            if hasattr(item.get("stream"), "close"):
                item["stream"].close()
