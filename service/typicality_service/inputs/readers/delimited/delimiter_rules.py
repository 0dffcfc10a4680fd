"""Decide whether a candidate delimiter separates columns, or only occurs within the cells of one column."""

from typicality.errors import InputError
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.readers.delimited.decimal_commas import has_decimal_commas
from typicality_service.inputs.readers.delimited.dialect import ParsedHead
from typicality_service.inputs.readers.delimited.rows import (
    LARGE_MAJORITY,
    Row,
    count_ragged_rows,
    estimate_numeric_fraction,
    get_body_rows,
    get_modal_width,
)
from typicality_service.inputs.readers.delimited.space_delimiter_rules import is_space_delimited_table


def is_plausible_table(candidate: ParsedHead, format: str, options: ReadOptions) -> bool:
    """Return whether `candidate` is a table of several columns. Raise `InputError` if that is ambiguous."""
    delimiter = candidate.dialect.delimiter
    rows = candidate.rows
    width = get_modal_width(rows)
    if width == 1:
        return False
    if delimiter == "," and width == 2 and has_decimal_commas(rows, format, options):
        return False

    body_rows = get_body_rows(rows)
    regular_fraction = sum(len(row.cells) == width for row in body_rows) / len(body_rows)
    if delimiter == " ":
        follows_other_delimiter = all(row.cells[0].endswith((",", ";")) for row in body_rows)
        if regular_fraction < LARGE_MAJORITY or follows_other_delimiter:
            return False
        return is_space_delimited_table(rows, format)
    if delimiter == "::" and _is_double_colon_literal(rows):
        return False
    if _is_prose(rows, delimiter):
        return False
    # A header above ragged rows is a table too, so that the parse error reports a ragged line.
    has_header = len(rows[0].cells) > 1 and f"{delimiter} " not in rows[0].text
    return regular_fraction > 0.5 or (has_header and any(len(row.cells) > 1 for row in rows[1:]))


def _is_double_colon_literal(rows: list[Row]) -> bool:
    """Return whether `::` is part of the cells, as in `std::map` or an IPv6 address."""
    is_ragged = count_ragged_rows(rows) > 0
    if get_modal_width(rows) > 2:
        return is_ragged and estimate_numeric_fraction(rows) == 0
    has_other_delimiter = any(all(delimiter in row.text for row in rows) for delimiter in "\t;,|")
    if is_ragged or has_other_delimiter:
        return True
    raise InputError(
        'ambiguous delimiter: each line contains one "::"; '
        'pass delimiter="::" for two columns, or "\\t" for one'
    )


def _is_prose(rows: list[Row], delimiter: str) -> bool:
    """Return whether `delimiter` is punctuation: a space follows it, and some interior rows lack it."""
    split_rows = [row for row in rows if len(row.cells) > 1]
    has_unsplit_row = any(
        len(row.cells) == 1 and split_rows[0].start_line < row.start_line < split_rows[-1].start_line
        for row in rows
    )
    punctuated_count = sum(f"{delimiter} " in row.text for row in split_rows)
    return (
        has_unsplit_row
        and punctuated_count >= LARGE_MAJORITY * len(split_rows)
        and estimate_numeric_fraction(rows) < 1 - LARGE_MAJORITY
    )
