"""Read a delimited text file as an Arrow table of strings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from typicality.errors import InputError
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.cells import Column, majority_matches
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.readers.database import connect_duckdb
from typicality_service.inputs.readers.decoding import copy_as_utf8
from typicality_service.inputs.readers.delimited.dialect import UNIT_SEPARATOR
from typicality_service.inputs.readers.delimited.dialect_detection import detect_dialect
from typicality_service.inputs.readers.delimited.footers import (
    check_last_row,
    truncate_footer,
    truncate_notes,
)
from typicality_service.inputs.readers.delimited.layout import LAYOUT_ADVICE, HeaderHints, detect_layout
from typicality_service.inputs.readers.delimited.printed_tables import (
    blank_header_rules,
    check_no_wrapped_cells,
    check_not_fixed_width,
)
from typicality_service.inputs.readers.delimited.repeated_headers import (
    blank_repeated_header_lines,
    drop_repeated_headers_from_table,
)
from typicality_service.inputs.readers.delimited.scratch_file import (
    mask_leading_lines,
    read_head,
    strip_trailing_padding,
)
from typicality_service.inputs.readers.delimited.table_parsing import TableParser

if TYPE_CHECKING:  # importing limits loads SciPy
    from typicality_service.limits import Limits

MAX_INDEX_LEVELS = 4  # of a pandas MultiIndex
LIBSVM_LINES = re.compile(r"([-+\d.,]+( qid:\d+)?(?!( \d\d?:\d\d)+\n)( +\d+:[-+\d.e]+){2,} *(#.*)?\n){2}")


@dataclass(frozen=True)
class DelimitedTable:
    """The result of `read_delimited`.

    Attributes:
        table: Every cell as a trimmed string, or null if it is empty.
        delimiter: The delimiter that was passed or detected.
        is_footer_explicit: Whether `ReadOptions.footer` was passed.
        head: The text at the start of the file.
    """

    table: pa.Table
    delimiter: str
    is_footer_explicit: bool
    head: str

    def are_quoted(self, cells: Column) -> bool:
        """Return whether the file quotes the first of `cells`, although it leaves other numbers unquoted."""
        has_bare_number = re.search(rf"(?m)(^|{re.escape(self.delimiter)})-?\d", self.head) is not None
        has_quoted_cells = all(f'"{cell}"' in self.head for cell in cells.drop_null()[:3].to_pylist())
        return has_quoted_cells and has_bare_number

    def check_last_row(self, typed_columns: Mapping[str, Column]) -> None:
        """Raise `InputError` if the last row may be totals or a note. Call this after type inference."""
        if not self.is_footer_explicit:
            check_last_row(typed_columns)


def read_delimited(
    path: Path,
    format: str,
    options: ReadOptions,
    limits: Limits,
    scratch_directory: Path,
    *,
    key_columns: Sequence[str] = (),
    base_columns: Sequence[str] = (),
) -> DelimitedTable:
    """Detect the layout of a delimited text file and read its data rows.

    Args:
        path: The input file, which is not modified.
        format: "csv", "tsv" or "txt", optionally followed by ".gz" or ".zst".
        options: Each field that is set replaces the corresponding detection.
        limits: Bounds the decompressed size.
        scratch_directory: Receives temporary copies of the file. The caller deletes it.
        key_columns: The label and id columns that the request names.
        base_columns: The feature columns of the base index, if the file holds new rows for one.

    Raises:
        InputError: The file is empty, malformed or ambiguous.
        TooLargeError: The file, a line or the column count exceeds its limit.
    """
    scratch_path = copy_as_utf8(path, format, options.encoding, limits, scratch_directory)
    skip = options.skip or 0
    reported_row_count = truncate_footer(scratch_path, options.footer)
    if key_columns or len(base_columns) > 1:  # several columns are expected, so `19,5` is two cells
        options = replace(options, decimal=options.decimal or ".")
    if options.delimiter in (None, ","):
        scratch_path = strip_trailing_padding(scratch_path, skip)

    head, is_truncated = read_head(scratch_path, skip)
    rule_line_number = 0
    if options.header is not False:
        head, rule_line_number = blank_header_rules(head)
    if not options.delimiter and LIBSVM_LINES.match(head):
        raise InputError(
            "the file is in LIBSVM format; load it with sklearn's load_svmlight_file and pass the matrix"
        )
    parsed_head = detect_dialect(head, is_truncated, format, options)
    if parsed_head is None:
        raise InputError("the table is empty")
    dialect = parsed_head.dialect
    if not options.delimiter:
        check_not_fixed_width(parsed_head.rows, dialect)

    hints = HeaderHints(
        rule_line_number=rule_line_number,
        base_names=set(base_columns),
        requested_names=_get_requested_names(key_columns, options),
        is_text_list=dialect.delimiter == UNIT_SEPARATOR and "txt" in format,
    )
    names, data_start_line = detect_layout(parsed_head.rows, dialect, options, hints)
    data_offset = mask_leading_lines(scratch_path, skip + data_start_line)
    header_row = next((row for row in parsed_head.rows if row.stop_line == data_start_line), None)
    if header_row and len(header_row.cells) != len(names):
        scratch_path = blank_repeated_header_lines(scratch_path, header_row.text)
    if options.footer is None:
        truncate_notes(scratch_path, data_offset, dialect, len(names))

    with translate_read_errors("the table", LAYOUT_ADVICE), connect_duckdb(scratch_directory) as connection:
        parser = TableParser(connection, scratch_path, len(names), skip + data_start_line)
        table = parser.parse_table(parsed_head, head, format)
    is_markdown = rule_line_number > 0 and dialect.delimiter == "|" and not options.delimiter
    if reported_row_count is not None or is_markdown:
        check_no_wrapped_cells(table, reported_row_count)
    table = drop_repeated_headers_from_table(table.rename_columns(names))
    return DelimitedTable(_name_unnamed_columns(table), dialect.delimiter, options.footer is not None, head)


def _get_requested_names(key_columns: Sequence[str], options: ReadOptions) -> set[str]:
    """Return the case-folded column names in the request, excluding columns given by position."""
    names = list(key_columns)
    for selection in (options.columns, options.exclude, options.categories, options.text):
        names.extend(selection or ())
    return {name.strip().casefold() for name in names if not re.fullmatch(r"-?\d*", name.strip())}


def _name_unnamed_columns(table: pa.Table) -> pa.Table:
    """Name each unnamed column `column<index>`, unless it is mostly null or may be a pandas index level."""
    names = table.column_names
    named_indices = [index for index, name in enumerate(names) if name] or [0]
    for index in range(named_indices[0] + 1, len(names)):
        if names[index]:
            continue
        column = table.column(index)
        is_index_level = index < min(MAX_INDEX_LEVELS, named_indices[-1]) and majority_matches(
            column, r"^\d+$"
        )
        if not is_index_level and 2 * column.null_count < len(table):
            names[index] = f"column{index}"
    return table.rename_columns(names)
