"""`ContrastiveSampler` as the `batch_sampler` training argument of sentence-transformers."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from datasets.fingerprint import Hasher
from sentence_transformers.base.sampler import DefaultBatchSampler, NoDuplicatesBatchSampler

from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers import ContrastiveSampler
from typicality.torch.data.validation import check_dataset

NAME_COLUMN = "dataset_name"  # the trainer adds it to each dataset of a DatasetDict
READ_BATCH_ROWS = 1000


class ContrastiveBatches:
    """The value of `batch_sampler` that draws training batches from a `ContrastiveSampler`.

    The trainer supplies the batch size, the seed and `drop_last`. As with `BatchSamplers.NO_DUPLICATES`, no
    two rows of a batch share a value in any column but the labels, even in a column that was not indexed.
    Other datasets, such as those for evaluation, get the batches of `NO_DUPLICATES`.

    Args:
        dataset: The trainer's `train_dataset`: a `Dataset` or a `DatasetDict`.
        index: Its index. For a `DatasetDict`, a mapping from some or all of its names to their indexes.
        check: Compare a sample of each dataset with its index, as `Loader` does.
        **options: Passed to `ContrastiveSampler`, such as `cluster_size`.

    Attributes:
        samplers: The latest `ContrastiveSampler` of each dataset, by name. A single dataset's name is "".

    Raises:
        InputError: If a dataset does not match its index. During training, also for the same reasons as
            `ContrastiveSampler`.

    Example:
        batch_sampler = ContrastiveBatches(dataset, typicality.build(dataset))
        args = SentenceTransformerTrainingArguments("model", batch_sampler=batch_sampler)
    """

    def __init__(
        self, dataset: Any, index: Index | Mapping[str, Index], *, check: bool = True, **options: Any
    ) -> None:
        datasets = dataset if isinstance(dataset, Mapping) else {"": dataset}
        indexes = index if isinstance(index, Mapping) else {"": index}
        if not indexes.keys() <= datasets.keys() or not all(isinstance(i, Index) for i in indexes.values()):
            raise InputError(
                "index must be an Index for a Dataset, or for a DatasetDict a dict from its names to indexes"
            )
        for name, dataset_index in indexes.items():
            check_dataset(datasets[name], dataset_index, check_sample=check)
        self._sources: dict[str, _Source] | None = {
            name: _Source(each, indexes.get(name)) for name, each in datasets.items()
        }
        self._options = options
        self.samplers: dict[str, ContrastiveSampler] = {}

    def __call__(self, dataset: Any, **arguments: Any) -> Any:
        """Return the batch sampler of `dataset`. The trainer calls this for each data loader."""
        if self._sources is None:
            raise InputError("a pickled ContrastiveBatches has no dataset or index: create it again")
        name = next((name for name, source in self._sources.items() if source.dataset is dataset), None)
        if name is None and not self.samplers:
            warnings.warn(
                "this dataset is not the one passed to ContrastiveBatches, so it gets the batches of "
                "NO_DUPLICATES. Unless it is for evaluation, pass the same object as train_dataset",
                stacklevel=2,
            )
        if name is None or (index := self._sources[name].index) is None:
            return NoDuplicatesBatchSampler(dataset, **arguments)
        hashes = _hash_values(dataset, {NAME_COLUMN, *(arguments.get("valid_label_columns") or ())})
        index = Index(index.id, index.arrays | {"text_hashes": hashes}, index.info)
        options: dict[str, Any] = {"seed": arguments.get("seed")} | self._options
        # Accelerate assigns whole batches to the ranks.
        sampler = ContrastiveSampler(index, arguments["batch_size"], **options).shard(0, 1)
        self.samplers[name] = sampler.full_batches() if arguments["drop_last"] else sampler
        return _EpochBatchSampler(sampler, dataset, **arguments)

    def __getstate__(self) -> dict[str, Any]:
        # Every checkpoint pickles the training arguments, and push_to_hub publishes them.
        return {"_sources": None, "_options": self._options, "samplers": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # copied training arguments must still identify the dataset


@dataclass(frozen=True)
class _Source:
    dataset: Any
    index: Index | None


class _EpochBatchSampler(DefaultBatchSampler):  # type: ignore[misc]
    """Yields all of the epoch that was last set on the sampler. On a resume, the trainer skips ahead."""

    def __init__(self, sampler: ContrastiveSampler, dataset: Any, **arguments: Any) -> None:
        super().__init__(dataset, **arguments)
        self._contrastive_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        self._contrastive_sampler.seek(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        sampler = self._contrastive_sampler
        sampler.seek(sampler.cursor.epoch)
        return iter(sampler)


def _hash_values(dataset: Any, ignored_columns: set[str]) -> Array:
    """Return a 64-bit hash of each value, of shape (row_count, column_count)."""
    blocks = [
        np.column_stack([_hash_column(batch[name]) for name in batch if name not in ignored_columns])
        for batch in dataset.iter(READ_BATCH_ROWS)
    ]
    return np.concatenate(blocks)


def _hash_column(values: Any) -> Array:
    texts = (value if isinstance(value, str) else Hasher.hash(value) for value in values)
    return np.frombuffer(b"".join(hashlib.blake2b(t.encode(), digest_size=8).digest() for t in texts), "<i8")
