"""Reader for JSON and JSON Lines files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from typicality.request.formats import detect_format
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.readers.database import MAX_LINE_BYTES, connect_duckdb
from typicality_service.inputs.readers.decoding import copy_as_utf8

if TYPE_CHECKING:  # importing limits loads SciPy
    from typicality_service.limits import Limits

# By default, DuckDB infers types from a sample, reads objects with many keys as maps, and adds a column for
# each key=value directory in the path of the scratch copy.
READ_JSON_QUERY = (
    "from read_json(?, sample_size=-1, maximum_sample_files=-1, map_inference_threshold=-1, "
    f"field_appearance_threshold=0, hive_partitioning=false, maximum_object_size={2 * MAX_LINE_BYTES})"
)


def read_json(
    paths: Sequence[Path], options: ReadOptions, limits: Limits, scratch_directory: Path
) -> pa.Table:
    """Read `paths` as one table with a row per JSON record."""
    copy_paths = []
    total_bytes = 0
    with translate_read_errors("the JSON file"), connect_duckdb(scratch_directory) as connection:
        for path in paths:
            is_shard = len(paths) > 1
            copy_path = copy_as_utf8(
                path, detect_format(path), options.encoding, limits, scratch_directory, allow_empty=is_shard
            )
            total_bytes += copy_path.stat().st_size
            limits.check_limit("unpacked_bytes", total_bytes)
            if copy_path.stat().st_size:
                copy_paths.append(str(copy_path))
        if not copy_paths:
            return pa.table({})
        relation = connection.sql(READ_JSON_QUERY, params=[copy_paths])
        # A column of mixed types has type JSON, whose strings keep their quotes unless extracted.
        expressions = [
            f"#{position} ->> '$'" if str(column_type) == "JSON" else f"#{position}"
            for position, column_type in enumerate(relation.types, 1)
        ]
        return relation.select(", ".join(expressions)).to_arrow_table().rename_columns(relation.columns)
