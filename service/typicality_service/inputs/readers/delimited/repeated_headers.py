"""Remove the headers that recur in concatenated files.

Each function serves one step: before the header is detected, before DuckDB parses the file, and after.
"""

import re
from functools import reduce
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from typicality_service.inputs.cells import compute_numeric_fraction, majority_matches
from typicality_service.inputs.readers.delimited.column_evidence import MIN_SAMPLE_ROWS, is_first_cell_typical
from typicality_service.inputs.readers.delimited.header_detection import (
    has_strong_header_evidence,
    may_have_header,
)
from typicality_service.inputs.readers.delimited.rows import Row, transpose_rows
from typicality_service.inputs.readers.delimited.scratch_file import map_file, rewrite_lines

PLAIN_NUMBER = r"^-?[\d.,]+$"


def drop_repeated_headers_from_head(rows: list[Row]) -> list[Row]:
    """Drop the repeats of `rows[0]` if it is likely a header, since they would make it resemble data."""
    first_cells = rows[0].cells
    repeat_indices = [index for index, row in enumerate(rows) if row.cells == first_cells]
    if len(repeat_indices) == 1 or (len(first_cells) == 1 and not compute_numeric_fraction(rows[1].cells)):
        return rows
    min_rows_between = min(after - before - 1 for before, after in pairwise(repeat_indices))
    if min_rows_between == 0:
        return rows
    remaining_rows = [rows[0], *(row for row in rows if row.cells != first_cells)]
    columns = transpose_rows(remaining_rows)
    if any(map(is_first_cell_typical, columns)):
        return rows
    is_header = (
        min_rows_between >= MIN_SAMPLE_ROWS
        or has_strong_header_evidence(columns)
        or may_have_header(columns, default=False)
    )
    return remaining_rows if is_header else rows


def blank_repeated_header_lines(path: Path, header_line: str) -> Path:
    """Return `path`, or a copy in which each line equal to `header_line` is blank.

    DuckDB cannot parse a repeated header whose width differs from the rows', as R and NumPy write.
    """
    with map_file(path) as content:
        if content.find(header_line.encode()) < 0:
            return path
    return rewrite_lines(path, ".deduplicated", lambda line: "\n" if line == header_line else line)


def drop_repeated_headers_from_table(table: pa.Table) -> pa.Table:
    """Drop the rows that equal the column names, unless those names are also plausible values."""
    named_columns = [
        (name, column) for name, column in zip(table.column_names, table.columns, strict=True) if name
    ]
    if not named_columns:
        return table
    last_name, last_column = named_columns[-1]
    if pc.index(last_column, last_name).as_py() < 0:
        return table
    # In a single column, only a word among numbers is certainly not a value.
    if len(named_columns) == 1 and (
        re.match(PLAIN_NUMBER, last_name) or not majority_matches(last_column, PLAIN_NUMBER)
    ):
        return table
    # A row of integers may equal pandas' default names by chance.
    if all(name.isdecimal() and majority_matches(column, r"^-?\d+$") for name, column in named_columns):
        return table
    name_masks = [pc.is_in(column, pa.array([name])) for name, column in named_columns]
    header_mask = reduce(pc.and_, name_masks)
    are_names_also_values = all(pc.any(pc.and_not(mask, header_mask)).as_py() for mask in name_masks)
    return table if are_names_also_values else table.filter(pc.invert(header_mask))
