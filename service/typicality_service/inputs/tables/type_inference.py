"""Parse string columns as numbers, vectors, durations or timestamps. Ambiguous cells raise `InputError`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from typicality.request.read_options import ReadOptions
from typicality_service.inputs.cells import (
    DATE_PATTERN,
    Column,
    DecimalMark,
    find_decimal_marks,
    majority_matches,
    normalize_numbers,
    nullify_missing,
)
from typicality_service.inputs.tables import numbers, times, vectors

HEAD_ROWS = 100
SAMPLE_CELLS = 1000


@dataclass(frozen=True)
class Notation:
    """How a table writes numbers and dates, where a subset of its rows could be ambiguous.

    Attributes:
        decimal: The decimal mark.
        date_formats: The strptime format of each date column that is not ISO 8601, by column name.
    """

    decimal: DecimalMark | None = None
    date_formats: Mapping[str, str] = field(default_factory=dict)


def infer_column_types(
    columns: Mapping[str, Column],
    options: ReadOptions,
    delimiter: str,
    label_name: str | None,
    inherited: Notation,
) -> tuple[dict[str, Column], Notation]:
    """Parse each string column whose cells all have one type, and leave the others unchanged.

    Args:
        columns: Trimmed string columns by name.
        options: Supplies `decimal` and `date_format`.
        delimiter: The file's delimiter, which is evidence of its locale.
        label_name: The label column. It is parsed as numbers or not at all, and may mix numbers with words.
        inherited: Resolves ambiguous cells, unless `options` or other cells contradict it.

    Returns:
        The columns, and `inherited` updated with the notation that was used.

    Raises:
        InputError: A column has two valid parses, or is mostly but not entirely numbers.
    """
    typed_columns = dict(columns)
    date_formats = dict(inherited.date_formats)
    # These are parsed last, since the decimal mark of one column can resolve that of another.
    numeric_columns: dict[str, numbers.NumericColumn] = {}
    has_decimal_points = False
    for name, column in columns.items():
        cast_column = _try_cast_to_numbers(column, options)
        if cast_column is not None:
            typed_columns[name] = cast_column
            has_decimal_points |= pa.types.is_floating(cast_column.type)
            continue
        cells = nullify_missing(column)
        sample = cells.drop_null()[:SAMPLE_CELLS]
        if not len(sample):
            continue
        is_label = name == label_name
        normalized_sample = normalize_numbers(sample)
        # This test comes first, because 400,410,420 also matches a number with thousands separators.
        if vectors.is_comma_separated(sample):
            parsed_column = None if is_label else vectors.parse_comma_separated(name, cells)
            if parsed_column is not None:
                typed_columns[name] = parsed_column
        elif numbers.is_mostly_numeric(normalized_sample):
            numeric_column = numbers.analyze_column(cells, normalized_sample, options.decimal)
            if numeric_column.decimal_marks:
                numeric_columns[name] = numeric_column
            elif not is_label and not numbers.is_code_column(sample):
                numbers.raise_mixed_column(name, numeric_column, normalized_sample, options.decimal)
        elif is_label:
            continue
        elif vectors.is_vector_column(cells, sample):
            typed_columns[name] = vectors.parse_vectors(name, cells)
        elif times.is_duration_column(cells, sample):
            typed_columns[name] = times.parse_durations(cells)
        else:
            numbers.check_no_units(name, sample)
            if (
                options.date_format
                or name in date_formats
                or majority_matches(normalized_sample, DATE_PATTERN)
            ):
                parsed = times.parse_timestamps(name, cells, options.date_format, date_formats.get(name))
                if parsed is not None:
                    typed_columns[name] = parsed.column
                    if parsed.date_format is not None:
                        date_formats[name] = parsed.date_format
    parsed_columns, decimal = numbers.parse_columns(
        numeric_columns,
        requested_mark=options.decimal,
        inherited_mark=inherited.decimal,
        has_decimal_points=has_decimal_points,
        delimiter=delimiter,
        label_name=label_name,
    )
    return typed_columns | parsed_columns, Notation(decimal, date_formats)


def _try_cast_to_numbers(column: Column, options: ReadOptions) -> Column | None:
    """The fast path for plain integers and decimal points. A failing cast is slow, so the head goes first."""
    head = column[:HEAD_ROWS].drop_null()
    with suppress(pa.ArrowInvalid):
        head.cast(pa.int64())
        return column.cast(pa.int64())
    with suppress(pa.ArrowInvalid):
        if len(head) and options.decimal != "," and find_decimal_marks(head) == ["."]:
            return column.cast(pa.float64())
    return None
