"""Tables formatted for display: Markdown, database shell output and `DataFrame.to_string`."""

import re

import numpy as np
import pyarrow as pa

from typicality.core.validation import format_row_indices
from typicality.errors import InputError
from typicality_service.inputs.cells import count_filled_cells, majority_matches
from typicality_service.inputs.readers.delimited.dialect import UNIT_SEPARATOR, Dialect
from typicality_service.inputs.readers.delimited.rows import LARGE_MAJORITY, Row

# A header line above a rule (a line of dashes), optionally after a title and a top border.
RULED_HEADER = re.compile(
    r"(?P<title>\n*+(.+\n++){0,3}?)(?P<border>\+[-+]+\n)?(?P<header>(?=.*\w).*+\n)(?P<rule>[-+|:,;\t ]+\n)"
)
BOX_DRAWING_BORDER = re.compile("(.*\n)?[\u250c\u250f\u2554\u256d][\u2500-\u257f]{2}")
MIN_FIXED_WIDTH_LINES = 4
MAX_INSPECTED_LINES = 100
MAX_INSPECTED_LINE_LENGTH = 2000


def blank_header_rules(head: str) -> tuple[str, int]:
    """Return `head` with the rules around its header blanked, and the lower rule's line number or 0."""
    if BOX_DRAWING_BORDER.match(head):  # Polars and DuckDB elide rows and columns in this format
        raise InputError(
            "the table is printed with box-drawing characters, so cells may be elided; save it as CSV"
        )
    match = RULED_HEADER.match(head)
    # Shorter runs of dashes may be missing values, unless each is as long as the name above it.
    if not match or not ("---" in match["rule"] or _is_exact_underline(match["rule"], match["header"])):
        return head, 0
    prefix = match["title"] + "\n" if match["border"] else match["title"]
    return f"{prefix}{match['header']}\n{head[match.end() :]}", prefix.count("\n") + 2


def check_not_fixed_width(rows: list[Row], dialect: Dialect) -> None:
    """Raise `InputError` for fixed-width columns, which would otherwise be read as one text per line."""
    first_row = rows[0]
    header_gap = " " if dialect.delimiter == UNIT_SEPARATOR else "  "
    if len(first_row.cells) > 1 or header_gap not in first_row.cells[0] or first_row.text[0] in '#"':
        return
    sample_rows = rows[len(rows) // 4 :][:MAX_INSPECTED_LINES]
    lines = [row.text[:MAX_INSPECTED_LINE_LENGTH].rstrip() for row in sample_rows]
    if len(lines) < MIN_FIXED_WIDTH_LINES or 2 * sum("  " in line for line in lines) < len(lines):
        return
    line_length = max(map(len, lines))
    is_filled = np.array([[character != " " for character in line.ljust(line_length)] for line in lines])
    has_text_before = np.maximum.accumulate(is_filled, axis=1)
    has_text_after = np.maximum.accumulate(is_filled[:, ::-1], axis=1)[:, ::-1]
    is_interior = (has_text_before & has_text_after).mean(axis=0) >= LARGE_MAJORITY
    is_blank_in_every_line = ~is_filled.any(axis=0)
    if (is_blank_in_every_line & is_interior).any():
        raise InputError(
            "the table has fixed-width columns, and cells that are empty or contain spaces make their "
            'boundaries ambiguous; save it as CSV, or pass delimiter="\\t" for one text per line'
        )


def check_no_wrapped_cells(table: pa.Table, reported_row_count: int | None) -> None:
    """Raise `InputError` if a row of a printed table may be the continuation of a wrapped cell.

    `reported_row_count`, from a database shell's footer, is conclusive. Without it, any row that has only
    text beside empty cells is a suspected continuation.
    """
    advice = "if cells span several lines, save it as CSV"
    if reported_row_count is not None:
        if len(table) > reported_row_count:
            raise InputError(
                f"the table's footer reports {reported_row_count} rows, but {len(table)} were read; {advice}"
            )
        return
    filled_counts = count_filled_cells(table.columns)
    text_counts = count_filled_cells(column for column in table.columns if majority_matches(column, " "))
    is_incomplete = filled_counts < filled_counts.max(initial=0)
    row_indices = np.flatnonzero(is_incomplete & ((filled_counts == 1) | (filled_counts == text_counts)))
    if len(row_indices):
        raise InputError(
            f"the table has text beside empty cells in {format_row_indices(row_indices)} (0-based); "
            f'{advice}, otherwise pass delimiter="|"'
        )


def _is_exact_underline(rule: str, header: str) -> bool:
    """Return whether `rule` equals a multi-column `header` with each non-delimiter replaced by a dash."""
    has_several_names = bool(re.search(r"[A-Za-z].*[,;|\t]", header))
    return has_several_names and "--" in rule and re.sub(r"[^,;|\t\n]", "-", header) == rule
