"""Decide whether the first row of a table is a header. Every `columns` argument includes that row."""

import re
from collections.abc import Sequence

from typicality_service.inputs.cells import Column, is_numeric_column, majority_matches
from typicality_service.inputs.readers.delimited.column_evidence import (
    MAX_INSPECTED_COLUMNS,
    MAX_QUESTION_LENGTH,
    are_first_cells_isolated_nouns,
    ends_with_singular_noun,
    has_distinct_first_cell_shape,
    is_first_cell_above_dates,
    is_first_cell_above_numbers,
    is_first_cell_common_name,
    is_first_cell_outlier,
    is_first_cell_short_code,
    is_first_cell_typical,
    lists_column_names,
)
from typicality_service.inputs.readers.delimited.header_vocabulary import COLUMN_NOUN
from typicality_service.inputs.readers.delimited.numeric_headers import (
    is_numeric_header,
    make_ambiguous_header_error,
)
from typicality_service.inputs.readers.delimited.rows import are_consecutive_integers

MAX_NAME_LENGTH = 24  # a longer cell is treated as free text
SURVEY_PROMPT = re.compile(r"(?i)\b(your?|please)\b|\?|:$")
STATEMENT_TERMINATORS = ".!\u3002"


def detect_header(
    columns: list[Column], requested_names: set[str], *, has_title: bool, is_text_list: bool
) -> bool:
    """Return whether the first row is a header.

    Args:
        columns: The columns of the head, without titles.
        requested_names: The case-folded column names in the request.
        has_title: Whether a title precedes the first row.
        is_text_list: Whether the file is plain text with one text per line.

    Raises:
        InputError: The evidence is absent or contradictory.
    """
    requested_columns = [
        column for column in columns if (column[0].as_py() or "").casefold() in requested_names
    ]
    if not all(map(is_first_cell_typical, requested_columns)):
        return True
    if not requested_columns and _may_be_data_dictionary_entry(columns):
        raise make_ambiguous_header_error(columns[0][0].as_py())
    if len(columns) > 2 and _has_strong_name_evidence(columns[0]):  # even if the other names are numeric
        return True
    has_header = _detect_header_from_numbers(columns, has_title=has_title)
    if has_header is not None:
        return has_header
    return bool(requested_columns) or _detect_header_from_text(columns, is_text_list)


def has_strong_header_evidence(columns: list[Column]) -> bool:
    """Return whether some first cell has two signs of being a name, and none resembles data."""
    if are_first_cells_isolated_nouns(columns) and any(map(_differs_from_values, columns)):
        return True
    return any(map(_has_strong_name_evidence, columns)) and not any(map(is_first_cell_typical, columns))


def has_header_evidence(columns: list[Column]) -> bool:
    """Return whether some first cell has one sign of being a name, and none resembles data."""
    columns = columns[:MAX_INSPECTED_COLUMNS]
    has_evidence = are_first_cells_isolated_nouns(columns) or any(
        is_first_cell_common_name(column) or _differs_from_values(column) for column in columns
    )
    return has_evidence and not any(map(is_first_cell_typical, columns))


def may_have_header(columns: list[Column], *, default: bool = True) -> bool:
    """Return whether the first row may be a header.

    The result is `default` if the numeric columns are inconclusive and no first cell resembles data.
    """
    has_header = _detect_header_from_numbers(columns, has_title=False)
    if has_header is not None:
        return has_header
    return default and not any(map(is_first_cell_typical, columns))


def has_unnamed_index_cells(cells: Sequence[str | None]) -> bool:
    """Return whether only leading cells, at most half, are empty, as in pandas and R above an index."""
    empty_count = sum(not cell for cell in cells)
    return 0 < 2 * empty_count <= len(cells) and all(cells[empty_count:])


def _differs_from_values(column: Column) -> bool:
    return is_first_cell_outlier(column) or is_first_cell_above_numbers(column)


def _has_strong_name_evidence(column: Column) -> bool:
    return is_first_cell_common_name(column) and _differs_from_values(column)


def _may_be_data_dictionary_entry(columns: list[Column]) -> bool:
    """Return whether each row starts with a column name, and the first has an empty or duplicate cell."""
    first_cells = [column[0].as_py() for column in columns if column.null_count < len(column)]
    is_invalid_header = None in first_cells or len(set(first_cells)) < len(first_cells)
    return (
        is_invalid_header
        and lists_column_names(columns[0])
        and not any(map(is_first_cell_above_numbers, columns))
    )


