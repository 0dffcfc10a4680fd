"""Infer the kind of a typed column, which selects its encoding."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from typicality.core.types import Array
from typicality.errors import InputError
from typicality_service.inputs.cells import UNSPACED_SCRIPT_RANGES, Column, majority_matches
from typicality_service.inputs.tables.spec import ColumnKind

MAX_CATEGORY_LEVELS = 64
FEW_TEXTS = 10  # this many distinct strings are too few for a text encoder to relate
MAX_IDENTIFIER_BYTES = 40  # a UUID has 36
WORDS_PATTERN = f" |[{UNSPACED_SCRIPT_RANGES}]{{4}}"


def infer_column_kind(name: str, column: Column, *, is_only_column: bool) -> ColumnKind:
    data_type = column.type
    if is_list_type(data_type):
        while is_list_type(data_type):
            data_type = data_type.value_type
        if is_number_type(data_type) or pa.types.is_boolean(data_type):
            return "vector"
        if not _contains_binary(data_type):
            return "text"
    if is_number_type(data_type):
        return "number"
    if pa.types.is_temporal(data_type):
        return "time"
    if is_image_type(data_type):
        return "image"
    if is_string_type(data_type):
        return "text" if _is_free_text(column, is_only_column=is_only_column) else "category"
    if pa.types.is_boolean(data_type):
        return "category"
    raise create_unusable_column_error(name, column.type)


def create_unusable_column_error(name: str, data_type: object) -> InputError:
    return InputError(
        f"the column {name!r} has the type {data_type!s:.200}, which cannot be a feature; name it in exclude="
    )


def flatten_image_cells(column: Column) -> tuple[Column, Array]:
    """Return the bytes of every image in a column of images or of lists of them, and the row of each.

    The "path" field is ignored: opening it would let a request read the service's files.
    """
    rows = np.arange(len(column))
    while is_list_type(column.type):
        rows = np.repeat(rows, pc.list_value_length(column).fill_null(0).to_numpy())
        column = pc.list_flatten(column)
    if column.null_count:
        rows = rows[column.is_valid().to_numpy()]
        column = pa.chunked_array([chunk.drop_null() for chunk in column.chunks], column.type)
    return pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column, rows


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_number_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    )


def is_list_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
    )


def is_image_type(data_type: pa.DataType) -> bool:
    """Return whether cells are binary, or the {bytes, path} records of a Hugging Face image column."""
    if pa.types.is_struct(data_type):
        return {field.name for field in data_type} == {"bytes", "path"}
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _contains_binary(data_type: pa.DataType) -> bool:
    children = (data_type.field(position).type for position in range(data_type.num_fields))
    return is_image_type(data_type) or any(map(_contains_binary, children))


def _is_free_text(column: Column, *, is_only_column: bool) -> bool:
    """Return whether the strings are mostly distinct, and are long or contain several words."""
    cells = column.drop_null()
    levels, counts = pc.value_counts(cells).flatten()
    has_many_levels = len(levels) > min(MAX_CATEGORY_LEVELS, max(len(cells) / 2, len(column) / 10))
    max_count = pc.max(counts)
    if len(levels) > FEW_TEXTS and 2 * max_count.as_py() > len(cells):
        # A placeholder in most cells, such as "No comment", is treated as missing.
        placeholder = levels[pc.index(counts, max_count).as_py()]
        cells = cells.filter(pc.not_equal(cells, placeholder))
    # A mostly missing text column has few levels, but they rarely repeat.
    is_mostly_distinct = len(levels) > max(FEW_TEXTS, 0.8 * len(cells))
    if not (has_many_levels or is_mostly_distinct):
        return False
    is_long = pc.mean(pc.binary_length(cells)).as_py() > MAX_IDENTIFIER_BYTES
    return is_only_column or is_long or majority_matches(cells, WORDS_PATTERN)
