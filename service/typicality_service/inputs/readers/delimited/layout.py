"""Detect the column names and the first data line of a table."""

import re
from typing import NamedTuple

from typicality.errors import InputError, TooLargeError
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.cells import Column, compute_numeric_fraction, is_numeric_column
from typicality_service.inputs.readers.delimited.column_evidence import MIN_SAMPLE_ROWS
from typicality_service.inputs.readers.delimited.dialect import Dialect
from typicality_service.inputs.readers.delimited.header_detection import (
    detect_header,
    has_strong_header_evidence,
    may_have_header,
)
from typicality_service.inputs.readers.delimited.header_vocabulary import COMMON_COLUMN_NAME
from typicality_service.inputs.readers.delimited.multirow_headers import (
    check_no_second_header_row,
    merge_header_rows,
)
from typicality_service.inputs.readers.delimited.repeated_headers import drop_repeated_headers_from_head
from typicality_service.inputs.readers.delimited.rows import (
    Row,
    are_consecutive_integers,
    get_modal_width,
    transpose_rows,
)
from typicality_service.inputs.readers.delimited.titles import (
    count_full_width_titles,
    count_short_titles,
    find_title_markers,
)

MAX_TITLE_ROWS = 20
MAX_COLUMNS = 100_000
LAYOUT_ADVICE = (
    "check that every row has as many cells as the header, or pass skip=, footer= or delimiter= "
    '("\\t" for one text per line)'
)


class Layout(NamedTuple):
    """The column names, and the number of lines in the head that precede the first data row."""

    names: list[str]
    data_start_line: int


class HeaderHints(NamedTuple):
    """Evidence about the header from sources other than the cells.

    Attributes:
        rule_line_number: The 1-based number of the line of dashes below the header, or 0.
        base_names: The base index's column names, which the header must contain. Empty without one.
        requested_names: The case-folded column names in the request.
        is_text_list: Whether the file is plain text with one text per line.
    """

    rule_line_number: int
    base_names: set[str]
    requested_names: set[str]
    is_text_list: bool

    @property
    def is_base_headerless(self) -> bool:
        """Whether the base index was built from a file with no header, so that none is expected here."""
        return bool(self.base_names) and all(re.fullmatch(r"column\d+", name) for name in self.base_names)


def detect_layout(rows: list[Row], dialect: Dialect, options: ReadOptions, hints: HeaderHints) -> Layout:
    """Return the layout of the head's `rows`. Columns with no header are named `column<index>`.

    Raises:
        InputError: The leading rows are ambiguous, or have a different width from the rest.
        TooLargeError: The table has more than `MAX_COLUMNS` columns.
    """
    rows, width = _drop_optional_trailing_delimiter(rows)
    if width > MAX_COLUMNS:
        raise TooLargeError(
            f"the text table has {width:,} columns, which exceeds the limit of {MAX_COLUMNS:,}; "
            "save it as .npy"
        )
    first_full_row = _select_rows_of_width(rows, width)[0]
    if first_full_row.stop_line == hints.rule_line_number - 1:
        return Layout(first_full_row.cells, hints.rule_line_number)

    title_count = count_short_titles(rows, width, allow_padded=options.skip is None)
    if options.header is not False:
        has_title_marker = any(find_title_markers(rows[title_count : title_count + 2]))
        if options.skip != 0 and width > 1 and not has_title_marker:
            expected_names = hints.requested_names | {name.casefold() for name in hints.base_names}
            rows = rows[:title_count] + merge_header_rows(rows[title_count:], expected_names)
        if not all(name.isdecimal() for name in hints.base_names):
            for row in _select_rows_of_width(rows[:MAX_TITLE_ROWS], width):
                if hints.base_names <= set(row.cells):
                    return Layout(row.cells, row.stop_line)
        table_rows = _select_rows_of_width(rows[title_count:], width)
        has_requested_name = any(cell.casefold() in hints.requested_names for cell in table_rows[0].cells)
        if options.skip is None and not has_requested_name and not hints.is_base_headerless:
            title_count += count_full_width_titles(table_rows, is_header_required=bool(options.header))

    title_rows = rows[:title_count]
    table_rows = _select_rows_of_width(rows[title_count:], width)
    first_row = table_rows[0]
    columns = transpose_rows(
        drop_repeated_headers_from_head(table_rows) if options.header is None else table_rows
    )
    names: list[str] = []
    data_start_line = first_row.start_line
    if title_rows and options.header is not False:
        names = _parse_ragged_header(title_rows[-1], columns, dialect)
    if names:
        title_rows.pop()
    elif _is_first_row_header(columns, options, hints, has_title=bool(title_rows)):
        names = first_row.cells
        data_start_line = first_row.stop_line
        is_detected = options.header is None and options.skip is None
        if is_detected and not any(map(COMMON_COLUMN_NAME.fullmatch, names)):
            check_no_second_header_row(table_rows)

    # Without a header, a row of a different width is as likely to be malformed data as a title.
    _check_title_rows(title_rows, width, max_count=MAX_TITLE_ROWS if names and options.skip is None else 0)
    return Layout(names or [f"column{index}" for index in range(width)], data_start_line)