def _detect_header_from_numbers(columns: list[Column], *, has_title: bool) -> bool | None:
    """Return whether the first row is a header, or None if the numeric columns are inconclusive."""
    first_cells = [column[0].as_py() for column in columns]
    has_unnamed_index = has_unnamed_index_cells(first_cells)
    if has_unnamed_index and are_consecutive_integers(columns[0][1:].fill_null("").to_pylist()):
        return True

    numeric_columns = [column for column in columns if is_numeric_column(column[1:] or column)]
    names = first_cells if first_cells[0] else first_cells[1:]
    are_pandas_defaults = names == [str(index) for index in range(len(names))]
    has_text_column = len(numeric_columns) < len(columns)
    if are_pandas_defaults and has_text_column and not all(map(is_first_cell_typical, columns)):
        return True

    filled_columns = [column for column in numeric_columns if column[0].is_valid]
    if not filled_columns:
        has_complete_index = has_unnamed_index and not columns[0][1:].null_count
        if has_complete_index and not any(map(is_first_cell_typical, columns)):
            return True
        return False if len(numeric_columns) > 1 else None
    if not all(is_numeric_column(column[:1], allow_empty=True) for column in filled_columns):
        return True
    return is_numeric_header(filled_columns, len(columns), has_title=has_title)


def _detect_header_from_text(columns: list[Column], is_text_list: bool) -> bool:
    """Weigh the evidence of each text column. Raise `InputError` if it is absent or contradictory."""
    row_count = len(columns[0])
    columns = [column for column in columns if column[0].is_valid][:MAX_INSPECTED_COLUMNS]
    first_cells = [column[0].as_py() for column in columns]
    header_votes = sum(map(is_first_cell_outlier, columns)) + sum(map(is_first_cell_common_name, columns))
    data_votes = sum(map(is_first_cell_typical, columns))
    if len(columns) > 1 and any(map(_has_strong_name_evidence, columns)):
        return True
    if header_votes > max(1, 3 * data_votes):
        return True
    if columns and not is_text_list and are_first_cells_isolated_nouns(columns):
        return True
    if data_votes:
        # For example, `city` above the values `city` and `state`.
        may_be_name_and_value = len(columns) == 1 and COLUMN_NOUN.fullmatch(first_cells[0])
        if data_votes > header_votes and not may_be_name_and_value:
            return False
    elif header_votes:
        if not _may_be_outlier_data_row(columns, is_text_list):
            return True
    elif row_count < 2 or _has_enough_weak_evidence(columns):
        return True
    elif any(map(_starts_with_free_text, columns)) or (is_text_list and _is_text_list_entry(first_cells[0])):
        return False
    raise make_ambiguous_header_error(first_cells[0])


def _has_enough_weak_evidence(columns: list[Column]) -> bool:
    """Return whether there is one weak sign of a name per column on average, and at least two in total."""
    sign_count = 0
    for column in columns:
        first_cell = column[0].as_py()
        is_only_question = first_cell.endswith("?") and not majority_matches(column, r"\?$")
        signs = (ends_with_singular_noun(first_cell), has_distinct_first_cell_shape(column), is_only_question)
        sign_count += sum(signs)
    return sign_count >= max(2, len(columns))


def _may_be_outlier_data_row(columns: list[Column], is_text_list: bool) -> bool:
    """Return whether one header vote may come from data: a singleton class, or a word among sentences."""
    if any(map(is_first_cell_above_dates, columns)) or all(map(is_first_cell_common_name, columns)):
        return False
    first_cells = [column[0].as_py() for column in columns]
    is_short_remark = is_text_list and first_cells[0].istitle() and majority_matches(columns[0], " .* ")
    has_statement = any(
        _is_sentence(cell, ".!", max_spaces=4) for cell in first_cells if not cell.endswith("?")
    )
    return is_short_remark or has_statement or all(map(is_first_cell_short_code, columns))


def _starts_with_free_text(column: Column) -> bool:
    """Return whether the first cell is a sentence other than a survey prompt, or one question of many."""
    first_cell = column[0].as_py()
    if len(first_cell) > MAX_QUESTION_LENGTH or (
        first_cell.endswith("?") and majority_matches(column[1:], r"\?$")
    ):
        return True
    # A terminator counts only if most of the other cells have one too.
    terminators = STATEMENT_TERMINATORS if majority_matches(column[1:], f"[{STATEMENT_TERMINATORS}]$") else ""
    return _is_sentence(first_cell, terminators, max_spaces=8) and not SURVEY_PROMPT.search(first_cell)


def _is_text_list_entry(cell: str) -> bool:
    """Return whether `cell` is a sentence or phrase, other than a name such as `the review text`."""
    max_spaces = 0 if len(cell) > MAX_NAME_LENGTH else 1
    is_sentence = _is_sentence(" ".join(cell.split()), ".!?", max_spaces=max_spaces)
    return is_sentence and not ends_with_singular_noun(cell)


def _is_sentence(cell: str, terminators: str, *, max_spaces: int) -> bool:
    """Return whether `cell` ends with one of `terminators` or has more than `max_spaces` spaces."""
    return cell.endswith(tuple(terminators)) or cell.count(" ") > max_spaces
