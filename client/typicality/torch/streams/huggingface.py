"""Read a `datasets.IterableDataset` by shard."""

import copy
from collections.abc import Iterator
from typing import Any

from typicality.core.versions import check_version
from typicality.errors import InputError
from typicality.torch.streams.source import Sample

check_version("datasets", minimum="5.3", below="6")

from datasets.features.features import require_decoding  # noqa: E402
from datasets.formatting import TensorFormatter, get_formatter  # noqa: E402
from datasets.iterable_dataset import BufferShuffledExamplesIterable, InterleavedShardsExamplesIterable  # noqa: E402

ID_COLUMNS = ("id", "__key__")  # in order of precedence
READ_BATCH_ROWS = 64


class HuggingFaceSource:
    """Implements `Source`. Media features are decoded, and `with_format` is applied, in `decode_sample`."""

    def __init__(self, dataset: Any, id_column: str | None) -> None:
        if dataset._distributed is not None:
            raise InputError("the sampler splits the stream between the ranks: remove split_dataset_by_node")
        dataset = copy.copy(dataset)
        dataset._ex_iterable = _remove_shuffling(dataset._ex_iterable)
        self._id_columns = ID_COLUMNS if id_column is None else (id_column,)
        self._formatter = None
        if dataset._formatting is not None:
            formatter = get_formatter(dataset._formatting.format_type, features=dataset.features)
            self._formatter = formatter if isinstance(formatter, TensorFormatter) else None
            dataset = dataset.with_format(None)
        self._features = dataset.features if dataset.features and require_decoding(dataset.features) else None
        self._tokens = dataset._token_per_repo_id
        self._dataset = dataset if self._features is None else dataset.decode(False)
        self.shard_names = [f"shard {shard}" for shard in range(self._dataset.num_shards)]

    def iter_samples(self, shard: int) -> Iterator[tuple[Any, Sample]]:
        # Unlike `__iter__`, `iter` does not split the shards between a DataLoader's workers.
        for columns in self._dataset.shard(len(self.shard_names), shard).iter(READ_BATCH_ROWS):
            id_column = next((name for name in self._id_columns if name in columns), None)
            if id_column is None:
                raise InputError(
                    f"the stream has no column {' or '.join(map(repr, self._id_columns))}, only "
                    f"{list(columns)}: pass Stream(dataset, id_column=...)"
                )
            for values in zip(*columns.values(), strict=True):
                sample = dict(zip(columns, values, strict=True))
                yield sample[id_column], sample

    def decode_sample(self, sample: Sample) -> Any:
        if self._features is not None:
            sample = self._features.decode_example(sample, token_per_repo_id=self._tokens)
        return sample if self._formatter is None else self._formatter.recursive_tensorize(sample)


def _remove_shuffling(stage: Any) -> Any:
    """Return a copy of a chain of stages without those that `shuffle` added, which the sampler replaces."""
    if isinstance(stage, BufferShuffledExamplesIterable | InterleavedShardsExamplesIterable):
        return _remove_shuffling(stage.ex_iterable)
    if hasattr(stage, "ex_iterable"):
        stage = copy.copy(stage)
        stage.ex_iterable = _remove_shuffling(stage.ex_iterable)
    return stage
