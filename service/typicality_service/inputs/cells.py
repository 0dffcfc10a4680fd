"""Patterns and column functions that recognize numbers, dates and missing values in string cells."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from typicality.core.types import Array

type Column = pa.ChunkedArray
type DecimalMark = Literal[".", ","]

MISSING_MARKERS = pa.array(
    [
        "na",
        "n/a",
        "#n/a",
        "nan",
        "<na>",
        "nat",
        "null",
        "none",
        "\\n",
        "?",
        ".",
        "..",
        ":",
        "-",
        "--",
        "\u2013",
        "\u2014",
    ]
)
THOUSANDS_SEPARATORS: dict[DecimalMark, str] = {".": ",", ",": "."}
# Applied in order, these reduce a formatted number to its sign, digits, decimal mark and separators.
NUMBER_REPLACEMENTS = (
    (r"\x{2212}", "-"),  # the Unicode minus sign
    (r"^'|[\p{Sc}%]", ""),  # a spreadsheet's text prefix, currency symbols and the percent sign
    (r"^\p{Zs}+|\p{Zs}+$", ""),
    (r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2"),  # accounting notations for negative numbers
    (r"[\p{Zs}'\x{2019}](\d{3}\b)", r"\1"),  # spaces and apostrophes as thousands separators
    (r"^\+", ""),
)
# Arrow compiles a pattern on each call, and \pL would take milliseconds per column.
LETTER_PATTERN = r"[A-Za-z\x{b5}\x{c0}-\x{1fff}\x{3040}-\x{d7ff}]"
# The letters of scripts with no spaces between words.
UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# Seven or more space-separated numbers, such as pixels. A telephone number has fewer groups.
NUMBER_SEQUENCE_PATTERN = r"^-?[\d.]+(e[-+]?\d+)?( +-?[\d.]+(e[-+]?\d+)?){6,}$"
MONTH_PATTERN = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)(r?uary|ch|il|e|y|ust|(em|o)ber)?"
MONTH_NAME_DATE_PATTERN = rf"^(\d\d? {MONTH_PATTERN}|{MONTH_PATTERN}( \d\d?,?)?) \d{{4}}"
DATE_PATTERN = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.](\d\d){1,2}(\b|T)|\d{1,2}[- ]L{3,9}[- ]\d\d|L{3,9} \d{1,2}, \d{4}"
    r"|(19|20)\d\d-(0\d|1[0-2])$|(0\d|1[0-2])/(19|20)\d\d$|\d\d?:\d\d [AP]M$|\d{8}T\d{6}$"
    r"|([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d([.,]\d+)?)?$|L{3} L{3} \d\d \d\d:\d\d:\d\d( \S+)? \d{4}$)"
).replace("L", LETTER_PATTERN) + (
    rf"|{MONTH_NAME_DATE_PATTERN}$|^{MONTH_PATTERN}-(\d\d){{1,2}}$|^\d\d(?i:{MONTH_PATTERN})\d{{4}}(:[\d:]+)?$"
    rf"|^[A-Z][a-z]{{2,8}}, ({MONTH_PATTERN} \d\d?,|\d\d? {MONTH_PATTERN}) \d{{4}}( [\d:]+( \S+)?)?$"
    "|^\\d{4}\u5e74\\d\\d?\u6708\\d\\d?\u65e5( [\\d:]+)?$"
)


def trim_whitespace(column: Column) -> Column:
    """Strip leading and trailing whitespace, and replace empty strings with null."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def normalize_unicode(column: Column) -> Column:
    """Normalize to NFC, because macOS writes accented letters in decomposed form."""
    return column if pc.all(pc.string_is_ascii(column)).as_py() else pc.utf8_normalize(column, "NFC")


def count_filled_cells(columns: Iterable[Column]) -> Array:
    """Return the number of non-null cells per row."""
    return np.asarray(sum(pc.is_valid(column).to_numpy().astype(np.int32) for column in columns))


def is_numeric_column(column: Column, *, allow_empty: bool = False) -> bool:
    cells = nullify_missing(column).drop_null()
    return bool(find_decimal_marks(normalize_numbers(cells))) if len(cells) else allow_empty


def compute_numeric_fraction(cells: list[str]) -> float:
    """Return the fraction of the non-missing `cells` that are numbers, or 0 if all are missing."""
    column = trim_whitespace(pa.chunked_array([cells], pa.string()))
    present = normalize_numbers(nullify_missing(column).drop_null())
    if not len(present):
        return 0
    return max(compute_match_fraction(present, make_number_pattern(mark)) for mark in THOUSANDS_SEPARATORS)


def make_number_pattern(mark: DecimalMark) -> str:
    separator = THOUSANDS_SEPARATORS[mark]
    integer_part = rf"(\d+|[1-9]\d{{0,2}}([{separator}]\d{{2,3}})*[{separator}]\d{{3}})"
    return rf"(?i)^-?(({integer_part}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf|infinity)$"


def find_decimal_marks(cells: Column, sample: Column | None = None) -> list[DecimalMark]:
    """Return the decimal marks with which every cell is a number. `sample` is tested first, to fail fast."""
    parts = [cells] if sample is None else [sample, cells]
    return [
        mark
        for mark in THOUSANDS_SEPARATORS
        if all(compute_match_fraction(part, make_number_pattern(mark)) == 1 for part in parts)
    ]


def compute_match_fraction(cells: Column, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(cells, pattern)).as_py())


def majority_matches(column: Column, pattern: str) -> bool:
    return column.null_count < len(column) and compute_match_fraction(column, pattern) > 0.5


def nullify_missing(column: Column) -> Column:
    return pc.if_else(pc.is_in(pc.utf8_lower(column), MISSING_MARKERS), None, column)


def normalize_numbers(cells: Column) -> Column:
    return apply_replacements(cells, NUMBER_REPLACEMENTS)


def apply_replacements(cells: Column, replacements: Iterable[tuple[str, str]]) -> Column:
    """Apply each (regular expression, replacement) pair in order."""
    for pattern, replacement in replacements:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells
