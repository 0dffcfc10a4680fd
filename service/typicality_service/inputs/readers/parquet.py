"""Read Parquet and Arrow files as a memory-mapped Arrow table."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds

from typicality.errors import InputError
from typicality.request.files import FileSelection
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.readers.features import read_features
from typicality_service.inputs.scratch import make_scratch_path
from typicality_service.limits import Limits

VALUES_PER_BATCH = 2**22
BYTES_PER_BATCH = 2**26  # the offsets of an Arrow array address 2 GiB
ARROW_FILE_MAGIC = b"ARROW1"


def read_arrow(paths: Sequence[Path], limits: Limits) -> pa.Table:
    """Concatenate Arrow IPC files or streams, as `Dataset.save_to_disk` writes them."""
    tables = []
    with translate_read_errors("the Arrow data"):
        for path in paths:
            content = pa.memory_map(str(path)).read_buffer()
            is_file = content[: len(ARROW_FILE_MAGIC)].to_pybytes() == ARROW_FILE_MAGIC
            tables.append((pa.ipc.open_file if is_file else pa.ipc.open_stream)(content).read_all())
            limits.check_limit("unpacked_bytes", sum(table.nbytes for table in tables))
            tables[-1].validate(full=True)  # Arrow's kernels do not bounds-check offsets
        _check_same_class_names([table.schema for table in tables])
        return pa.concat_tables(tables, promote_options="permissive")


def read_parquet(files: FileSelection, limits: Limits, scratch_directory: Path) -> pa.Table:
    """Return the rows of `files` in order. Directories named key=value below the root are columns."""
    with translate_read_errors("the Parquet data"):
        dataset = _open_parquet_dataset(files)
        fragments = list(dataset.get_fragments())
        # The dataset's schema is the first file's, which may lack a column or have only nulls in it.
        schemas = [dataset.schema, *(fragment.physical_schema for fragment in fragments)]
        _check_same_class_names(schemas)
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        row_count = sum(fragment.metadata.num_rows for fragment in fragments)
        limits.check_shape((row_count, len(schema)))
        value_count = sum(map(_count_values, fragments))
        limits.check_limit("unpacked_bytes", value_count)
        batch_size = max(1, VALUES_PER_BATCH * row_count // max(value_count, 1))
        # The operating system can evict the pages of a mapped file, so the table may exceed memory.
        stream_path = make_scratch_path(scratch_directory)
        _write_ipc_stream(stream_path, fragments, schema, batch_size, limits)
        return pa.ipc.open_stream(pa.memory_map(str(stream_path))).read_all()


def _open_parquet_dataset(files: FileSelection) -> ds.Dataset:
    paths = [str(files.root / path) for path in files.paths]
    dataset = ds.dataset(paths, format="parquet")
    keys = {name.partition("=")[0] for path in files.paths for name in path.split("/")[:-1] if "=" in name}
    if keys <= set(dataset.schema.names):  # Polars also stores the partition columns in the files
        return dataset
    return ds.dataset(paths, format="parquet", partitioning="hive", partition_base_dir=str(files.root))


def _check_same_class_names(schemas: Sequence[pa.Schema]) -> None:
    first_names: dict[str, list[str]] = {}
    for schema in schemas:
        for name, feature in read_features(schema).items():
            if (
                feature.class_names
                and first_names.setdefault(name, feature.class_names) != feature.class_names
            ):
                raise InputError(f"the files have different class names for the column {name!r}")


def _count_values(fragment: ds.ParquetFileFragment) -> int:
    row_groups = map(fragment.metadata.row_group, range(fragment.metadata.num_row_groups))
    return sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))


def _count_rows_per_batch(fragment: ds.ParquetFileFragment) -> int:
    row_groups = map(fragment.metadata.row_group, range(fragment.metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in row_groups), default=0)
    return max(1, BYTES_PER_BATCH // max(int(row_bytes), 1))


def _write_ipc_stream(
    path: Path,
    fragments: Sequence[ds.ParquetFileFragment],
    schema: pa.Schema,
    batch_size: int,
    limits: Limits,
) -> None:
    scan_options = ds.ParquetFragmentScanOptions(use_buffered_stream=True, pre_buffer=False)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for fragment in fragments:
            for batch in fragment.to_batches(
                schema=schema,
                batch_size=min(batch_size, _count_rows_per_batch(fragment)),
                batch_readahead=1,
                fragment_scan_options=scan_options,
                use_threads=False,
            ):
                writer.write_batch(batch)
                limits.check_limit("unpacked_bytes", file.tell())
