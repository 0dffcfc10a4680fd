"""Write a Hugging Face dataset as Parquet, with its feature types. Imported only if the caller passed one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.table import embed_array_storage

from typicality.core.types import Array
from typicality.request.formats import HIDDEN_COLUMNS_KEY

BATCH_BYTES = 2**26  # far below the 2 GiB that the offsets of an Arrow array can address
FILES_PER_BATCH = 32  # of images that are stored as paths, whose sizes are unknown
STREAMED_BATCH_ROWS = 256
TRANSFORM_WARNING = (
    "the dataset's transform is not applied, and its stored columns are indexed; to index the transformed "
    "rows, apply the function with map"
)


def has_feature_types(data: Any) -> bool:
    return isinstance(data, datasets.Dataset | datasets.IterableDataset) and data.features is not None


def write_dataset(dataset: Any, path: Path) -> list[str]:
    """Write the rows of a `Dataset` or an `IterableDataset` in their order, and return any warnings."""
    features = dataset.features
    schema = features.arrow_schema
    warnings = []
    if isinstance(dataset, datasets.Dataset):
        batches = _iter_batches(dataset)
        dataset_format = dataset.format
        if dataset_format["type"] == "custom":
            warnings.append(TRANSFORM_WARNING)
        if not dataset_format["output_all_columns"]:
            hidden_names = [name for name in features if name not in dataset_format["columns"]]
            schema = schema.with_metadata({**schema.metadata, HIDDEN_COLUMNS_KEY: json.dumps(hidden_names)})
    else:
        batches = dataset.with_format("arrow").iter(STREAMED_BATCH_ROWS)
    image_names = [name for name, feature in features.items() if _has_images(feature)]
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batches:
            for part in _embed_images(batch.select(schema.names), image_names, features):
                writer.write_table(part if part.schema == schema else part.cast(schema))
    return warnings


def read_label_column(column: Any) -> tuple[list[Any], bool]:
    """Return the values of `dataset[name]` with a `ClassLabel`'s -1 as None, and whether they are sets."""
    feature = getattr(column, "features", None)
    if isinstance(feature, datasets.ClassLabel):
        return [None if value == -1 else value for value in column], False
    return list(column), isinstance(getattr(feature, "feature", None), datasets.ClassLabel)


def _iter_batches(dataset: Any) -> Iterator[pa.Table]:
    table = dataset.data.table
    batch_rows = max(1, BATCH_BYTES * len(table) // max(table.nbytes, 1))
    if dataset._indices is None:
        for start in range(0, len(table), batch_rows):
            yield table.slice(start, batch_rows)
        return
    # `datasets` would gather a shuffled or filtered dataset as one Arrow chunk per row.
    rows = dataset._indices.column(0).to_numpy().astype(np.int64)
    chunks = table.to_batches()
    starts = np.cumsum([0, *map(len, chunks)])
    for start in range(0, len(rows), batch_rows):
        yield _gather_rows(chunks, starts, rows[start : start + batch_rows])


def _gather_rows(chunks: list[pa.RecordBatch], starts: Array, rows: Array) -> pa.Table:
    """Take from each chunk separately, because `Table.take` concatenates all the chunks first."""
    order = np.argsort(rows)
    groups = np.split(rows[order], np.searchsorted(rows[order], starts[1:-1]))
    parts = [chunks[number].take(group - starts[number]) for number, group in enumerate(groups) if len(group)]
    return pa.Table.from_batches(parts).take(np.argsort(order))


def _has_images(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_images, feature.values()))
    return isinstance(feature, datasets.Image) or (
        hasattr(feature, "feature") and _has_images(feature.feature)
    )


def _embed_images(batch: pa.Table, image_names: list[str], features: Any) -> Iterator[pa.Table]:
    """Yield the rows of `batch` with each image's bytes, since a cell may hold only the path of a file."""
    names = [name for name in image_names if any(map(_lacks_bytes, batch[name].chunks))]
    if not names:
        yield batch
        return
    for start in range(0, len(batch), FILES_PER_BATCH):
        part = batch.slice(start, FILES_PER_BATCH)
        for name in names:
            column = embed_array_storage(part[name].combine_chunks(), features[name])
            part = part.set_column(part.schema.get_field_index(name), name, column)
        yield part


def _lacks_bytes(array: pa.Array) -> bool:
    if isinstance(array, pa.StructArray):
        if array.type == datasets.Image.pa_type:
            return bool(array.drop_null().field("bytes").null_count)
        return any(map(_lacks_bytes, array.flatten()))
    return hasattr(array, "flatten") and _lacks_bytes(array.flatten())
