"""Headers of several rows: units below the names, pandas column levels and survey questions."""

import re
from collections.abc import Sequence

import pyarrow as pa

from typicality.errors import InputError
from typicality_service.inputs.cells import (
    DATE_PATTERN,
    Column,
    compute_numeric_fraction,
    is_numeric_column,
    majority_matches,
    nullify_missing,
)
from typicality_service.inputs.readers.delimited.column_evidence import (
    MAX_INSPECTED_COLUMNS,
    MIN_SAMPLE_ROWS,
    is_first_cell_outlier,
    is_first_cell_typical,
)
from typicality_service.inputs.readers.delimited.header_detection import has_strong_header_evidence
from typicality_service.inputs.readers.delimited.rows import Row, get_body_rows, transpose_rows

MAX_HEADER_ROWS = 4
NUMERIC_PREFIX = re.compile(r"\W{0,2}\d")  # also matches `<0.1`
BRACKETED_UNIT = re.compile(r"\(\D.*\)|\[\D.*\]")


def merge_header_rows(rows: list[Row], expected_names: set[str]) -> list[Row]:
    """Merge the leading rows that have only text in the numeric and date columns into one header row.

    The merged row takes the cells of the row with the most case-folded `expected_names`, or else with the
    most distinct names.
    """
    header_rows = rows[: _count_header_rows(rows)]
    if len(header_rows) < 2:
        return rows

    def score_names(row: Row) -> tuple[int, int]:
        names = {cell.casefold() for cell in row.cells if cell}
        return len(names & expected_names), len(names)

    names = max(header_rows, key=score_names).cells
    merged_row = rows[0]._replace(cells=names, stop_line=header_rows[-1].stop_line)
    return [merged_row, *rows[len(header_rows) :]]


def check_no_second_header_row(rows: list[Row]) -> None:
    """Raise `InputError` if `rows[1]` may be a second header above text, such as survey questions."""
    if len(rows) <= MIN_SAMPLE_ROWS or compute_numeric_fraction(rows[1].cells):
        return
    columns = [nullify_missing(column) for column in transpose_rows(rows[1:])[:MAX_INSPECTED_COLUMNS]]
    if any(map(is_first_cell_typical, columns)):
        return
    has_mostly_outliers = sum(map(is_first_cell_outlier, columns)) > max(1, len(columns) / 2)
    if has_mostly_outliers or (len(columns) == 1 and has_strong_header_evidence(columns)):
        raise InputError(
            f"ambiguous second row: {rows[1].text.strip()!r:.60} may be another header; "
            f"pass skip={rows[1].start_line} if it is, or skip=0 if it is not"
        )


def _count_header_rows(rows: list[Row]) -> int:
    """Return the number of rows in a multi-row header, or 0 if there is none."""
    top_rows = rows[:MAX_HEADER_ROWS]
    body_rows = get_body_rows(rows)[-20:]
    width = len(rows[0].cells)
    if len(rows) < 2 * MAX_HEADER_ROWS or any(len(row.cells) != width for row in top_rows + body_rows):
        return 0
    second_cells = rows[1].cells
    if 2 * sum(1 for cell in second_cells if NUMERIC_PREFIX.match(cell)) > width:
        return 0  # the common case, which needs no type inference

    columns = list(zip(*(row.cells for row in body_rows), strict=True))[:MAX_INSPECTED_COLUMNS]
    typed_indices = [
        index for index, cells in enumerate(columns) if _is_numeric_or_date(_drop_missing(cells))
    ]
    body_values = {
        row.cells[index]
        for row in rows[MAX_HEADER_ROWS:]
        for index in typed_indices
        if index < len(row.cells)
    }
    labels_by_row = [
        set(_drop_missing([row.cells[index] for index in typed_indices]).to_pylist()) for row in top_rows
    ]
    header_count = 0
    for labels in labels_by_row:
        if not labels or not labels.isdisjoint(body_values) or not all(map(_is_text, labels)):
            break
        header_count += 1
    if header_count == 1 and set(second_cells) == {"", "-"} and "-" not in body_values:
        header_count = 2  # "-" is the unit of a dimensionless quantity
    if header_count < 2:
        return 0

    # A single word among numbers is as likely to be an invalid cell as a unit.
    if len(labels_by_row[1]) == 1 and not any(map(BRACKETED_UNIT.fullmatch, labels_by_row[1])):
        return 0
    is_second_row_data = any(
        is_first_cell_typical(pa.chunked_array([[second_cells[index], *cells]]))
        for index, cells in enumerate(columns)
        if index not in typed_indices
    )
    return 0 if is_second_row_data else header_count


def _drop_missing(cells: Sequence[str]) -> Column:
    return nullify_missing(pa.chunked_array([[cell for cell in cells if cell]], pa.string())).drop_null()


def _is_numeric_or_date(column: Column) -> bool:
    return is_numeric_column(column) or majority_matches(column, DATE_PATTERN)


def _is_text(cell: str) -> bool:
    return not NUMERIC_PREFIX.match(cell) and not _is_numeric_or_date(_drop_missing([cell]))
