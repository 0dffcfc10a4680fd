"""Detect headers that consist of numbers: pandas' default names, years and wavelengths."""

import re
from itertools import pairwise

import numpy as np

from typicality.errors import InputError
from typicality_service.inputs.cells import Column, majority_matches
from typicality_service.inputs.readers.delimited.column_evidence import MAX_INSPECTED_COLUMNS
from typicality_service.inputs.readers.delimited.rows import are_consecutive_integers

YEAR_RANGE = range(1900, 2100)
MIN_MONOTONIC_LENGTH = 8  # this many numbers are rarely monotonic by chance


def make_ambiguous_header_error(sample: str) -> InputError:
    """Return the error for a first row, quoted in part by `sample`, that may be a header or data."""
    return InputError(
        f"ambiguous first row: {sample!r:.60} may be data or column names; pass header=True or False"
    )


def is_numeric_header(columns: list[Column], table_width: int, *, has_title: bool) -> bool:
    """Return whether the first cells of the numeric `columns` are names. Raise `InputError` if ambiguous."""
    if _are_integer_names(columns, table_width, has_title=has_title):
        return True
    first_row, *other_rows = zip(
        *(column[:6].to_pylist() for column in columns[:MAX_INSPECTED_COLUMNS]), strict=True
    )
    # A series that occurs only in the first row may be names, such as wavelengths.
    if (
        len(other_rows) > 2
        and _is_monotonic_series(first_row)
        and not any(map(_is_monotonic_series, other_rows))
    ):
        raise make_ambiguous_header_error(", ".join(first_row[:3]))
    return False


def _are_integer_names(columns: list[Column], table_width: int, *, has_title: bool) -> bool:
    """Return whether the first cells are increasing integers that differ in kind from the values below."""
    integer_columns = [column for column in columns if re.fullmatch(r"\d{1,9}", column[0].as_py())]
    names = [int(column[0].as_py()) for column in integer_columns]
    are_pandas_defaults = names == list(range(len(names)))
    min_name_count = 1 if are_pandas_defaults and table_width == 1 else 2
    if names != sorted(set(names)) or len(names) < min_name_count or len(columns[0]) == 1:
        return False

    are_years = all(name in YEAR_RANGE for name in names) or (
        len(names) > 2 and names[0] > 1000 and are_consecutive_integers([str(name) for name in names])
    )
    if are_years:
        may_be_data = all(majority_matches(column[1:], r"^(1[789]|20)\d\d$") for column in integer_columns)
    else:
        may_be_data = any(majority_matches(column[1:], r"^-?\d+$") for column in integer_columns)
    if may_be_data and not (are_pandas_defaults and len(names) > 2):
        return False
    if not (are_pandas_defaults or are_years or len(integer_columns) == len(columns)):
        return False
    is_distinctive = table_width > 2 and (are_pandas_defaults or are_years or len(names) > 3)
    if has_title or (is_distinctive and not may_be_data):
        return True
    raise make_ambiguous_header_error(", ".join(str(name) for name in names[:3]))


def _is_monotonic_series(cells: tuple[str | None, ...]) -> bool:
    """Return whether `cells` are strictly monotonic numbers, either many or evenly spaced non-integers."""
    try:
        values = [float((cell or "").replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    steps = np.array([after - before for before, after in pairwise(values)])
    is_evenly_spaced = len(steps) > 2 and np.allclose(steps, steps[0]) and not str(cells[0]).isdecimal()
    is_monotonic = all(steps > 0) or all(steps < 0)
    return is_monotonic and (is_evenly_spaced or len(cells) >= MIN_MONOTONIC_LENGTH)