def _select_rows_of_width(rows: list[Row], width: int) -> list[Row]:
    return [row for row in rows if len(row.cells) == width]


def _drop_optional_trailing_delimiter(rows: list[Row]) -> tuple[list[Row], int]:
    """Return `rows` and their modal width, without a trailing delimiter that only some rows have.

    DuckDB accepts such a delimiter.
    """
    width = get_modal_width(rows[1:] or rows)
    has_last_column = any(
        row.cells[-1] or row.text.rstrip().endswith('""') for row in _select_rows_of_width(rows, width)
    )
    if has_last_column or not _select_rows_of_width(rows, width - 1):
        return rows, width
    return [row._replace(cells=row.cells[:-1]) if len(row.cells) == width else row for row in rows], width - 1


def _is_first_row_header(
    columns: list[Column], options: ReadOptions, hints: HeaderHints, *, has_title: bool
) -> bool:
    if options.header is not None:
        return options.header
    if hints.is_base_headerless:
        return has_strong_header_evidence(columns)
    return detect_header(columns, hints.requested_names, has_title=has_title, is_text_list=hints.is_text_list)


def _check_title_rows(title_rows: list[Row], width: int, *, max_count: int) -> None:
    """Raise `InputError` if more than `max_count` rows are neither comments nor word2vec's shape line."""
    unexplained_rows = [row for row in title_rows if not re.match(rf"#|\d+ {width - 1}$", row.text)]
    if len(unexplained_rows) > max_count:
        raise InputError(
            f"the table's first {len(title_rows)} line(s) do not match its {width} column(s); {LAYOUT_ADVICE}"
        )


def _parse_ragged_header(row: Row, columns: list[Column], dialect: Dialect) -> list[str]:
    """Return the names in a header with one cell more or fewer than `columns`, or [] if `row` is a title."""
    extra_cell_count = len(row.cells) - len(columns)
    if extra_cell_count == 1 and row.cells[0] == "#":  # numpy.savetxt
        names = row.cells[1:]
    elif extra_cell_count == 1 and not row.cells[-1]:  # a trailing delimiter
        names = row.cells[:-1]
    elif extra_cell_count == -1 and not row.is_comment and _omits_index_name(row, columns[0]):
        names = ["", *row.cells]
    else:
        return []
    may_be_prose = dialect.delimiter in ", " and not row.text.startswith('"')
    return [] if may_have_header(columns, default=may_be_prose) else names


def _omits_index_name(header_row: Row, first_column: Column) -> bool:
    """Return whether `first_column` holds row names that `header_row` omits, as R's `write.table` does."""
    cells = first_column.fill_null("").to_pylist()
    # Row numbers restart in concatenated files, so they are not unique there.
    starts_with_row_numbers = cells[0] == "1" and are_consecutive_integers(cells[:MIN_SAMPLE_ROWS])
    are_row_keys = len(set(cells)) == len(cells) or starts_with_row_numbers
    if header_row.text.startswith('"'):
        return are_row_keys and (not is_numeric_column(first_column) or all(map(str.isdecimal, cells)))
    if compute_numeric_fraction(header_row.cells) or ", " in header_row.text:
        return False
    are_text_keys = are_row_keys and len(header_row.cells) > 1 and not is_numeric_column(first_column)
    return are_text_keys or (cells[0] in ("0", "1") and are_consecutive_integers(cells))
