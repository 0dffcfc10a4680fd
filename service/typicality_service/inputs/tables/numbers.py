"""Parse string columns of formatted numbers, and infer the table's decimal mark."""

import re
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from typicality.errors import InputError
from typicality_service.inputs.cells import (
    LETTER_PATTERN,
    THOUSANDS_SEPARATORS,
    Column,
    DecimalMark,
    compute_match_fraction,
    find_decimal_marks,
    majority_matches,
    make_number_pattern,
    normalize_numbers,
)

EDGE_ROWS = 2  # a non-numeric cell this near the first or last row may be a title, a unit or a note
MAX_CATEGORIES_WITH_UNIT = 30  # a few values such as "250ml" are categories, and more are measurements
MAX_COUNT_LEVELS = 10
PLAIN_NUMBER_PATTERN = r"^-?[\d.,]+(e[-+]\d+)?$"
DOLLAR_OR_POUND_PATTERN = r"^-?[$\x{a3}]"
NUMBER_WITH_UNIT_PATTERN = (
    r"^(L{1,3}\p{Sc}? ?-?\d+[.,][\d.,]+|-?\d+[.,][\d.,]+ ?L{1,3}"
    r"|-?\d+( L{1,3}|lbs?|[km]g|[ckm]m|ml)|\p{Sc}[\d.,]+[kKMB])$"
).replace("L", LETTER_PATTERN)
OPEN_ENDED_COUNT = re.compile(r"\d+\+|\d* ?(or )?more")


class NumericColumn(NamedTuple):
    """A column of mostly numeric strings, with missing values as nulls.

    Attributes:
        original: The cells as written.
        normalized: The cells after `normalize_numbers`.
        decimal_marks: The decimal marks with which every cell is a number.
    """

    original: Column
    normalized: Column
    decimal_marks: list[DecimalMark]


def is_mostly_numeric(normalized_sample: Column) -> bool:
    return any(
        majority_matches(normalized_sample, make_number_pattern(mark)) for mark in THOUSANDS_SEPARATORS
    )


def analyze_column(
    cells: Column, normalized_sample: Column, requested_mark: DecimalMark | None
) -> NumericColumn:
    is_normalized = compute_match_fraction(cells, PLAIN_NUMBER_PATTERN) == 1
    normalized = cells if is_normalized else normalize_numbers(cells)
    marks = find_decimal_marks(normalized, normalized_sample)
    return NumericColumn(cells, normalized, [mark for mark in marks if requested_mark in (None, mark)])


def parse_columns(
    columns: Mapping[str, NumericColumn],
    *,
    requested_mark: DecimalMark | None,
    inherited_mark: DecimalMark | None,
    has_decimal_points: bool,
    delimiter: str,
    label_name: str | None,
) -> tuple[dict[str, Column], DecimalMark | None]:
    """Return `columns` as float64, and the decimal mark that new rows inherit.

    `has_decimal_points` says whether another column of the table was parsed with decimal points.
    """
    # A column that is valid with only one mark decides the mark of the columns that are valid with both.
    table_marks = {column.decimal_marks[0] for column in columns.values() if len(column.decimal_marks) == 1}
    if has_decimal_points:
        table_marks.add(".")
    known_mark = requested_mark
    if known_mark is None and table_marks <= {inherited_mark}:
        known_mark = inherited_mark
    if known_mark:
        table_marks = {known_mark}
    # Without commas or semicolons, any subset of the rows is unambiguous, so no mark has to be recorded.
    may_be_ambiguous = delimiter == ";" or any(
        pc.any(pc.match_substring(column.normalized, ",")).as_py() for column in columns.values()
    )
    recorded_mark = inherited_mark
    if len(table_marks) == 1 and (known_mark or may_be_ambiguous or table_marks == {","}):
        [recorded_mark] = table_marks

    comma_column_count = sum(column.decimal_marks == [","] for column in columns.values())
    parsed_columns = {}
    for name, column in columns.items():
        # In a file with these delimiters, "1,2" may be a list of two tags.
        if column.decimal_marks == [","] and not known_mark and delimiter in (",", "\t"):
            if delimiter == "," and "." in table_marks:
                if name == label_name:
                    continue
                raise InputError(
                    f"the column {name!r} has commas where others have decimal points; "
                    "name it in categories= or exclude="
                )
            if comma_column_count == 1 and _may_be_tag_lists(column.normalized):
                raise InputError(
                    f"the commas in the column {name!r} could mark decimals or lists; "
                    'pass decimal="," or name it in categories='
                )
        mark = _choose_decimal_mark(name, column, table_marks, delimiter)
        ungrouped = pc.replace_substring(column.normalized, THOUSANDS_SEPARATORS[mark], "")
        parsed_columns[name] = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())
    return parsed_columns, recorded_mark


