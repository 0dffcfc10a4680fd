"""Encode one column of a table as a block of features."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from typicality.core.types import Array
from typicality.core.validation import format_row_indices
from typicality.errors import InputError
from typicality_service.inputs.cells import Column
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.tables.kinds import MAX_CATEGORY_LEVELS, flatten_image_cells, is_list_type
from typicality_service.inputs.tables.spec import ColumnSpec

VECTOR_SAMPLE_ROWS = 4096
SNIFFED_FILE_COUNT = 64
CHAT_ROLE_KEYS = ("role", "from")


class FeatureBlock(NamedTuple):
    """A column's features, computed on demand so that a wide column is never in memory twice.

    Attributes:
        spec: The fitted spec.
        read: Returns the features of a slice of rows, with shape (rows, width). It has no side effects.
    """

    spec: ColumnSpec
    width: int
    dtype: DTypeLike
    read: Callable[[slice], Array]


def encode_column(column: Column, spec: ColumnSpec, context: EncoderContext) -> FeatureBlock:
    """Fit the fields of `spec` that are unset, and transform `column` by the result."""
    spec = replace(spec, missing=column.null_count)
    if spec.kind == "category":
        column = _normalize_categories(column)
        return _transform_categories(column, _fit_categories(column, spec))
    if spec.kind == "vector":
        if column.null_count == len(column) and not is_list_type(column.type):  # no cell to infer a type from
            column = pa.chunked_array([pa.nulls(len(column), pa.list_(pa.float64()))])
        return _transform_vectors(column, _fit_vectors(column, spec))
    # For texts and images, one cached stage both fits and transforms.
    if spec.kind == "text":
        from typicality_service.inputs.encoders.text import encode_texts

        spec, vectors = encode_texts([*map(flatten_text, column.to_pylist())], spec, context)
        return FeatureBlock(spec, vectors.shape[1], vectors.dtype, vectors.__getitem__)
    if spec.kind == "image":
        spec, vectors = _encode_image_column(column, spec, context)
        return FeatureBlock(spec, vectors.shape[1], vectors.dtype, vectors.__getitem__)
    column = _cast_to_float(column, spec)
    return _transform_numbers(column, _fit_numbers(column, spec))


def _cast_to_float(column: Column, spec: ColumnSpec) -> Column:
    """Dates and timestamps become seconds since the epoch, and times and durations microseconds."""
    is_temporal = pa.types.is_temporal(column.type)
    if is_temporal != (spec.kind == "time") and column.null_count < len(column):
        raise InputError(
            f"the column {spec.name!r} has the type {column.type} in the new rows, "
            f"but the index read it as a {spec.kind}"
        )
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
    if is_temporal:
        microsecond_type = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
        column = column.cast(microsecond_type, safe=False).cast(pa.int64())
    return column.cast(pa.float64(), safe=False)


def _fit_numbers(column: Column, spec: ColumnSpec) -> ColumnSpec:
    values = column.to_numpy()
    infinite_rows = np.flatnonzero(np.isinf(values))
    if len(infinite_rows):
        raise InputError(
            f"the column {spec.name!r} is infinite in {format_row_indices(infinite_rows)} (counting from 0)"
        )
    is_missing = np.isnan(values)
    if spec.fill is None:
        spec = replace(spec, fill=0.0 if is_missing.all() else float(np.median(values[~is_missing])))
    return replace(spec, missing=int(is_missing.sum()))


def _transform_numbers(column: Column, spec: ColumnSpec) -> FeatureBlock:
    fill = spec.fill
    assert isinstance(fill, int | float)
    return FeatureBlock(
        spec, 1, np.float64, lambda rows: np.nan_to_num(column[rows].to_numpy(), nan=fill)[:, None]
    )


def _normalize_categories(column: Column) -> Column:
    """Cast to strings, with "" for a missing cell. Booleans are lowercased, as spreadsheets write TRUE."""
    strings = column.cast(pa.large_string()).fill_null("")
    lowercase = pc.utf8_lower(strings)
    return pc.if_else(pc.is_in(lowercase, pa.array(["true", "false"])), lowercase, strings)


def _fit_categories(column: Column, spec: ColumnSpec) -> ColumnSpec:
    if spec.levels is not None:
        return spec
    levels, counts = pc.value_counts(column).flatten()
    counts = counts.to_numpy()
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_LEVELS]
    if len(levels) > MAX_CATEGORY_LEVELS:
        # In a column of ids, encoding the first few values would make their rows arbitrary outliers.
        most_frequent = most_frequent[counts[most_frequent] > 1]
    return replace(spec, levels=tuple(levels.take(most_frequent).to_pylist()))


def _transform_categories(column: Column, spec: ColumnSpec) -> FeatureBlock:
    """One-hot encode `column`. A value that is not in `spec.levels` gives a row of zeros."""
    assert spec.levels is not None
    width = len(spec.levels)
    codes = pc.index_in(column, pa.array(spec.levels, column.type)).fill_null(-1).to_numpy()
    return FeatureBlock(spec, width, np.uint8, lambda rows: codes[rows, None] == np.arange(width))


def _fit_vectors(column: Column, spec: ColumnSpec) -> ColumnSpec:
    if spec.fill is None:
        sample = _sample_vectors(column)
        values = _flatten_vectors(sample, spec).reshape(len(sample), -1)
        is_finite = np.isfinite(values)
        means = np.where(is_finite, values, 0).sum(axis=0, dtype=float) / np.maximum(is_finite.sum(axis=0), 1)
        spec = replace(spec, fill=tuple(means.tolist()))
    missing_count = column.null_count
    for chunk in column.chunks:
        values = _flatten_vectors(pa.chunked_array([chunk]), spec)
        if values.dtype.kind == "f":
            missing_count += np.count_nonzero(np.isnan(values))
    return replace(spec, missing=int(missing_count))


def _transform_vectors(column: Column, spec: ColumnSpec) -> FeatureBlock:
    fill = np.array(spec.fill)
    width = len(fill)

    def read_rows(rows: slice) -> Array:
        cells = column[rows]
        values = _flatten_vectors(cells, spec)
        is_present = cells.is_valid().to_numpy()
        if len(values) != is_present.sum() * width:
            raise InputError(f"the lists in the column {spec.name!r} do not all have {width} numbers")
        values = values.reshape(-1, width)
        if values.dtype.kind == "f":
            is_nan = np.isnan(values)
            if is_nan.any():
                values = np.where(is_nan, fill, values)
        if is_present.all():
            return values
        filled = np.tile(fill, (len(cells), 1))
        filled[is_present] = values
        return filled

    dtype = np.result_type(_flatten_vectors(_sample_vectors(column), spec).dtype, np.float32)
    return FeatureBlock(spec, width, dtype, read_rows)


def _sample_vectors(column: Column) -> Column:
    """Return at most `VECTOR_SAMPLE_ROWS` cells that are not null."""
    if not column.null_count:
        return column[:VECTOR_SAMPLE_ROWS]
    stride = -(-len(column) // VECTOR_SAMPLE_ROWS)  # rounded up
    sample = column[::stride].drop_null()
    return sample if len(sample) else column.drop_null()[:VECTOR_SAMPLE_ROWS]


def _flatten_vectors(cells: Column, spec: ColumnSpec) -> Array:
    """Concatenate the possibly nested lists in `cells`. Null lists are skipped, and null elements are NaN."""
    while is_list_type(cells.type):
        lengths = pc.min_max(pc.list_value_length(cells))
        if lengths["min"] != lengths["max"]:
            raise InputError(f"the lists in the column {spec.name!r} differ in length; name it in exclude=")
        cells = pc.list_flatten(cells)
    if cells.null_count or pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.float64())
    return np.asarray(cells.to_numpy())


def _encode_image_column(
    column: Column, spec: ColumnSpec, context: EncoderContext
) -> tuple[ColumnSpec, Array]:
    from typicality_service.inputs.encoders.images import ImageSource, encode_images

    files, rows = flatten_image_cells(column)
    # New rows may all be corrupt images, which the encoder reports.
    if not len(files) or (spec.encoder is None and not any(map(_is_image_file, files[:SNIFFED_FILE_COUNT]))):
        raise InputError(
            f"the column {spec.name!r} does not hold the bytes of images, and other files such as audio "
            "cannot be features; name it in exclude="
        )
    base_corrupt_rows = spec.corrupt_rows or ()
    had_preview = "preview" in context.pinned_stage_keys
    spec, vectors = encode_images(
        len(files),
        lambda number: ImageSource(f"in row {rows[number]}", files[number].as_py() or b""),
        spec,
        context,
    )
    if np.array_equal(rows, np.arange(len(column))):
        return spec, vectors
    if spec.corrupt_rows:  # the encoder numbers the images rather than the rows
        offset = context.base_stages.row_count if context.base_stages else 0
        numbers = np.array(spec.corrupt_rows[len(base_corrupt_rows) :], np.int64) - offset
        spec = replace(spec, corrupt_rows=(*base_corrupt_rows, *np.unique(rows[numbers] + offset).tolist()))
    if not had_preview:  # the stage has a thumbnail per image, not per row
        context.pinned_stage_keys.pop("preview", None)
    # A row's features are the mean of its images' vectors, or zeros if it has none.
    image_rows, starts, counts = np.unique(rows, return_index=True, return_counts=True)
    means = np.zeros((len(column), vectors.shape[1]), np.float32)
    means[image_rows] = np.add.reduceat(vectors, starts, dtype=np.float32) / counts[:, None]
    return spec, means


def _is_image_file(cell: pa.Scalar) -> bool:
    from PIL import Image

    from typicality_service.inputs.encoders.decoding import IMAGE_FORMATS

    # Opening reads only the header, and raises several exception types for other files.
    with suppress(Exception), Image.open(io.BytesIO(cell.as_py() or b""), formats=IMAGE_FORMATS):
        return True
    return False


def flatten_text(value: object) -> str:
    """Return a text cell as one string. A cell may also be a list or a record, such as chat messages."""
    return value if isinstance(value, str) else "\n".join(_iter_strings(value))


def _iter_strings(value: object) -> Iterator[str]:
    """Yield the strings in nested lists and records, such as chat messages."""
    if isinstance(value, list):
        # A system prompt is often long and shared between rows, so it goes last, where truncation removes it.
        for item in sorted(value, key=_is_system_message):
            yield from _iter_strings(item)
    elif isinstance(value, dict):
        yield from _iter_strings([value[key] for key in value if key not in (*CHAT_ROLE_KEYS, "type")])
    elif value is not None:
        yield str(value)


def _is_system_message(item: object) -> bool:
    return isinstance(item, dict) and "system" in map(item.get, CHAT_ROLE_KEYS)
