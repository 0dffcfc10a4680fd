"""Read one or several files of a table format as one Arrow table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from typicality.errors import InputError
from typicality.request.files import FileSelection
from typicality.request.formats import HIDDEN_COLUMNS_KEY, detect_format
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.inheritance import get_key_columns
from typicality_service.inputs.readers import webdataset
from typicality_service.inputs.readers.delimited import DelimitedTable, read_delimited
from typicality_service.inputs.readers.json import read_json
from typicality_service.inputs.readers.parquet import read_arrow, read_parquet


class RawTable(NamedTuple):
    """A reader's result.

    Attributes:
        delimited: The result for each file, if they are delimited text.
        hidden_names: The columns and structs that are not features by default, such as a pandas index.
    """

    table: pa.Table
    delimited: Sequence[DelimitedTable] = ()
    hidden_names: Sequence[str] = ()


def read_raw_table(files: FileSelection, options: ReadOptions, context: ConverterContext) -> RawTable:
    paths = [files.root / path for path in files.paths]
    limits, scratch_directory = context.limits, context.scratch_directory
    if files.format in ("parquet", "arrow"):
        table = (
            read_arrow(paths, limits)
            if files.format == "arrow"
            else read_parquet(files, limits, scratch_directory)
        )
        raw = RawTable(table, hidden_names=_get_hidden_names(table.schema))
    elif files.format == "webdataset":
        table = webdataset.read_webdataset(paths, limits, scratch_directory)
        # Beside an image, a text or a vector, the JSON member holds metadata, such as a URL.
        content_names = set(table.column_names) - {webdataset.KEY_COLUMN, "json", *webdataset.LABEL_COLUMNS}
        raw = RawTable(table, hidden_names=[webdataset.KEY_COLUMN, *(["json"] if content_names else [])])
    elif files.format in ("json", "jsonl"):
        raw = RawTable(read_json(paths, options, limits, scratch_directory))
        if len(raw.table) == 1 and not context.base.specs:
            raise InputError(
                "the file has a single JSON record, not one per row; pandas writes those with "
                'orient="records"'
            )
    else:
        raw = _read_delimited_files(paths, options, context)
    limits.check_shape(raw.table.shape)
    if not len(raw.table):
        raise InputError("the table has no rows")
    return raw


def _get_hidden_names(schema: pa.Schema) -> list[str]:
    with translate_read_errors("the table's metadata"):
        index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [*index_columns, *json.loads((schema.metadata or {}).get(HIDDEN_COLUMNS_KEY, "[]"))]
    return [name for name in names if isinstance(name, str)]  # a RangeIndex is a dict


def _read_delimited_files(paths: list[Path], options: ReadOptions, context: ConverterContext) -> RawTable:
    parts: list[DelimitedTable] = []
    for path in paths:
        try:
            part = read_delimited(
                path,
                detect_format(path),
                options,
                context.limits,
                context.scratch_directory,
                key_columns=get_key_columns(context.request),
                base_columns=[spec.name for spec in context.base.specs],
            )
        except InputError as error:
            if len(paths) == 1:
                raise
            raise type(error)(f"in {path.name}: {error}") from error
        if parts and part.table.column_names != parts[0].table.column_names:
            raise InputError(
                f"the files {paths[0].name} and {path.name} have different columns: "
                f"{parts[0].table.column_names!s:.200} and {part.table.column_names!s:.200}"
            )
        parts.append(part)
    return RawTable(pa.concat_tables(part.table for part in parts), parts)