def is_code_column(sample: Column) -> bool:
    """Return whether the non-integer cells are counts such as "3+", or varied codes such as "PC 175"."""
    non_integers = [cell for cell in sample.to_pylist() if not cell.isdecimal()]
    has_few_levels = len(sample.unique()) <= MAX_COUNT_LEVELS
    if non_integers and has_few_levels and all(map(OPEN_ENDED_COUNT.fullmatch, non_integers)):
        return True
    prefixes = {re.sub(r"\d+$", "", cell) for cell in non_integers if cell[-1].isdecimal()}
    return len(prefixes) > 3 and all(cell[0].isupper() for cell in non_integers)


def raise_mixed_column(
    name: str, column: NumericColumn, normalized_sample: Column, requested_mark: DecimalMark | None
) -> NoReturn:
    """Raise an `InputError` that names the first cell of `column` that is not a number."""
    mark = requested_mark or max(
        THOUSANDS_SEPARATORS,
        key=lambda mark: compute_match_fraction(normalized_sample, make_number_pattern(mark)),
    )
    row = pc.index(pc.match_substring_regex(column.normalized, make_number_pattern(mark)), False).as_py()
    if row < EDGE_ROWS:
        option_names = "skip= and decimal="
    elif row >= len(column.original) - EDGE_ROWS:
        option_names = "footer= and decimal="
    else:
        option_names = "decimal="
    raise InputError(
        f"the column {name!r} is mostly numbers, but row {row} has {column.original[row].as_py()!r:.60}; "
        f"correct the cell, check {option_names}, or name the column in categories=, text= or exclude="
    )


def check_no_units(name: str, sample: Column) -> None:
    """Raise `InputError` for measurements such as "159lbs", which would otherwise become categories."""
    if not majority_matches(sample, NUMBER_WITH_UNIT_PATTERN):
        return
    if len(sample.unique()) > min(len(sample) / 2, MAX_CATEGORIES_WITH_UNIT):
        raise InputError(
            f"the column {name!r} has numbers with letters, such as {sample[0].as_py()!r:.60}; remove "
            "the unit, or name the column in categories= or exclude="
        )


def _choose_decimal_mark(
    name: str, column: NumericColumn, table_marks: set[DecimalMark], delimiter: str
) -> DecimalMark:
    if len(column.decimal_marks) == 1:
        return column.decimal_marks[0]
    if len(table_marks) == 1:
        return next(iter(table_marks))
    if not majority_matches(column.original, DOLLAR_OR_POUND_PATTERN):
        ambiguous_pattern = "[.,]" if delimiter == ";" else ","
        ambiguous_cells = column.normalized.filter(
            pc.match_substring_regex(column.normalized, ambiguous_pattern)
        )
        if len(ambiguous_cells):
            raise InputError(
                f"in the column {name!r}, {ambiguous_cells[0].as_py()!r} could have a decimal mark or a "
                'thousands separator; pass decimal="." or ","'
            )
    return "."


def _may_be_tag_lists(cells: Column) -> bool:
    """Return whether most cells have no comma, or integers occur on both sides of it in different cells."""
    if compute_match_fraction(cells, ",") < 0.5:
        return True
    pairs = [cell.split(",") for cell in cells.drop_null()[:1000].to_pylist() if "," in cell]
    if any(left == right or right.startswith("0") or not left.isdecimal() for left, right in pairs):
        return False
    return not {left for left, _ in pairs}.isdisjoint(right for _, right in pairs)
