"""A parsed row of the head, and helpers for lists of rows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from typicality_service.inputs.cells import Column, compute_numeric_fraction, trim_whitespace

LARGE_MAJORITY = 0.8  # the fraction of rows that must satisfy a per-row test


class Row(NamedTuple):
    """A non-blank row, which spans several lines if a cell contains a newline.

    Attributes:
        cells: The unquoted, trimmed cells.
        text: The text of the row's first line.
        start_line: The 0-based index of its first line in the head.
        stop_line: The index after its last line.
    """

    cells: list[str]
    text: str
    start_line: int
    stop_line: int

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")


def get_modal_width(rows: list[Row]) -> int:
    """Return the most common cell count above 1, or 1. Later rows win ties, since titles come first."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def count_ragged_rows(rows: list[Row]) -> int:
    """Count the rows whose cell count differs from the modal width."""
    width = get_modal_width(rows)
    return sum(len(row.cells) != width for row in rows)


def get_body_rows(rows: list[Row]) -> list[Row]:
    """Return the second half of `rows`, which is assumed to contain no title or header."""
    return rows[len(rows) // 2 :]


def estimate_numeric_fraction(rows: list[Row]) -> float:
    """Return the fraction of numeric cells in the last 20 columns of the last 20 body rows."""
    cells = [cell for row in get_body_rows(rows)[-20:] for cell in row.cells[-20:]]
    return compute_numeric_fraction([cell for cell in cells if not cell.endswith(",")])


def find_rows_after_blank_lines(rows: list[Row]) -> list[int]:
    """Return the indices of the rows that a blank line separates from the previous row."""
    return [index for index in range(1, len(rows)) if rows[index].start_line > rows[index - 1].stop_line]


def transpose_rows(rows: list[Row]) -> list[Column]:
    """Convert rows of equal width to columns in which empty cells are null."""
    return [
        trim_whitespace(pa.chunked_array([cells])) for cells in zip(*(row.cells for row in rows), strict=True)
    ]


def are_consecutive_integers(cells: Sequence[str]) -> bool:
    """Return whether `cells` are two or more non-negative integers that increase by 1."""
    if len(cells) < 2 or not cells[0].isdecimal() or len(cells[0]) >= 20:
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))
