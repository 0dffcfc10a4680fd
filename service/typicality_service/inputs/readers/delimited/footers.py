"""Detect footers. A trailing line is removed without `footer=` only if it cannot be a data row."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from typicality.errors import InputError
from typicality_service.inputs.cells import Column, count_filled_cells
from typicality_service.inputs.readers.delimited.dialect import Dialect, parse_rows
from typicality_service.inputs.readers.delimited.scratch_file import map_file

MIN_SUMMED_ROWS = 3
MAX_NOTE_ROWS = 10
TAIL_BYTES = 4096  # the part of the file that is searched for a footer
DOS_END_OF_FILE = b"\x1a"  # appended by Windows' `copy` when it concatenates files
TOTALS_LABEL = re.compile(r"(?i)((grand )?totals?|sum|average|mean):?")
NOTE_PREFIX = re.compile(r"(?i)# |\u00a9|((data )?sources?|(foot)?notes?|data from \w+|last updated)(:|$)")
SECTION_BREAK = re.compile(rb"\n([ \t,;|]*\n|(?=# ))")  # a blank line, or the start of a comment
# The border, row count and timing that a database shell prints after a result.
SHELL_FOOTER = re.compile(
    rb"\n(?=[+(\d])(\+(-+\+)+\n?)?"
    rb"(\(?(?P<row_count>\d+) row(s|\(s\))?(\)| affected\)| selected\.| in set \(.*\))"
    rb"(\s+(Completion t|T)ime: .*)?)?\s*\Z"
)


def truncate_footer(path: Path, line_count: int | None) -> int | None:
    """Remove the last `line_count` non-blank lines in place, or a database shell's footer if it is None.

    Returns the row count that the shell's footer reports, if any.
    """
    reported_row_count = None
    with map_file(path) as content:
        end = len(content)
        if content[-1:] == DOS_END_OF_FILE:
            end -= 1
        if line_count is None:
            footer = SHELL_FOOTER.search(content, max(end - TAIL_BYTES, 0), end)
            if footer:
                end = footer.start() + 1
                reported_row_count = int(footer["row_count"]) if footer["row_count"] else None
        while line_count and end:
            line_start = content.rfind(b"\n", 0, end - 1) + 1
            if re.search(rb"[^\s,;|]", content[line_start:end]):
                line_count -= 1
            end = line_start
    os.truncate(path, end)
    return reported_row_count


def truncate_notes(path: Path, data_offset: int, dialect: Dialect, column_count: int) -> None:
    """Remove, in place, the notes after the only section break that follows byte `data_offset`.

    Raises:
        InputError: The lines after the break may be either notes or data.
    """
    with map_file(path) as content:
        section_break = SECTION_BREAK.search(content, max(len(content) - TAIL_BYTES, data_offset + 1))
        if not section_break:
            return
        data_end = section_break.start() + 1
        tail = content[section_break.end() :]
        if not tail.strip() or SECTION_BREAK.search(content, data_offset, data_end):
            return
    tail_text = tail.decode()
    notes = parse_rows(tail_text, dialect, is_truncated=False)
    if not notes or tail_text.count(dialect.quote or '"') % 2:
        return  # the break is inside a quoted cell

    has_note_prefix = NOTE_PREFIX.match(notes[0].cells[0]) or NOTE_PREFIX.match(notes[0].text)
    are_single_cells = column_count > 1 and not any(cell for note in notes for cell in note.cells[1:])
    are_comments = dialect.delimiter == " " and all(note.is_comment for note in notes)
    if has_note_prefix and (are_single_cells or are_comments):
        os.truncate(path, data_end)
    elif are_single_cells or (has_note_prefix and len(notes) <= MAX_NOTE_ROWS):
        raise _make_ambiguous_footer_error(f"{notes[0].text.strip()!r:.60} may be a note", len(notes))


def check_last_row(columns: Mapping[str, Column]) -> None:
    """Raise `InputError` if the last row of the typed `columns` may be totals or a note."""
    row_count = len(next(iter(columns.values())))
    if row_count <= MIN_SUMMED_ROWS:
        return
    last_cells = {name: column[-1].as_py() for name, column in columns.items() if column[-1].is_valid}
    unique_texts = [
        cell
        for name, cell in last_cells.items()
        if isinstance(cell, str) and pc.index(columns[name], cell).as_py() == row_count - 1
    ]
    totals_labels = [text for text in unique_texts if TOTALS_LABEL.fullmatch(text)]
    if totals_labels and len(columns) > 1:
        raise _make_ambiguous_footer_error(f"the last row is labeled {totals_labels[0]!r}", 1)

    numeric_names = [name for name in last_cells if _is_numeric(columns[name])]
    summed_names = [name for name in numeric_names if _ends_with_sum(columns[name])]
    if summed_names and 2 * len(summed_names) >= len(numeric_names):
        raise _make_ambiguous_footer_error(f"the last row contains the sum of column {summed_names[0]!r}", 1)

    if len(last_cells) == len(unique_texts) == 1 and " " in unique_texts[0]:
        note_count = _count_trailing_single_cell_rows(columns, row_count)
        if note_count:
            raise _make_ambiguous_footer_error(f"{unique_texts[0]!r:.60} may be a note", note_count)


def _make_ambiguous_footer_error(cause: str, line_count: int) -> InputError:
    return InputError(
        f"ambiguous footer: {cause}; pass footer={line_count} if it is not data, or footer=0 if it is"
    )


def _count_trailing_single_cell_rows(columns: Mapping[str, Column], row_count: int) -> int:
    """Count the rows with one filled cell out of 3 or more, if they are few and all at the end, else 0."""
    if len(columns) < 3:
        return 0
    row_indices = np.flatnonzero(count_filled_cells(columns.values()) == 1)
    are_trailing = row_indices[0] == row_count - len(row_indices)
    return len(row_indices) if are_trailing and len(row_indices) <= MAX_NOTE_ROWS else 0


def _is_numeric(column: Column) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def _ends_with_sum(column: Column) -> bool:
    """Return whether the last value of the numeric `column` is the sum of the others."""
    last_value = column[-1].as_py()
    other_values = column[:-1].cast("float64", safe=False)
    # The sum must exceed every term in magnitude. Otherwise labels of 1 and -1 would match by chance.
    max_magnitude = pc.max(pc.abs(other_values)).as_py() or np.inf
    if not abs(last_value) > max_magnitude:
        return False
    terms = np.nan_to_num(other_values.to_numpy())
    tolerance = 1e-3 if isinstance(last_value, float) else 0  # the terms may be rounded after summing
    is_sum = np.isclose(terms.sum(), last_value, rtol=tolerance, atol=0)
    return bool(is_sum and np.count_nonzero(terms) >= MIN_SUMMED_ROWS)
