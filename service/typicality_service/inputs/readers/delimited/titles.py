"""Count the title and comment rows above a table."""

from statistics import median_high
from typing import NamedTuple

from typicality.errors import InputError
from typicality_service.inputs.cells import Column, compute_numeric_fraction, majority_matches
from typicality_service.inputs.readers.delimited.column_evidence import ends_with_singular_noun
from typicality_service.inputs.readers.delimited.header_detection import (
    MAX_NAME_LENGTH,
    has_header_evidence,
    has_strong_header_evidence,
    has_unnamed_index_cells,
    may_have_header,
)
from typicality_service.inputs.readers.delimited.header_vocabulary import COLUMN_NOUN
from typicality_service.inputs.readers.delimited.rows import (
    Row,
    find_rows_after_blank_lines,
    get_body_rows,
    transpose_rows,
)

MIN_ROWS_BELOW_PHRASE = 4
MAX_SEPARATED_TITLE_ROWS = 3


class TitleMarkers(NamedTuple):
    """Signs that the first rows are a title although they have the table's width. Each is falsy if absent.

    Attributes:
        comment_count: The number of leading `#` rows.
        gap_indices: The indices of the rows that follow a blank line.
        starts_with_phrase: Whether the first row reads as a phrase.
    """

    comment_count: int
    gap_indices: list[int]
    starts_with_phrase: bool


def find_title_markers(rows: list[Row]) -> TitleMarkers:
    """Return the signs of a title at the start of `rows`."""
    return TitleMarkers(
        comment_count=next((index for index, row in enumerate(rows) if not row.is_comment), len(rows)),
        gap_indices=find_rows_after_blank_lines(rows),
        starts_with_phrase=len(rows) > 1 and _is_phrase(rows[0], next_row=rows[1]),
    )


def count_short_titles(rows: list[Row], width: int, *, allow_padded: bool) -> int:
    """Count the leading rows that do not have `width` cells.

    If `allow_padded`, also count mostly empty rows, since a spreadsheet pads a title with delimiters.
    """
    median_filled_count = median_high(_count_filled_cells(row) for row in get_body_rows(rows))

    def is_padded_title(row: Row) -> bool:
        is_mostly_empty = 2 * _count_filled_cells(row) <= min(median_filled_count, width)
        return (
            is_mostly_empty
            and not has_unnamed_index_cells(row.cells)
            and compute_numeric_fraction(row.cells) < 1
        )

    full_width_indices = [index for index, row in enumerate(rows) if len(row.cells) == width]
    first_index = full_width_indices[0]
    if not allow_padded:
        return first_index
    table_start = next(
        (index for index in full_width_indices if not is_padded_title(rows[index])), first_index
    )
    table_rows = [rows[index] for index in full_width_indices if index >= table_start]
    if table_start > first_index and _is_sparse_data_row(rows[first_index], table_rows):
        return first_index
    return table_start


def count_full_width_titles(rows: list[Row], *, is_header_required: bool) -> int:
    """Count the leading title rows among `rows` of equal width. Raise `InputError` if that is ambiguous.

    Above a single column, every title has the table's width.
    """
    markers = find_title_markers(rows)
    separated_count = _count_separated_rows(rows, markers)
    if separated_count and len(rows) > separated_count + 1:
        if any(
            compute_numeric_fraction(row.cells) for row in rows[1 : separated_count + 1] if not row.is_comment
        ):
            return 0  # data rows, even if one has an invalid cell
        columns = transpose_rows(rows[separated_count:])
        if may_have_header(columns, default=False) or has_header_evidence(columns):
            return separated_count
        # The remaining evidence is weak, because the table has no numeric column.
        is_isolated_cell = len(columns) > 1 and bool(markers.gap_indices) and not any(rows[0].cells[1:])
        is_header_plausible = is_isolated_cell or may_have_header(columns) or _is_named_word_list(columns)
        may_be_title = (
            (separated_count == 1 or len(columns) == 1)
            and _has_name_length_cells(rows[separated_count])
            and is_header_plausible
        )
    elif len(rows) > MIN_ROWS_BELOW_PHRASE and markers.starts_with_phrase:
        columns = transpose_rows(rows[1:])
        may_be_header = is_header_required or ends_with_singular_noun(rows[0].cells[-1])
        if has_strong_header_evidence(columns):
            if not may_be_header:
                return 1
            may_be_title = True
        else:
            has_noun = any(map(COLUMN_NOUN.fullmatch, rows[0].cells[0].split()))  # as in `Gene symbols`
            may_be_title = (
                not may_be_header
                and _has_name_length_cells(rows[1])
                and (has_header_evidence(columns) or (_is_named_word_list(columns) and not has_noun))
            )
    else:
        return 0
    if may_be_title:
        raise InputError(
            f"ambiguous first row: {rows[0].cells[0]!r:.60} may be a title above the header; "
            f"pass skip={rows[separated_count or 1].start_line} if it is, or skip=0 if it is not"
        )
    return 0


def _count_separated_rows(rows: list[Row], markers: TitleMarkers) -> int:
    """Count the leading rows that are comments, precede the only blank line, or are one padded cell."""
    if 0 < markers.comment_count < len(rows):
        return markers.comment_count
    if len(markers.gap_indices) == 1 and markers.gap_indices[0] <= MAX_SEPARATED_TITLE_ROWS:
        return markers.gap_indices[0]
    is_padded = len(rows[0].cells) > 2 and not any(rows[0].cells[1:])
    return 1 if is_padded else 0


def _count_filled_cells(row: Row) -> int:
    return sum(1 for cell in row.cells if cell)


def _has_name_length_cells(row: Row) -> bool:
    return all(len(cell) <= MAX_NAME_LENGTH for cell in row.cells)


def _is_sparse_data_row(row: Row, table_rows: list[Row]) -> bool:
    """Return whether the mostly empty `row` resembles data, and `table_rows` below it have no header."""
    filled_count = _count_filled_cells(row)
    filled_mask = [bool(cell) for cell in row.cells]
    has_recurring_mask = any(filled_mask == [bool(cell) for cell in other.cells] for other in table_rows)
    resembles_data = filled_count > 2 or has_recurring_mask or compute_numeric_fraction(row.cells) > 0.5
    return resembles_data and not may_have_header(transpose_rows(table_rows), default=filled_count == 1)


def _is_phrase(row: Row, next_row: Row) -> bool:
    """Return whether `row` is several words but not a sentence. Any comma must be followed by a space."""
    if row.cells[-1].endswith((".", "!", "?")):
        return False
    if len(row.cells) == 1:
        return " " in row.cells[0]
    return ", " in row.text and ", " not in next_row.text


def _is_named_word_list(columns: list[Column]) -> bool:
    """Return whether `columns` is one column of single words, the first of which may be its name."""
    if len(columns) > 1 or majority_matches(columns[0], " "):
        return False
    return may_have_header(columns) or bool(COLUMN_NOUN.fullmatch(columns[0][0].as_py()))
