"""Decide whether the comma in a line such as `19,57` is a decimal mark or a delimiter."""

import re

from typicality.errors import InputError
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.cells import compute_numeric_fraction
from typicality_service.inputs.readers.delimited.rows import (
    LARGE_MAJORITY,
    Row,
    are_consecutive_integers,
    get_body_rows,
)

MAX_HEADER_SEARCH_ROWS = 20
# Among this many multi-digit fractional parts, at least one is expected to start with 0.
LEADING_ZERO_SAMPLE_SIZE = 100


def has_decimal_commas(rows: list[Row], format: str, options: ReadOptions) -> bool:
    """Return whether two-cell `rows` are one column of decimals. Raise `InputError` if that is ambiguous."""
    rows = [row for row in rows if not row.is_comment] or rows
    body_rows = get_body_rows(rows)
    if compute_numeric_fraction([row.text for row in body_rows]) < LARGE_MAJORITY:
        return False
    if are_consecutive_integers([row.cells[0] for row in body_rows]):
        return False
    has_row_without_comma = any(len(row.cells) == 1 for row in rows[1:])
    if options.decimal == "." and not has_row_without_comma:
        return False
    top_rows = rows[: min(len(rows) // 2, MAX_HEADER_SEARCH_ROWS)]
    header_rows = [row for row in top_rows if compute_numeric_fraction(row.cells) < 1]
    if header_rows:
        return len(header_rows[-1].cells) == 1
    if options.decimal == "," or has_row_without_comma or "tsv" in format:
        return True
    if may_be_fractional_parts([row.cells[-1] for row in rows]):
        raise InputError(
            f"ambiguous comma: {rows[0].text.strip()!r:.60} may be one number or two; "
            'pass decimal="," for one, or decimal="." for two'
        )
    return False


def may_be_fractional_parts(cells: list[str]) -> bool:
    """Return whether `cells` may be the digits after a decimal mark.

    Those have equal length or no trailing zeros, often start with 0, and are not a range of class labels.
    """
    if any("." in cell for cell in cells):
        return False
    if any(re.match(r"0\d", cell) for cell in cells):
        return True
    multi_digit_cells = [cell for cell in cells if len(cell) > 1]
    has_trailing_zero = any(cell.endswith("0") for cell in multi_digit_cells)
    have_equal_length = len({len(cell) for cell in cells}) == 1
    values = sorted(set(cells))
    are_class_labels = values[0] in "01" and values[-1] < "9" and are_consecutive_integers(values)
    return (
        (have_equal_length or not has_trailing_zero)
        and len(multi_digit_cells) < LEADING_ZERO_SAMPLE_SIZE
        and not are_class_labels
    )
